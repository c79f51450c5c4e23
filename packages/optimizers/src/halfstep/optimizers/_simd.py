"""Adam on the SIMD kernel: one call for all tensors."""

from halfstep.core.simd._library import Library
from halfstep.optimizers._arguments import Columns, Settings

LIBRARY = Library("optimizers")


def adam(columns: Columns, settings: Settings) -> None:
    LIBRARY.call(
        "adam",
        *columns,
        float(settings.lr),
        settings.beta1,
        settings.beta2,
        settings.eps,
        settings.weight_decay,
        bool(settings.decoupled),
        bool(settings.bias_correction),
        float(settings.grad_scale),
        settings.found_inf,
        settings.refresh,
        settings.step,
        bool(settings.folds_corrections),
        bool(settings.eps_inside_root),
    )

"""Has torch's AveragedModel average a cast model's exact weights, in fp32.

In 16 bits, each update of an average is soon too small to change it.
"""

import contextlib
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel

from halfstep.amp.forward.policy import Policy
from halfstep.amp.forward.wrap import precision_of
from halfstep.amp.weights.cast_model import casts_in, is_any_in_fp32
from halfstep.core.subclass import add_override
from halfstep.core.tensors import widened


def note_average(parent: nn.Module, copy: nn.Module) -> None:
    """An AveragedModel is being given its copy of a model."""
    is_rounded = any((p := precision_of(module)) and p.rounded for module in copy.modules())
    if is_rounded:
        Policy.remove(copy.module if isinstance(copy, DistributedDataParallel) else copy, {})
    if is_rounded or is_any_in_fp32():
        add_override(parent, _average_exact_weights)


def _average_exact_weights(base: Any) -> dict[str, Any]:
    """Pickled averages refer to this function by name."""

    def update_parameters(self: AveragedModel, model: nn.Module) -> None:
        with contextlib.ExitStack() as views:
            for cast in casts_in(model):
                views.enter_context(cast.in_fp32("read"))
            base.update_parameters(self, model)

    def forward(self: AveragedModel, *args: Any, **kwargs: Any) -> Any:
        """It takes the 16-bit inputs that the model itself would."""
        return base.forward(self, *map(widened, args), **{k: widened(v) for k, v in kwargs.items()})

    return {"update_parameters": update_parameters, "forward": forward}

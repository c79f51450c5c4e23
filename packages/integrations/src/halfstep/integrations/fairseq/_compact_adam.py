"""``--optimizer compact_adam``: FusedAdam with compact state, under the options of ``adam``."""

from collections.abc import Callable
from typing import Any

import torch
from fairseq.optim import FairseqOptimizer, register_optimizer
from fairseq.optim.adam import FairseqAdam, FairseqAdamConfig
from torch import Tensor

from halfstep.core.optimizer_state.step_protocol import Handover
from halfstep.optimizers import FusedAdam


class CompactAdam(FusedAdam):
    """A compact FusedAdam, with the attributes that fairseq's fp16 wrappers read."""

    supports_memory_efficient_fp16 = supports_flat_params = True
    disable_mem_eff_fp16_loading_hack = True  # which would put the saved state in place unchecked

    def __init__(self, params: Any, **options: Any) -> None:
        """Always compact: ``--zero-sharding`` rebuilds it from options that lack that flag."""
        super().__init__(params, **options, compact=True)

    def step(self, closure: Callable[[], Any] | None = None, scale: float | Tensor = 1.0) -> Any:
        """Take a step on the gradients divided by ``scale``."""
        if isinstance(scale, Tensor) or scale != 1:
            self.handover = Handover(torch.as_tensor(scale))
        try:
            return super().step(closure)
        finally:
            self.handover = None


@register_optimizer("compact_adam", dataclass=FairseqAdamConfig)
class FairseqCompactAdam(FairseqAdam):  # type: ignore[misc]
    def __init__(self, cfg: Any, params: Any) -> None:
        FairseqOptimizer.__init__(self, cfg)
        self._optimizer = CompactAdam(params, **self.optimizer_config)


# fairseq resumes only under the class name that saved, and either Adam loads the other's state.
FairseqCompactAdam.__name__ = FairseqAdam.__name__

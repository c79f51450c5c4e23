"""Option handling that both trainers share: the default opt level, and ``compact``."""

from torch import nn
from torch.optim import Optimizer

from halfstep.core.tensors import HALF_DTYPES
from halfstep.optimizers import FusedAdam


class DefaultLevel:
    """O1, unless the state is to be compact or the model trains weights that are in 16 bits."""

    def __init__(self, compact: bool) -> None:
        self._wants_16_bit_weights = compact

    def of(self, model: nn.Module) -> str:
        """The level for this model. O2 sticks, as training or resuming leaves the model in fp32."""
        dtypes = {param.dtype for param in model.parameters() if param.requires_grad}
        self._wants_16_bit_weights |= not dtypes.isdisjoint(HALF_DTYPES)
        is_quantized = any(getattr(part, "is_quantized", False) for part in model.modules())
        return "O2" if self._wants_16_bit_weights and not is_quantized else "O1"


def make_compact(optimizer: Optimizer) -> None:
    """Convert the state in place, a tensor at a time. Schedulers already hold the optimizer."""
    if not isinstance(optimizer, FusedAdam):
        raise ValueError(
            f"compact=True needs halfstep.optimizers.FusedAdam, not {type(optimizer).__name__}"
        )
    if not optimizer.compact:
        optimizer.compact = True
        optimizer.fit_states(optimizer.param_groups)

"""What the last ``initialize`` or ``init`` set up. As in Apex, there is one for the process."""

from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from apex.amp._accumulator import accumulator_of
from apex.amp._options import Options
from apex.amp.scaler import LossScaler


class AmpState:
    # As in Apex, these three exist only once they are set up. Programs test that with `hasattr`.
    opt_properties: Options
    loss_scalers: list[LossScaler]
    handle: Any  # an AmpHandle, at O1 or after `init`

    verbosity = 1
    casts_disabled = False  # inside `disable_casts`
    deactivated = False  # by the handle, until the next one is made
    casting_thread: int | None = None  # the thread in which `init` turned autocast on

    @property
    def allows_casts(self) -> bool:
        return not (self.casts_disabled or self.deactivated)

    @property
    def casts_everywhere(self) -> bool:
        return self.casting_thread is not None


_amp_state = AmpState()


def master_params(optimizer: Optimizer) -> Iterator[Tensor]:
    """The tensors that the optimizer updates. After ``scale_loss`` they hold true gradients."""
    if (accumulator := accumulator_of(optimizer)) is not None:
        return iter(accumulator.pairs().values())
    return (param for group in optimizer.param_groups for param in group["params"])


def maybe_print(msg: str, rank0: bool = False) -> None:
    """Print unless amp was told to be quiet; with ``rank0``, only on the first rank."""
    is_left_out = rank0 and dist.is_available() and dist.is_initialized() and dist.get_rank()
    if _amp_state.verbosity > 0 and not is_left_out:
        print(msg)

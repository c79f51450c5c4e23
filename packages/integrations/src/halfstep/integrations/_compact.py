"""The trainers' ``compact=True``, for an optimizer that the user has built."""

from torch.optim import Optimizer

from halfstep.optimizers import FusedAdam


def make_compact(optimizer: Optimizer) -> None:
    """Convert the state in place, a tensor at a time. Schedulers already hold the optimizer."""
    if not isinstance(optimizer, FusedAdam):
        raise ValueError(
            f"compact=True needs halfstep.optimizers.FusedAdam, not {type(optimizer).__name__}"
        )
    if not optimizer.compact:
        optimizer.compact = True
        optimizer.fit_states(optimizer.param_groups)

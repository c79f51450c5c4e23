"""What every backend is given."""

from typing import NamedTuple

from torch import Tensor

SCORES = 7  # the rows of what a backend's `scores` returns


class Labels(NamedTuple):
    """The targets and the loss's options. Tensors are contiguous."""

    target: Tensor  # int64, one per row
    weight: Tensor | None  # one per class, in the dtype of the sums
    ignore_index: int
    smoothing: float
    reduction: str

    @property
    def counted(self) -> Tensor:
        return self.target != self.ignore_index


def check_targets_in_range(labels: Labels, classes: int) -> None:
    """Raise for a target out of range. For CPU tensors only: a GPU would need a host sync."""
    target = labels.target
    stray = target[labels.counted & ((target < 0) | (target >= classes))]
    if stray.numel():
        raise IndexError(
            f"target {int(stray[0])} is out of range for {classes} classes "
            f"and is not ignore_index ({labels.ignore_index})"
        )

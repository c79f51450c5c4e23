"""The interface of an optimizer's update rule, and the arguments that each backend takes."""

import dataclasses
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

__all__ = ["Columns", "Formula", "Settings", "stepped", "with_decay"]


class Columns(NamedTuple):
    """Parallel, non-empty lists of contiguous tensors on one device, with one dtype a list."""

    weights: Sequence[Tensor]
    grads: Sequence[Tensor]  # only read
    states: Sequence[Sequence[Tensor]]  # a list for each key; fp32, or float64 like the weights
    copies: Sequence[Tensor]  # receive the new weights, rounded; or remainders; or an empty list
    steps: Sequence[Tensor]  # fp32 scalars that count the steps; or an empty list


class Settings(NamedTuple):
    """The per-step inputs of every formula. Tensors are fp32 scalars on the weights' device."""

    lr: float | Tensor
    grad_scale: float | Tensor = 1.0  # gradients are divided by it
    found_inf: Tensor | None = None  # where not zero, nothing changes
    refresh: bool = False  # the weights are masters, and an edited copy overrides its master
    step: int = 0  # the number of this step, from 1, for weights that have no counter


@dataclasses.dataclass
class Formula:
    """How one element is updated. A subclass's fields are the options of one parameter group.

    Its counterpart for the CUDA and SIMD kernels is ``csrc/optimizers/<name>.cpp``. Unscaling,
    skipping, counting steps and rounding are the backends' work.

    A subclass defines ``apply``; or, if it needs sums over a whole tensor, ``measure`` and
    ``move``. Each may be given any piece of a tensor, and changes no argument.
    """

    name: ClassVar[str]
    state_keys: ClassVar[tuple[str, ...]]  # tensors like the weight, which start as zeros
    takes_two_passes: ClassVar[bool] = False
    moves: ClassVar[bool] = True  # if not, it only measures

    def apply(
        self, weight: Tensor, grad: Tensor, *state: Tensor, lr: float | Tensor, step: Tensor
    ) -> Sequence[Tensor]:
        """Return the new weight and the new state."""
        raise NotImplementedError

    def measure(
        self, weight: Tensor, grad: Tensor, *state: Tensor, step: Tensor
    ) -> Sequence[Tensor]:
        """Return a tensor of two sums, and the new state."""
        raise NotImplementedError

    def move(
        self, weight: Tensor, *state: Tensor, lr: float | Tensor, step: Tensor, sums: Tensor
    ) -> Tensor:
        """Return the new weight. The state is the new one, and the sums are the whole tensor's."""
        raise NotImplementedError

    def constants(self) -> Sequence[float]:
        """The fields of the C++ ``Options``, in their order."""
        return [float(value) for value in vars(self).values()]

    def for_probe(self) -> "Formula":
        """The options for the first-use check. They should make every term count."""
        return self

    def apply_with_torch_kernel(self, columns: Columns, settings: Settings) -> bool:
        """Take the step with one of torch's fused kernels if possible. Returns whether it did."""
        return False

    def ignores_subnormals(self) -> bool:
        """Whether flushing subnormals to zero, which is faster on a CPU, changes no weight."""
        return False


def stepped(weight: Tensor, change: Tensor, lr: float | Tensor) -> Tensor:
    """``weight - lr * change``, in one pass."""
    if isinstance(lr, Tensor):
        return weight.addcmul(change, lr, value=-1)
    return weight.add(change, alpha=-lr)


def with_decay(values: Tensor, weight: Tensor, decay: float) -> Tensor:
    """``values + decay * weight``. Only finite weights decay: a mask of -inf would become NaN."""
    if not decay:
        return values
    decaying = weight.nan_to_num(0.0, 0.0, 0.0)
    return torch.add(values, decaying, alpha=decay, out=decaying)

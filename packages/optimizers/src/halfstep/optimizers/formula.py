"""What an optimizer's arithmetic consists of, and what each backend is given to apply it to."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

from torch import Tensor

__all__ = ["Columns", "Formula", "Settings"]


class Columns(NamedTuple):
    """Parallel, non-empty lists of contiguous tensors on one device, with one dtype a list."""

    weights: Sequence[Tensor]
    grads: Sequence[Tensor]  # only read
    states: Sequence[Sequence[Tensor]]  # a list for each key; fp32, or float64 like the weights
    copies: Sequence[Tensor]  # receive the new weights, rounded; or an empty list
    steps: Sequence[Tensor]  # fp32 scalars that count the steps; or an empty list


class Settings(NamedTuple):
    """What every formula's step depends on. Tensors are fp32 scalars beside the weights."""

    lr: float | Tensor
    grad_scale: float | Tensor = 1.0  # gradients are divided by it
    found_inf: Tensor | None = None  # where not zero, nothing changes
    refresh: bool = False  # the weights are masters, and an edited copy overrides its master
    step: int = 0  # the number of this step, from 1, for weights that have no counter


@dataclasses.dataclass
class Formula(abc.ABC):
    """How one element is updated. A subclass's fields are the options of one parameter group.

    Its twin for the CUDA and SIMD kernels is ``csrc/optimizers/<name>.cpp``. Unscaling, skipping,
    counting steps and rounding are the backends' work.
    """

    name: ClassVar[str]
    state_keys: ClassVar[tuple[str, ...]]  # tensors like the weight, which start as zeros

    @abc.abstractmethod
    def apply(
        self, weight: Tensor, grad: Tensor, *state: Tensor, lr: float | Tensor, step: Tensor
    ) -> Sequence[Tensor]:
        """Return the new weight and the new state, and change no argument."""

    def constants(self) -> Sequence[float]:
        """The fields of the C++ ``Options``, in their order."""
        return [float(value) for value in vars(self).values()]

    def for_probe(self) -> "Formula":
        """The options for the first-use check. They should make every term count."""
        return self

    def apply_with_torch_kernel(self, columns: Columns, settings: Settings) -> bool:
        """Update everything with a kernel of torch's, if one suits. Say whether one did."""
        return False

    def ignores_subnormals(self) -> bool:
        """Whether taking subnormal numbers as zero, which is faster on a CPU, changes no weight."""
        return False

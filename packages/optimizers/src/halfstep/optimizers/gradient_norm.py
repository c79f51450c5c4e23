"""The norm of all of an optimizer's gradients, for one that clips them by itself."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from halfstep.core.tensors import moved, placed_like
from halfstep.optimizers.formula import Formula, Settings
from halfstep.optimizers.update import Row, Update

__all__ = ["clipping_divisor", "gradient_norm"]


@dataclasses.dataclass
class _GradientNorm(Formula):
    """Sums the squares twice, plain and scaled down, since squares overflow long before values."""

    name = "gradient_norm"
    state_keys = ()
    takes_two_passes, moves = True, False

    shrink: float = 2.0**-70

    def measure(
        self, weight: Tensor, grad: Tensor, *state: Tensor, step: Tensor
    ) -> Sequence[Tensor]:
        plain = grad.square().sum()
        if grad.is_cpu and plain.isfinite():  # subnormal squares are slow there
            return [torch.stack([plain, plain * self.shrink * self.shrink])]
        return [torch.stack([plain, (grad * self.shrink).square_().sum()])]

    def for_probe(self) -> Formula:
        return _GradientNorm(0.5)

    def ignores_subnormals(self) -> bool:
        return True


def gradient_norm(rows: Sequence[Row], grad_scale: Tensor | None = None) -> Tensor:
    """The norm of the rows' gradients divided by ``grad_scale``, over all shards."""
    formula, grads = _GradientNorm(), [placed_like(row[1], row[0]) for row in rows]
    settings = Settings(0.0, 1.0 if grad_scale is None else grad_scale, step=1)
    sums = Update([(grad, grad, None, None) for grad in grads], formula, settings).measure()
    norms = torch.cat([moved(each, grads[0].device) for each in sums]).sum(0).sqrt()
    return torch.where(norms[0].isfinite(), norms[0], norms[1] / formula.shrink)


def clipping_divisor(norm: Tensor, max_norm: float) -> Tensor:
    return (norm / max_norm).clamp_(min=1)

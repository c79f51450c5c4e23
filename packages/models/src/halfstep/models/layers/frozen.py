"""Frozen weights that a lazy output shares with the model, since a copy would double a LoRA run."""

from collections.abc import Sequence

import torch
from torch import Tensor

from halfstep.core.torch_private import version_of

_MOST_COPIED = 1 << 24  # so few frozen values are copied all the same, which allows any edit
_SAMPLED = 16  # of each matrix's values


class StaleOutputError(RuntimeError):
    """The weights that a lazy output needs are gone."""


class FrozenWeights:
    """The frozen matrices among ``weights`` if they are large, and what shows an edit to them.

    An edit through ``.data``, as when adapters are merged, leaves no mark but the values.
    """

    def __init__(self, weights: Sequence[Tensor]) -> None:
        frozen = [
            weight
            for weight in weights
            if not (weight.requires_grad or weight.is_inference())
            and weight.dim() >= 2
            and weight.is_contiguous()
            and weight.numel() >= _SAMPLED
        ]
        is_large = sum(map(Tensor.numel, frozen)) > _MOST_COPIED
        self.aliases = {id(weight): weight.detach() for weight in frozen if is_large}
        self._marks = self._read_marks() if self.aliases else None

    def check(self, name: str) -> None:
        if self._marks is None:
            return
        (versions, values), (old_versions, old_values) = self._read_marks(), self._marks
        if versions != old_versions or not torch.allclose(values, old_values, 0, 0, True):
            raise StaleOutputError(
                f"a frozen weight has changed since the forward that left its {name} for later, "
                "as when adapters are merged; read that output before the change"
            )

    def _read_marks(self) -> tuple[list[int], Tensor]:
        matrices = self.aliases.values()
        samples = [
            each.as_strided((_SAMPLED,), ((each.numel() - 1) // (_SAMPLED - 1),))
            for each in matrices
        ]
        return [*map(version_of, matrices)], torch.cat(samples)

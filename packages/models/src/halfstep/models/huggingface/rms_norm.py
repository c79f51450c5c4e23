"""The fused forward of the RMS norms that transformers implements in classes of its own."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from halfstep.core.op import is_exporting
from halfstep.core.tensors import HALF_DTYPES, widened
from halfstep.models.huggingface.fusion import Fusion
from halfstep.models.huggingface.known_code import is_new
from halfstep.models.layers.refusal import CannotFuse
from halfstep.normalization import rms_norm


@dataclasses.dataclass(frozen=True)
class RmsNorm(Fusion[None]):
    """Its output has the wider of the input's and the weight's dtypes, as Llama's has.

    Args:
        narrows: a 16-bit weight sets the dtype instead, as T5's does for an fp32 stream.
        adds_one: it multiplies by ``1 + weight`` and keeps the input's dtype, as Gemma's does.
    """

    narrows: bool = False
    adds_one: bool = False

    gain = "RMS norm"

    def read(self, module: Any) -> None:
        """The forward reads its two attributes itself, so that torch.compile can trace it."""

    def trial_inputs(self, module: Any) -> Iterator[dict[str, Any]]:
        values = torch.randn(2, 3, *module.weight.shape, dtype=module.weight.dtype)
        name = "x" if self.adds_one else "hidden_states"
        return ({name: values * size} for size in (1, 1e-3))  # the second shows eps

    def members(self, base: type[nn.Module]) -> dict[str, Any]:
        known, narrows, needs_trial = base.forward, self.narrows, is_new(base)
        adds_one = self.adds_one

        def passes_trial(module: Any) -> bool:
            try:
                self.recall(module)
            except CannotFuse:
                return False
            return True

        def forward(module: Any, hidden_states: Tensor) -> Any:
            is_dense = isinstance(hidden_states, Tensor) and not hidden_states.is_nested
            # Another library may patch the class at any time.
            is_left = base.forward is not known or not is_dense or is_exporting()
            if is_left or (
                needs_trial and (torch.compiler.is_compiling() or not passes_trial(module))
            ):
                return base.forward(module, hidden_states)
            weight = module.weight
            if adds_one:
                return rms_norm(hidden_states, weight.shape, widened(weight) + 1, module.eps)
            if hidden_states.dtype != weight.dtype:
                hidden_states = hidden_states.to(
                    torch.promote_types(hidden_states.dtype, weight.dtype)
                )
            output = rms_norm(hidden_states, weight.shape, weight, module.variance_epsilon)
            return output.to(weight.dtype) if narrows and weight.dtype in HALF_DTYPES else output

        def gemmas_forward(module: Any, x: Tensor) -> Any:
            return forward(module, x)

        return {"forward": gemmas_forward if adds_one else forward, **self.bookkeeping(base)}

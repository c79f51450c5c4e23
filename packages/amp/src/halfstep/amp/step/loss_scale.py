"""A loss scale, as shared by the optimizers that use it: its state, and how a step ends."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from halfstep.amp.forward.large_inputs import describe_overflowing_input
from halfstep.amp.step.engine import GradientCheck
from halfstep.amp.step.scale_state import DivergenceError, Rules, ScaleState
from halfstep.core.tensors import moved, sum_dtype

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

Describe = Callable[[Tensor], str]  # names a parameter in a message


class LossScale:
    # The arguments of `check_divergence` for the step last recorded into a CUDA graph.
    captured: tuple[list[GradientCheck], Describe, nn.Module | None] | None = None
    applied: Tensor | None = None  # by `LossScaler.scale`, unless `mp.backward` has run since
    has_true_gradients = False  # whether `mp.backward` was the last to use this scale

    def __init__(self, state: ScaleState, process_group: "ProcessGroup | None") -> None:
        self.state, self.process_group = state, process_group

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "captured": None}

    def value_for(self, loss: Tensor) -> Tensor:
        """The scale, which follows the first loss to its device."""
        if self.state.value.is_cpu:
            self.state.move_to(loss.device)
        return self.state.value

    def update(self, checks: list[GradientCheck]) -> Tensor:
        """Back off or grow after a step. Returns a copy of the new scale."""
        skipped = functools.reduce(torch.logical_or, [check.skipped for check in checks])
        return self.state.update(moved(skipped, self.state.value.device), on_kernels=True)

    def check_divergence(
        self, checks: list[GradientCheck], describe: Describe, model: nn.Module | None = None
    ) -> None:
        """Call after ``update``. During a graph capture, it is put off until ``after_replay``."""
        if self.state.is_capturing():
            self.captured = checks, describe, model
        elif self.state.has_diverged():
            culprits = [param for check in checks for param in check.culprits()]
            finding = None if model is None else describe_overflowing_input(model)
            raise DivergenceError(_explain(self.state.rules, culprits, describe, finding))

    def after_replay(self) -> None:
        if self.captured is None:
            raise RuntimeError("after_replay() needs a step that was captured in a CUDA graph")
        self.check_divergence(*self.captured)


def multiplied(loss: Tensor, scale: Tensor | None) -> Tensor:
    """``loss * scale``, in at least fp32."""
    loss = loss.to(sum_dtype(loss))
    return loss if scale is None else loss * moved(scale, loss.device)


def _explain(rules: Rules, culprits: list[Tensor], describe: Describe, finding: str | None) -> str:
    """Only two of the culprits are described, since each is searched for among all parameters."""
    if not culprits:
        cause = "The overflow is on another rank, or in the norm of all gradients together."
    elif len(culprits) == 1:
        cause = f"The gradient of {describe(culprits[0])} is inf or NaN."
    else:
        first, last = describe(culprits[0]), describe(culprits[-1])
        cause = f"{len(culprits)} gradients are inf or NaN, from {first} to {last}."
    lower = "a dynamic loss scale" if rules.is_static else "a lower min_scale"
    advice = finding or (
        "Run one batch under halfstep.amp.find_overflow(model) to see where it starts. Then check "
        "the data for NaN, or try a lower learning rate, dtype=torch.bfloat16, keep_fp32, or "
        f"{lower}."
    )
    return (
        f"{rules.max_skipped_steps} steps in a row were skipped at the lowest loss scale, "
        f"{rules.min_scale:g}. {cause} The weights are those of the last good step. {advice}"
    )

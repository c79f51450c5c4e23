"""What only the pickles of earlier releases need. ``halfstep._finder`` reads the two tables."""

from typing import Any

from apex.amp._accumulator import GradientAccumulator
from halfstep.amp.step.engine import StepEngine

MOVED = {
    "apex.amp._stash": "apex.amp._accumulator",
    "apex.parallel._flat_calls": "apex.parallel.distributed",
}
REPLACED = {"apex.amp._stash:Stash": GradientAccumulator}


def restore_fp16_optimizer(optimizer: Any, state: dict[str, Any]) -> None:
    """``__setstate__``. The accumulator was once called ``_stash``, and had no engine."""
    if "_stash" in state:
        state["_accumulator"] = state.pop("_stash")
    if "_engine" not in (accumulator := vars(state["_accumulator"])):
        accumulator["_engine"] = StepEngine(accumulator.pop("_masters"), "alone")
    vars(optimizer).update(state)

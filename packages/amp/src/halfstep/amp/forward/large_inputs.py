"""Names an input that was too large for the dtype that it was cast to."""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn

from halfstep.amp.forward.containers import ATTRIBUTE
from halfstep.amp.forward.inputs import Cast, Path
from halfstep.core.op import is_exporting
from halfstep.core.tensors import HALF_DTYPES, local_shard

_ATTRIBUTE = "_halfstep_latest_inputs"


class _LatestInputs:
    """What a module's latest forward has narrowed. Nothing is computed until a run diverges."""

    def __init__(self, dtype: torch.dtype, tensors: list[tuple[Path, Tensor]]) -> None:
        self.dtype, self.tensors = dtype, tensors

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()  # a batch is no part of a copy or a pickle


def remember_inputs(module: nn.Module, cast: Cast) -> None:
    """In place of the inputs of the forward before."""
    if not cast.tensors or cast.dtype not in HALF_DTYPES or is_exporting():
        forget_inputs(module)
        return
    is_traced = torch.compiler.is_compiling()  # a detached tensor would be an output of the graph
    tensors = [(path, given if is_traced else given.detach()) for path, given, _ in cast.tensors]
    object.__setattr__(module, _ATTRIBUTE, _LatestInputs(cast.dtype, tensors))


def forget_inputs(module: nn.Module) -> None:
    if not torch.compiler.is_compiling():  # which would compile once with them and once without
        vars(module).pop(_ATTRIBUTE, None)


def describe_overflowing_input(model: nn.Module) -> str | None:
    """A message, if the latest forward's cast made an input inf. It waits for the device."""
    for module in model.modules():
        latest = vars(module).get(_ATTRIBUTE)
        if latest and (found := find_large_input(latest.dtype, latest.tensors)):
            return found[1]
    return None


def find_large_input(
    dtype: torch.dtype, tensors: list[tuple[Path, Tensor]]
) -> tuple[float, str] | None:
    """The largest value of the first tensor that overflows, and a message."""
    for path, tensor in tensors:
        with contextlib.suppress(RuntimeError):  # it has no values to read: meta, or left by vmap
            values = local_shard(tensor).detach()
            lost = values[values.isfinite() & values.to(dtype).isposinf()]
            if lost.numel():
                largest = lost.max().item()
                return largest, (
                    f"The input {_spelled(path)} holds values up to {largest:.4g}, which become "
                    f"inf in {dtype}. A lower loss scale cannot help: scale the data, use "
                    "dtype=torch.bfloat16, or pass cast_inputs=False and name the module that "
                    "takes it in keep_fp32."
                )
    return None


def _spelled(path: Path) -> str:
    return "".join(f".{key}" if kind == ATTRIBUTE else f"[{key!r}]" for kind, key in path)[1:]

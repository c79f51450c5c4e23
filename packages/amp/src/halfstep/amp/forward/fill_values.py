"""Lets fp16 tensors be filled with constants such as -1e9, which were written for fp32.

torch refuses such a value, or in a few calls makes it inf. It becomes the nearest finite one.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from halfstep.amp.forward import fp32_calls

Function = Callable[..., Any]

_LARGEST = torch.finfo(torch.float16).max


def _saturating(*parameters: tuple[int, str]) -> Function:
    """An override for a call that takes such values at these positions, or by these names."""

    def override(func: Function, /, *args: Any, **kwargs: Any) -> Any:
        for index, name in parameters:
            value: Any = args[index] if index < len(args) else kwargs.get(name)
            if _is_beyond_fp16(value) and _result_dtype(func, args, kwargs) == torch.float16:
                value = _LARGEST if value > 0 else -_LARGEST
                if index < len(args):
                    args = (*args[:index], value, *args[index + 1 :])
                else:
                    kwargs[name] = value
                fp32_calls.note_changed_graph()
        return func(*args, **kwargs)

    return override


def _is_beyond_fp16(value: Any) -> bool:
    if not isinstance(value, (float, int)):
        return False
    if torch.compiler.is_compiling():  # a value from `item()` is not known yet
        from torch.fx.experimental.symbolic_shapes import guard_or_false  # a slow import

        return guard_or_false(abs(value) > _LARGEST) and abs(value) < math.inf
    return _LARGEST < abs(value) < math.inf


def _result_dtype(func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if kwargs.get("dtype") is not None:
        return kwargs["dtype"]
    for value in (*args, *kwargs.values()):
        first = value[0] if isinstance(value, (list, tuple)) and value else value
        if isinstance(first, Tensor) and first.dtype != torch.bool:  # not a condition
            return first.dtype
    return None


# By name, which covers functions, methods, and the private function behind pad_sequence.
_PARAMETERS = {
    "masked_fill constant_pad_nd __setitem__ threshold _threshold": [(2, "value")],
    "fill": [(1, "value")],
    "fill_diagonal full full_like": [(1, "fill_value")],
    "new_full": [(2, "fill_value")],
    "constant": [(1, "val")],
    "tensor as_tensor scalar_tensor": [(0, "data")],
    "new_tensor": [(1, "data")],
    "index_fill scatter pad": [(3, "value")],
    "pad_sequence": [(2, "padding_value")],
    "where": [(1, "input"), (2, "other")],
    "clamp clip clamp_min": [(1, "min"), (2, "max")],
    "clamp_max": [(1, "max")],
    "hardtanh": [(1, "min_val"), (2, "max_val")],
    "nan_to_num": [(1, "nan"), (2, "posinf"), (3, "neginf")],
}
FP32_OVERRIDES_BY_NAME: dict[str, Function] = {
    name + in_place: _saturating(*parameters)
    for names, parameters in _PARAMETERS.items()
    for name in names.split()
    for in_place in ("", "_")
}

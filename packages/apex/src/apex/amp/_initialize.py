"""Two helpers of Apex's ``initialize``, with which programs cast around DataParallel."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from halfstep.core.torch_private import tree_map_only


def applier(value: Any, fn: Callable[[Tensor], Any]) -> Any:
    """``value``, with ``fn`` applied to each tensor in it."""
    return tree_map_only(Tensor, fn, value)


def to_type(dtype: torch.dtype, t: Any) -> Any:
    return t if isinstance(t, Tensor) and not t.is_floating_point() else t.to(dtype)

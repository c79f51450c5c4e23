"""A mode for code outside a forward: an op that refuses 16 bits beside fp32 is repeated in fp32."""

from typing import Any

import torch
from torch import Tensor

from halfstep.amp.forward.function_mode import FunctionMode
from halfstep.amp.forward.inputs import cast_nested
from halfstep.core.tensors import HALF_DTYPES
from halfstep.core.torch_private import tree_leaves

# Ops that may refuse a mix. They write to no operand, so a cast of their operands loses nothing.
_PURE = {
    *("linear", "bilinear", "matmul", "__matmul__", "__rmatmul__", "mm", "bmm", "mv", "dot"),
    *("addmm", "addmv", "addbmm", "baddbmm", "einsum", "tensordot", "inner", "cross", "cdist"),
    *(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)),
    *(kind + part for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu") for part in ("", "_cell")),
    *("scaled_dot_product_attention", "multi_head_attention_forward", "conv_tbc", "grid_sample"),
    *("layer_norm", "group_norm", "prelu", "lerp", "cross_entropy", "nll_loss"),
    *("binary_cross_entropy", "binary_cross_entropy_with_logits"),
    *("scatter", "scatter_add", "masked_scatter", "index_add", "index_copy", "index_put"),
}
# These write to their first operand alone, so the others take its dtype.
_IN_PLACE = {"__setitem__", *(f"{name}_" for name in _PURE)}


class WideningMode(FunctionMode):
    """It acts only after a refusal, so it changes no call that works."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        try:
            return FunctionMode.__torch_function__(self, func, types, args, kwargs)
        except RuntimeError as error:
            dtype = _common_dtype(getattr(func, "__name__", ""), args, kwargs or {})
            if dtype is None or isinstance(error, torch.OutOfMemoryError):
                raise
        args, kwargs = cast_nested((args, kwargs), dtype)
        return FunctionMode.__torch_function__(self, func, types, args, kwargs)


def _common_dtype(name: str, args: tuple[Any, ...], kwargs: Any) -> torch.dtype | None:
    """None unless the call mixes dtypes, and is known to allow a cast."""
    tensors = (leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor))
    dtypes = {tensor.dtype for tensor in tensors if tensor.is_floating_point()}
    if len(dtypes) < 2 or not dtypes <= {torch.float32, *HALF_DTYPES}:
        return None
    if name in _IN_PLACE and args and args[0].is_floating_point():
        return args[0].dtype  # type: ignore[no-any-return]
    return torch.float32 if name in _PURE and kwargs.get("out") is None else None

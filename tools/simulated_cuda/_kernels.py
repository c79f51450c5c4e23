"""The ops whose CUDA kernels take, refuse or compute something other than the CPU's do."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Kernel = Callable[..., Any]

_HALF_DTYPES = (torch.float16, torch.bfloat16)
_LIBRARY = torch.library.Library("aten", "IMPL")


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype in _HALF_DTYPES else value


def _one_dtype(*tensors: Any) -> torch.dtype:
    first, *others = (t.dtype for t in tensors if isinstance(t, Tensor) and t.is_floating_point())
    for other in others:
        if other != first:
            raise RuntimeError(f"expected scalar type {first} but found {other}")
    return first


def _rounded(results: Any, dtype: torch.dtype) -> Any:
    if isinstance(results, tuple):
        return tuple(_rounded(result, dtype) for result in results)
    return None if results is None else results.to(dtype)


def _sums_in_fp32(on_host: Kernel, *args: Any, **kwargs: Any) -> Any:
    """CUDA adds up 16-bit terms in fp32, and rounds once."""
    return _rounded(on_host(*map(_widened, args), **kwargs), _one_dtype(*args))


def _layer_norm(on_host: Kernel, *args: Any) -> Any:
    """CUDA takes only one dtype, and keeps fp32 statistics."""
    output, *statistics = on_host(*map(_widened, args))
    return output.to(_one_dtype(*args)), *statistics


def _layer_norm_backward(on_host: Kernel, *args: Any) -> Any:
    grad, input, _, _, _, weight, bias, _ = args
    return _rounded(on_host(*map(_widened, args)), _one_dtype(grad, input, weight, bias))


def _vector_norm(on_host: Kernel, input: Tensor, *args: Any, dtype: Any = None) -> Any:
    """CUDA adds in a tree. The CPU's long chains lose digits, unless they are in float64."""
    if not input.is_floating_point():
        return on_host(input, *args, dtype=dtype)
    return on_host(input.double(), *args).to(dtype or input.dtype)


def _softmax(on_host: Kernel, input: Tensor, dim: int, half_to_float: bool) -> Any:
    return on_host(input.float() if half_to_float else input, dim, False)


def _softmax_backward(
    on_host: Kernel, grad: Tensor, output: Tensor, dim: int, input_dtype: torch.dtype
) -> Any:
    return on_host(grad, output, dim, output.dtype).to(input_dtype)


def _fused_adamw(
    on_host: Kernel, weights: list[Tensor], *args: Any, weight_decay: float, **options: Any
) -> None:
    """CUDA subtracts the decay where a CPU multiplies, which differs for an infinite weight."""
    if weight_decay:
        found_inf = options.get("found_inf")
        for weight in weights:
            decayed = weight - options["lr"] * weight_decay * weight
            weight.copy_(decayed if found_inf is None else decayed.where(found_inf != 1, weight))
    on_host(weights, *args, weight_decay=0.0, **options)


def _product_as(op: Kernel, *args: Any, out: Tensor | None = None, **kwargs: Any) -> Tensor:
    """With ``out_dtype``, which only CUDA has: 16-bit matrices, and an fp32 result."""
    *operands, out_dtype = args
    if out_dtype not in (_one_dtype(*operands[-2:]), torch.float32):
        raise RuntimeError("out_dtype must be the same as the matrices' dtype, or fp32")
    if out is not None and out.dtype != out_dtype:
        raise RuntimeError("out_dtype must be the same as the dtype of out")
    result: Tensor = op(*map(_widened, operands), **kwargs)
    return result.to(out_dtype) if out is None else out.copy_(result)


def _lstm_cell(
    inputs: Tensor, hidden: Tensor, cell: Tensor, *biases: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Only CUDA has the fused cells. Autograd follows these ops, so no workspace is needed."""
    terms = (term.float() for term in (hidden, *biases) if term is not None)
    enters, stays, candidate, leaves = sum(terms, inputs.float()).chunk(4, 1)
    new = stays.sigmoid() * cell + enters.sigmoid() * candidate.tanh()
    return _rounded((leaves.sigmoid() * new.tanh(), new, cell.new_empty(0)), inputs.dtype)  # type: ignore[no-any-return]


def _gru_cell(
    inputs: Tensor,
    hidden: Tensor,
    state: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    given, kept = (
        (gates.float() + (0 if bias is None else bias)).chunk(3, 1)
        for gates, bias in ((inputs, input_bias), (hidden, hidden_bias))
    )
    reset, stays = ((given[index] + kept[index]).sigmoid() for index in range(2))
    new = (given[2] + reset * kept[2]).tanh().lerp(state.float(), stays)
    return _rounded((new, state.new_empty(0)), inputs.dtype)  # type: ignore[no-any-return]


_AROUND_THE_CPUS: dict[Kernel, list[str]] = {
    _sums_in_fp32: [
        *("mm", "addmm", "bmm", "baddbmm", "convolution", "convolution_backward"),
        *("nll_loss_forward", "nll_loss2d_forward", "_embedding_bag_backward"),
        *("native_group_norm", "native_group_norm_backward"),
    ],
    _layer_norm: ["native_layer_norm"],
    _layer_norm_backward: ["native_layer_norm_backward"],
    _vector_norm: ["linalg_vector_norm"],
    _fused_adamw: ["_fused_adamw_", "_fused_adamw_.tensor_lr"],
    _softmax: ["_softmax", "_log_softmax"],
    _softmax_backward: ["_softmax_backward_data", "_log_softmax_backward_data"],
}


def install() -> None:
    keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
    kernels: dict[str, Kernel] = {
        "mm.dtype": functools.partial(_product_as, torch.mm),
        "mm.dtype_out": functools.partial(_product_as, torch.mm),
        "bmm.dtype": functools.partial(_product_as, torch.bmm),
        "addmm.dtype": functools.partial(_product_as, torch.addmm),
        "addmm.dtype_out": functools.partial(_product_as, torch.addmm),
        "record_stream": lambda tensor, stream: None,
    }
    for kernel, names in _AROUND_THE_CPUS.items():
        for name in names:
            on_host = torch.library.get_kernel(f"aten::{name}", "CUDA").call_boxed
            kernels[name] = functools.partial(kernel, functools.partial(on_host, keys))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # replacing kernels is the purpose
        for name, kernel in kernels.items():
            _LIBRARY.impl(name, kernel, "CUDA")
        for key in ("AutogradCUDA", "CUDA"):
            _LIBRARY.impl("_thnn_fused_lstm_cell", _lstm_cell, key)
            _LIBRARY.impl("_thnn_fused_gru_cell", _gru_cell, key)

"""A dispatch mode that makes 16-bit models fast and finite on a CPU.

Without half-precision matrix hardware, torch's 16-bit products are many times slower than fp32.
The mode widens their operands and rounds the result. Every op keeps its dtypes: gradient
checkpointing relies on that, and so does a backward pass that runs outside the mode.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import has_torch_function_unary

from halfstep.core import torch_private
from halfstep.core.amp_modes import outside_function_mode
from halfstep.core.cpu import half_matmul
from halfstep.core.cpu.half_matmul import has_matrix_hardware
from halfstep.core.tensors import HALF_DTYPES, is_plain, widened

Op = Callable[..., Any]
Handler = Callable[..., Any]  # takes the op, then its arguments

_FEW_TERMS = 16  # a 16-bit sum of so few loses little more than its own rounding


def cpu_mode(
    dtype: torch.dtype | None, mixes_dtypes: bool | None = True
) -> contextlib.AbstractContextManager[Any]:
    """The context for a pass on a CPU in ``dtype``. With no dtype, it does nothing."""
    if dtype is None or torch.compiler.is_compiling():
        return contextlib.nullcontext()
    if not mixes_dtypes and can_do_without(dtype):
        return contextlib.nullcontext()
    handlers = _handlers(not has_matrix_hardware(dtype), bool(mixes_dtypes))
    current = torch_private.current_dispatch_mode()
    if not isinstance(current, _CpuMode):
        return _CpuMode(handlers)
    return contextlib.nullcontext() if current.handlers is handlers else _in_its_place(handlers)


@contextlib.contextmanager
def _in_its_place(handlers: dict[Op, Handler]) -> Iterator[None]:
    """Stacked on the mode that is on, a second one would send every op through Python twice."""
    with torch_private.pop_dispatch_mode(), _CpuMode(handlers):
        yield


def can_do_without(dtype: torch.dtype) -> bool:
    """Whether a model that computes only in this dtype is fast and finite with no mode."""
    return dtype == torch.bfloat16 and has_matrix_hardware(dtype)


class _CpuMode(torch_private.TorchDispatchMode):
    supports_higher_order_operators = True
    avoidable_by_halfstep = True

    def __init__(self, handlers: dict[Op, Handler]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.handlers = handlers

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # otherwise torch.compile runs eagerly inside the mode, and says nothing

    def __torch_dispatch__(
        self, func: Op, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        # Backward can leave the function mode on, which would then see every call made here.
        run = _CpuMode._run_outside if has_torch_function_unary(None) else _CpuMode._run
        return run(self, func, args, kwargs or {})

    def _run(self, func: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        handler = self.handlers.get(func)
        if handler is not None:
            if not _dense_cpu_dtypes(args).isdisjoint(HALF_DTYPES):
                return handler(func, *args, **kwargs)
        elif _is_composite(func) and _dense_cpu_dtypes(args):
            with self:
                return _decompose(func, *args, **kwargs)
        return func(*args, **kwargs)

    _run_outside = outside_function_mode(_run)


def _dense_cpu_dtypes(args: tuple[Any, ...]) -> set[torch.dtype]:
    """The dtypes of the floating tensors; none unless all tensors are ordinary ones on a CPU."""
    dtypes = set()
    for value in args:
        for tensor in value if type(value) is list else (value,):
            if isinstance(tensor, Tensor):
                is_dense = tensor.layout is torch.strided and not tensor.is_nested
                if not (tensor.is_cpu and is_dense and is_plain(tensor)):
                    return set()
                if tensor.is_floating_point():
                    dtypes.add(tensor.dtype)
    return dtypes


@functools.cache
def _is_composite(op: Any) -> bool:
    """Whether this is an aten op, other than a view, that torch builds out of other ops."""
    return (
        op.namespace == "aten"  # first, because higher-order ops have no `is_view`
        and not op.is_view
        and torch_private.has_kernel(op, "CompositeImplicitAutograd")
        and not torch_private.has_kernel(op, "CPU")
    )


def _decompose(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Under inference_mode, ops such as linear arrive whole instead of as the products inside.

    torch turns autocast off inside a mode. It is turned on again for the parts, unless it has
    already cast the arguments of the whole op.
    """
    was_cast = torch_private.has_kernel(op, "AutocastCPU")
    with (
        torch.overrides.enable_reentrant_dispatch(),
        torch.autocast("cpu", enabled=False) if was_cast else contextlib.nullcontext(),
    ):
        return torch_private.run_composite_kernel(op, *args, **kwargs)


def _in_fp32(op: Op, *args: Any, **kwargs: Any) -> Any:
    """Run in fp32, and round the results to the dtype of the first argument."""
    dtype = args[0].dtype
    results = op(*map(widened, args), **{key: widened(value) for key, value in kwargs.items()})
    if isinstance(results, Tensor):
        return results.to(dtype)
    return tuple(r if r is None or not r.is_floating_point() else r.to(dtype) for r in results)


def _uniform_in_fp32(op: Op, *args: Any, **kwargs: Any) -> Any:
    """torch refuses operands of mixed dtypes, and widening must not hide that."""
    if len(_dense_cpu_dtypes(args)) > 1:
        return op(*args, **kwargs)
    return _in_fp32(op, *args, **kwargs)


def _mixed_in_fp32(op: Op, *args: Any, **kwargs: Any) -> Any:
    """For ops that need autocast to reconcile their dtypes: torch turns it off in a mode."""
    if len(_dense_cpu_dtypes(args)) > 1:
        return _in_fp32(op, *args, **kwargs)
    return op(*args, **kwargs)


def _lstm(op: Op, *args: Any, **kwargs: Any) -> Any:
    """Autocast hands 16-bit values to oneDNN's LSTM even where it has no code for them."""
    if args[0].dtype == torch.bfloat16 and torch_private.onednn_has_bf16():
        return op(*args, **kwargs)
    return _in_fp32(op, *args, **kwargs)


def _is_uniform(args: tuple[Any, ...], dtype: torch.dtype) -> bool:
    return dtype in HALF_DTYPES and all(v.dtype == dtype for v in args if isinstance(v, Tensor))


def _attention(op: Op, *args: Any, **kwargs: Any) -> Any:
    if not _is_uniform(args[:3], args[0].dtype):
        return op(*args, **kwargs)
    output, log_sum_exp = op(*map(widened, args), **{k: widened(v) for k, v in kwargs.items()})
    return output.to(args[0].dtype), log_sum_exp


def _batched_into(op: Op, left: Tensor, right: Tensor, *, out: Tensor) -> Tensor:
    if not _is_uniform((left, right), out.dtype) or out.shape != (*left.shape[:2], right.shape[-1]):
        return op(left, right, out=out)  # type: ignore[no-any-return]
    return out.copy_(torch.bmm(left.float(), right.float()))


def _product(op: Any, *args: Tensor, **kwargs: Any) -> Any:
    """mm and addmm, also in place and with ``out``."""
    *_, left, right = args
    bias = args[0] if len(args) == 3 else None
    out = bias if op is torch.ops.aten.addmm_.default else kwargs.get("out")
    if not (
        left.dim() == right.dim() == 2
        and left.shape[1] == right.shape[0]
        and left.numel()
        and right.numel()
        and _is_uniform((*args, out), left.dtype)
        and (out is None or out.shape == (left.shape[0], right.shape[1]))
    ):
        return op(*args, **kwargs)  # nothing to multiply, or torch has an error to report
    if out is None:
        out = left.new_empty(left.shape[0], right.shape[1])
    beta, alpha = kwargs.get("beta", 1), kwargs.get("alpha", 1)
    return half_matmul.addmm(bias, left, right, out, beta, alpha)


def _nll_loss(
    op: Op, input: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int
) -> Any:
    """torch adds up the targets' losses in 16 bits: an fp16 mean over 8,192 of them is inf."""
    losses, total_weight = op(input, target, weight, 0, ignore_index)
    if reduction == 0:
        return losses, total_weight
    target = target.long()  # uint8 would wrap ignore_index, and index as a mask
    counted = target[target != ignore_index]
    total_weight = torch.as_tensor(
        counted.numel() if weight is None else weight.float()[counted].sum()
    )
    loss = losses.sum(dtype=torch.float32)
    if reduction == 1:
        loss = loss / total_weight
    rounded = total_weight.to(input.dtype)
    # Backward divides by the total, so one that overflows 16 bits is returned in fp32.
    return loss.to(input.dtype), rounded if rounded.isfinite() else total_weight.float()


def _nll_loss_backward(op: Op, grad: Tensor, input: Tensor, *args: Any) -> Any:
    *middle, total_weight = args
    if total_weight.dtype != input.dtype:
        if middle[2] == 1:
            grad = (grad.float() / total_weight).to(input.dtype)
        total_weight = input.new_ones(())
    return op(grad, input, *middle, total_weight)


def _norm(op: Op, *args: Any) -> Any:
    """Layer and group norm of fp32 values with 16-bit weights, which torch refuses on a CPU."""
    if args[0].dtype in HALF_DTYPES:
        return op(*args)
    return op(*map(widened, args))  # autograd rounds the weights' gradients


def _layer_norm_backward(op: Op, grad: Tensor, input: Tensor, *args: Any) -> Any:
    """torch sums the gradients of weight and bias over the rows in 16 bits, even for fp32 ones."""
    shape, *_, wanted = args
    is_short = input.numel() <= _FEW_TERMS * math.prod(shape)
    if is_short or input.dtype not in HALF_DTYPES or not any(wanted[1:]):
        return _norm(op, grad, input, *args)
    input_grad, *others = op(grad.float(), input.float(), *map(widened, args))
    return None if input_grad is None else input_grad.to(input.dtype), *others  # autograd rounds


@functools.cache
def _handlers(widens_products: bool, mixes_dtypes: bool) -> dict[Op, Handler]:
    names: dict[Handler, list[str]] = {
        _nll_loss: ["nll_loss_forward", "nll_loss2d_forward"],
        _nll_loss_backward: ["nll_loss_backward", "nll_loss2d_backward"],
        _lstm: ["mkldnn_rnn_layer", "mkldnn_rnn_layer_backward"],
        _norm: ["native_layer_norm", "native_group_norm", "native_group_norm_backward"],
        _layer_norm_backward: ["native_layer_norm_backward"],
        _in_fp32: ["_embedding_bag_backward"],
    }
    whole_layers = ["_native_multi_head_attention", "_transformer_encoder_layer_fwd"]
    uncast = ["mv", "addmv", "dot", "vdot", "_trilinear"]  # the CPU's autocast skips these
    mixed = names.setdefault(_in_fp32 if widens_products else _mixed_in_fp32, [])
    mixed += [*whole_layers, *(uncast if mixes_dtypes else [])]
    if widens_products:
        names[_product] = ["mm", "mm.out", "addmm", "addmm.out", "addmm_"]
        names[_batched_into] = ["bmm.out"]
        names[_attention] = ["_scaled_dot_product_flash_attention_for_cpu"]
        names[_uniform_in_fp32] = [
            *("bmm", "baddbmm", "addbmm", *([] if mixes_dtypes else uncast)),
            *("convolution", "convolution_backward"),
        ]
        names[_in_fp32].append("_scaled_dot_product_flash_attention_for_cpu_backward")
    return {_aten(name): handler for handler, some in names.items() for name in some}


def _aten(name: str) -> Op:
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")  # type: ignore[no-any-return]

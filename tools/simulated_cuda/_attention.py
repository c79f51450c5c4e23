"""torch's fused attention kernels, which only CUDA builds have: packed flash, and efficient.

They refuse what the real ones do, leave unwritten what those leave, and round where those round.
"""

import functools
import itertools
import math
import random
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

_LIBRARY = torch.library.Library("aten", "IMPL")
_HALF_DTYPES = (torch.float16, torch.bfloat16)
_MOST_GRID_Y = 2**16 - 1
_BLOCK_QUERIES = 256
_TILE = 64  # the efficient kernels' smallest


def _require(condition: object, message: str) -> None:
    if not condition:
        raise RuntimeError(message)


class _Softmax(NamedTuple):
    """The arithmetic of both kernels, on CPU tensors of [..., rows, head size]."""

    scale: float
    p: float
    generator: random.Random  # torch's would refuse to draw under vmap
    dtype: torch.dtype

    def forward(self, q: Tensor, k: Tensor, v: Tensor, bias: Any) -> tuple[Tensor, Tensor]:
        scores = q @ k.mT * self.scale + bias
        log_sums = scores.logsumexp(-1)
        log_sums[log_sums == -math.inf] = math.inf  # a query with no key gives zeros
        weights = (scores - log_sums[..., None]).exp()
        return self._rounded(weights * self._kept(weights)) @ v / (1 - self.p), log_sums

    def backward(self, inputs: Sequence[Tensor], bias: Any, *others: Tensor) -> list[Tensor]:
        (q, k, v), (output, log_sums, grad) = inputs, others
        weights = (q @ k.mT * self.scale + bias - log_sums[..., None]).exp()
        kept, means = self._kept(weights), (grad * output).sum(-1, keepdim=True)
        grad_scores = self._rounded(weights * (grad @ v.mT * kept / (1 - self.p) - means))
        grad_v = self._rounded(weights * kept).mT @ grad / (1 - self.p)
        return [grad_scores @ k * self.scale, grad_scores.mT @ q * self.scale, grad_v, grad_scores]

    def _kept(self, weights: Tensor) -> Any:
        if not (self.p and weights.numel()):
            return True
        bits = bytearray(self.generator.randbytes(2 * weights.numel()))
        return torch.frombuffer(bits, dtype=torch.int16).view_as(weights) >= (self.p - 0.5) * 2**16

    def _rounded(self, factor: Tensor) -> Tensor:
        return factor.to(self.dtype).float()


def _softmax(query: Tensor, scale: float | None, p: float, seed: Tensor) -> _Softmax:
    _require(p < 1, "dropout_p must be below 1")
    generator = random.Random(int(seed))
    return _Softmax(query.shape[-1] ** -0.5 if scale is None else scale, p, generator, query.dtype)


def _draw_seed(p: float) -> Tensor:
    """Only dropout advances the generator."""
    return torch.randint(2**62, ()) if p else torch.tensor(0)


def _on_host(tensor: Tensor) -> Tensor:
    """A kernel reads its operands with no host sync."""
    host = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor, non_blocking=True)
    return host.float() if host.is_floating_point() else host


def _on_device(host: Tensor, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return like.new_empty(host.shape, dtype=dtype).copy_(host, non_blocking=True)


def _check_operands(query: Tensor, *others: Tensor, alignment: int) -> None:
    for tensor in (query, *others):
        _require(tensor.device == query.device, "all operands must be on one CUDA device")
        _require(tensor.dtype == query.dtype, "all operands must have the same dtype")
        _require(tensor.stride(-1) == 1, "Input tensor must have contiguous last dimension")
        steps = [step for step, n in zip(tensor.stride()[:-1], tensor.shape, strict=False) if n > 1]
        offsets = tensor.data_ptr() // tensor.itemsize, *steps
        _require(not any(offset % alignment for offset in offsets), "misaligned address")


def _flash_blocks(
    inputs: Sequence[Tensor],
    starts: Sequence[Tensor],
    longest: Sequence[int],
    window: Sequence[Any],
) -> Iterator[tuple[slice, slice, Tensor]]:
    """Check the operands. Gives the rows of some queries and of their keys, and their bias."""
    query, key, value = inputs
    _require(
        torch.cuda.get_device_capability(query.device) >= (8, 0), "FlashAttention needs Ampere"
    )
    _require(query.dtype in _HALF_DTYPES, "FlashAttention only support fp16 and bf16 data type")
    _require(None not in starts, "only packed flash attention is simulated")
    _require(query.dim() == 3 and key.shape == value.shape, "operands have the wrong shapes")
    _require(key.shape[2] == query.shape[2], "operands have the wrong shapes")
    _require(query.shape[1] % key.shape[1] == 0, "key/value heads must divide the query's")
    _require(longest[0] > 1 or key.shape[1] == query.shape[1], "decoding is not simulated")
    _require(query.shape[2] <= 256, "FlashAttention only supports head dimension at most 256")
    _require(query.shape[2] % 8 == 0, "head_size must be a multiple of 8")
    _check_operands(*inputs, alignment=8)
    for each in starts:
        _require(each.dtype == torch.int32, "cu_seqlens must have dtype int32")
        _require(each.device == query.device, "cu_seqlens must be on CUDA")
        _require(each.is_contiguous(), "cu_seqlens must be contiguous")
        _require(each.shape == starts[0].shape, "cu_seqlens must have shape (batch_size + 1)")
    _require(1 < len(starts[0]) <= _MOST_GRID_Y + 1, "batch size must be positive, and fit a grid")

    before, after = (math.inf if side is None or side < 0 else side for side in window)
    bounds = (itertools.pairwise(_on_host(each).tolist()) for each in starts)
    for (first, end), (first_key, end_key) in zip(*bounds, strict=True):
        _require(end <= len(query) and end_key <= len(key), "an illegal memory access")
        _require(end - first <= longest[0] and end_key - first_key <= longest[1], "max_q or max_k")
        for row in range(first, end, _BLOCK_QUERIES):
            # A window is aligned to the last query and the last key.
            own = torch.arange(row, min(row + _BLOCK_QUERIES, end)) + end_key - end
            begin = int(min(max(first_key, own[0].item() - before), end_key))
            stop = int(max(min(end_key, own[-1].item() + after + 1), begin))
            distance = torch.arange(begin, stop) - own[:, None]
            bias = torch.where((-before <= distance) & (distance <= after), 0.0, -math.inf)
            yield slice(row, row + len(own)), slice(begin, stop), bias


def _by_query_head(inputs: Sequence[Tensor]) -> list[Tensor]:
    """On the host, as [heads of the first, rows, head size]."""
    heads = inputs[0].shape[1]
    return [_on_host(t).repeat_interleave(heads // t.shape[1], 1).transpose(0, 1) for t in inputs]


def _flash_forward(
    *args: Any,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    **others: Any,
) -> tuple[Tensor, ...]:
    inputs, starts, longest, (p, is_causal, debugs) = args[:3], args[3:5], args[5:7], args[7:]
    _require(not debugs and not others, "this option of flash attention is not simulated")
    window = window_size_left, 0 if is_causal else window_size_right
    blocks, query, seed = [*_flash_blocks(inputs, starts, longest, window)], args[0], _draw_seed(p)
    q, k, v = _by_query_head(inputs)
    output, log_sums = torch.full_like(q, math.nan), q.new_full(q.shape[:2], math.nan)
    softmax = _softmax(query, scale, p, seed)
    for rows, keys, bias in blocks:
        output[:, rows], log_sums[:, rows] = softmax.forward(
            q[:, rows], k[:, keys], v[:, keys], bias
        )
    return (
        _on_device(output.transpose(0, 1), query),
        _on_device(log_sums, query, torch.float32),
        _on_device(seed.expand(2), query, torch.uint64),
        query.new_empty((), dtype=torch.uint64),
        query.new_empty(0),
    )


def _flash_backward(
    grad: Tensor,
    *args: Any,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
) -> tuple[Tensor, ...]:
    inputs, (output, log_sums), starts, longest = args[:3], args[3:5], args[5:7], args[7:9]
    (p, is_causal, rng_state, _), query = args[9:], args[0]
    window = window_size_left, 0 if is_causal else window_size_right
    blocks = [*_flash_blocks(inputs, starts, longest, window)]
    _check_operands(query, grad.contiguous(), output.contiguous(), alignment=8)
    _require(grad.shape == output.shape == query.shape, "dout and out must have the shape of q")
    _require(rng_state.dtype == torch.uint64 and rng_state.is_cuda, "rng_state must be forward's")
    q, k, v, output, grad = _by_query_head((*inputs, output, grad))
    log_sums, grads = _on_host(log_sums), [torch.full_like(each, math.nan) for each in (q, k, v)]
    for result, each in zip(grads, (*starts, starts[1]), strict=True):
        first, *_, end = _on_host(each).tolist()
        result[:, first:end] = 0  # the other rows are never written
    softmax = _softmax(query, scale, p, _on_host(rng_state).long()[0])
    for rows, keys, bias in blocks:
        others = output[:, rows], log_sums[:, rows], grad[:, rows]
        parts = softmax.backward((q[:, rows], k[:, keys], v[:, keys]), bias, *others)
        for result, where, part in zip(grads, (rows, keys, keys), parts[:3], strict=True):
            result[:, where] += part
    # Each query head's share of a key's gradient is rounded before the sum.
    rounded = (each.to(query.dtype).float().transpose(0, 1) for each in grads)
    pairs = zip(rounded, inputs, strict=True)
    return tuple(_on_device(g.unflatten(1, (t.shape[1], -1)).sum(2), query) for g, t in pairs)


def _efficient_operands(
    inputs: Sequence[Tensor], bias: Tensor | None, is_causal: bool
) -> tuple[list[Tensor], Any]:
    """Check the operands, and copy them to the host."""
    query, key, value = inputs
    has_bf16 = torch.cuda.get_device_capability(query.device) >= (8, 0)
    dtypes = torch.float16, torch.float32, *[torch.bfloat16] * has_bf16
    _require(query.dtype in dtypes, "cutlassF: no kernel found to launch!")
    _require(len(query) <= _MOST_GRID_Y, "this call is not simulated")
    _require(query.dim() == 4 and key.shape == value.shape, "operands have the wrong shapes")
    _require(key.shape[:2] == query.shape[:2], "operands have the wrong shapes")
    _check_operands(*inputs, *[] if bias is None else [bias], alignment=16 // query.itemsize)
    if bias is not None:
        _require(bias.shape == (*query.shape[:3], key.shape[2]), "attn_bias: wrong shape")
    host_bias = 0.0 if bias is None else _on_host(bias)
    if is_causal:  # unlike flash's, aligned to the first query and the first key
        host_bias += torch.full((query.shape[2], key.shape[2]), -math.inf).triu_(1)
    return [*map(_on_host, inputs)], host_bias


def _efficient_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    keeps_log_sums: bool,
    p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    (q, k, v), host_bias = _efficient_operands((query, key, value), bias, is_causal)
    seed = _draw_seed(p)
    output, log_sums = _softmax(query, scale, p, seed).forward(q, k, v, host_bias)
    padded = torch.nn.functional.pad(log_sums, (0, -query.shape[2] % 32), value=math.inf)
    log_sums = _on_device(padded if keeps_log_sums else padded[..., :0], query, torch.float32)
    # Outside a graph's capture, the generator's seed and offset are on the host.
    return _on_device(output.transpose(1, 2), query).transpose(1, 2), log_sums, seed, seed * 0


def _efficient_backward(grad: Tensor, *args: Any, scale: float | None = None) -> tuple[Any, ...]:
    query, (bias, output, log_sums, seed, _, p, wanted, *is_causal) = args[0], args[3:]
    inputs, host_bias = _efficient_operands(args[:3], bias, any(is_causal))
    _require(bias is not None or not wanted[3], "bias_requires_grad needs a bias")
    _require(output.transpose(1, 2).is_contiguous(), "out must have forward's strides")
    _require(seed.is_cpu, "the seed must be forward's")
    _check_operands(query, output, grad.contiguous(), alignment=16 // query.itemsize)
    others = map(_on_host, (output, log_sums[..., : query.shape[2]], grad))
    *grads, grad_scores = _softmax(query, scale, p, seed).backward(inputs, host_bias, *others)
    grads = [_on_device(each.transpose(1, 2), query).transpose(1, 2) for each in grads]
    return *grads, _bias_gradient(grad_scores, bias, any(is_causal)) if wanted[3] else None


def _bias_gradient(grad_scores: Tensor, bias: Tensor, is_causal: bool) -> Tensor:
    """It is dense even if the bias is expanded, and its rows are padded to 16 elements."""
    queries, keys = grad_scores.shape[2:]
    if is_causal:  # the tiles that the kernel skips are never written
        is_skipped = torch.arange(keys) // _TILE > torch.arange(queries)[:, None] // _TILE
        grad_scores = grad_scores.masked_fill(is_skipped, math.nan)
    padded = torch.nn.functional.pad(grad_scores, (0, -keys % 16), value=math.nan)
    return _on_device(padded, bias)[..., :keys]


def _with_plain_host_ops(kernel: Any, *args: Any, **kwargs: Any) -> Any:
    with torch.autocast("cpu", enabled=False), torch.device("cpu"):
        return kernel(*args, **kwargs)


def install() -> None:
    kernels: dict[str, Any] = {
        "_flash_attention_forward": _flash_forward,
        "_flash_attention_backward": _flash_backward,
        "_scaled_dot_product_efficient_attention": _efficient_forward,
        "_scaled_dot_product_efficient_attention_backward": _efficient_backward,
    }
    for name, kernel in kernels.items():
        _LIBRARY.impl(
            name, functools.partial(_with_plain_host_ops, kernel), "CUDA", allow_override=True
        )
    # torch's own switches stay off, or a CUDA build's SDPA would ask the driver about the device.
    # So SDPA is spelled out, and Python sees these switches instead.
    for backend in ("flash", "mem_efficient"):
        switch = {"is_on": True}
        setattr(torch._C, f"_get_{backend}_sdp_enabled", functools.partial(switch.get, "is_on"))
        setattr(torch._C, f"_set_sdp_use_{backend}", functools.partial(switch.__setitem__, "is_on"))
    torch._C._is_flash_attention_available = lambda: True

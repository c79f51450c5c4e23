"""A step of Adam on compact state: checks the tensors, groups them, and runs a backend."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from halfstep.core.backends import probe_values
from halfstep.core.optimizer_state.compact_moments import BLOCK, decode, encode, in_blocks
from halfstep.core.optimizer_state.remainder import exact_weight, store_remainder
from halfstep.core.tensors import (
    ORDINARY_TYPES,
    fp32_scalar,
    in_memory,
    is_plain,
    local_shard,
    placed_like,
    writable,
)
from halfstep.optimizers._operands import BACKENDS, check_operand, choose_backend, on_device
from halfstep.optimizers.adam import Adam
from halfstep.optimizers.formula import Columns, Formula, Settings


class CompactRow(NamedTuple):
    weight: Tensor
    grad: Tensor
    moments: Tensor
    moment_scales: Tensor
    remainder: Tensor | None
    step: Tensor


class CompactUpdate:
    """As ``Update``, for weights that share no memory.

    Blocks follow row-major order. So a weight or a gradient in another layout is copied,
    one at a time.
    """

    def __init__(self, rows: Iterable[CompactRow], adam: Formula, settings: Settings) -> None:
        by_kind: dict[tuple[Any, ...], list[CompactRow]] = {}
        for index, row in enumerate(map(_checked, rows)):
            weight, grad = row.weight, row.grad
            is_ready = weight.is_contiguous() and grad.is_contiguous()
            alone = None if is_ready and not (weight.is_neg() or grad.is_neg()) else index
            kind = (alone, weight.device, weight.dtype, grad.dtype, row.remainder is None)
            by_kind.setdefault(kind, []).append(row)

        self._calls = []
        for (alone, *_), alike in by_kind.items():
            first = alike[0]
            like = (first.weight, first.grad, first.remainder)
            backend = choose_backend(like, functools.partial(_probe, first), "compact")
            arguments = (adam, on_device(settings, first.weight.device))
            self._calls.append((backend, alike, alone is None, arguments))

    def run(self) -> None:
        for backend, rows, is_ready, arguments in self._calls:
            write_backs: list[tuple[Tensor, Tensor]] = []
            if not is_ready:
                weight, grad = writable(rows[0].weight, write_backs), in_memory(rows[0].grad)
                rows = [rows[0]._replace(weight=weight, grad=grad)]
            for weight, buffer in write_backs:
                buffer.copy_(weight)
            BACKENDS.run(backend, "update_compact", _columns(rows), *arguments)
            for weight, buffer in write_backs:
                weight.copy_(buffer)


def _columns(rows: list[CompactRow]) -> Columns:
    weights, grads, moments, scales, remainders, steps = zip(*rows, strict=True)
    remainders = () if remainders[0] is None else remainders
    return Columns(weights, grads, [moments, scales], remainders, steps)


def _checked(row: CompactRow) -> CompactRow:
    """Check a row, and return its local shards. Weight and gradient may still need a copy."""
    if type(row.weight) not in ORDINARY_TYPES or type(row.grad) not in ORDINARY_TYPES:
        sharded = row._replace(grad=placed_like(row.grad, row.weight))
        row = CompactRow._make(None if t is None else local_shard(t).detach() for t in sharded)
        if not is_plain(row.grad):
            raise TypeError(f"compact state cannot take a gradient of {type(row.grad)}")
    weight, shape = row.weight, row.weight.shape
    check_operand(weight, "the gradient", row.grad, shape)
    check_operand(weight, "step", row.step, (), torch.float32)
    _check_codes(weight, "moments", row.moments, shape, 2)
    _check_codes(weight, "moment_scales", row.moment_scales, (-(-weight.numel() // BLOCK),), 8)
    if row.remainder is not None:
        _check_codes(weight, "remainder", row.remainder, shape, 1)
    return row


def _check_codes(weight: Tensor, name: str, codes: Tensor, shape: Any, size: int) -> None:
    is_integer = codes.itemsize == size and not codes.is_floating_point()
    is_dense = codes.is_contiguous() and not codes.is_neg()
    if not (is_integer and is_dense and codes.shape == shape and codes.device == weight.device):
        raise ValueError(
            f"{name} of a parameter of shape {tuple(weight.shape)} must be {8 * size}-bit integers "
            f"of shape {tuple(shape)}, contiguous and on {weight.device}; got {codes.dtype} of "
            f"shape {tuple(codes.shape)} on {codes.device}"
        )


def _probe(like: CompactRow, backend: Any) -> list[Tensor]:
    """One step on a small tensor of the same dtypes, for the first-use check.

    Backends may round a moment to neighbouring codes, so those are compared at bf16's precision.
    """
    size, device = 2053, like.weight.device
    exact, grad, first, second = probe_values(4, size, seed=0, device=device, dtype=torch.float32)
    words, scales = encode(in_blocks(first), in_blocks(second.square() + 0.5), floor=0)
    weight, remainder = exact.to(like.weight.dtype, copy=True), None
    if like.remainder is not None:
        store_remainder(remainder := like.remainder.new_empty(size), exact)
    grad, step = grad.to(like.grad.dtype, copy=True), fp32_scalar(3, device)
    row = CompactRow(weight, grad, words.view(-1)[:size], scales, remainder, step)
    adam = cast(Adam, Adam(0.0, 0.0, 0.0, 0.0).for_probe())
    backend.update_compact(_columns([row]), adam, Settings(0.5, fp32_scalar(0.5, device)))
    moments = [moment.bfloat16() for moment in decode(words, scales[:, None])]
    return [weight if remainder is None else exact_weight(weight, remainder), grad, step, *moments]

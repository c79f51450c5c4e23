"""Binds the parts of a layer's blocks to their kernels, for ``node.py`` to run.

A bound part holds no parameters, only their places in ``Layer.parameters``. So it serves every
layer of one kind.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfstep.core.tensors import without_autocast
from halfstep.models.layers.block import Block
from halfstep.models.layers.gain import BoundGainAdd
from halfstep.models.layers.parts import Fp32Linear
from halfstep.models.layers.residual import AddNorm, PreNorm
from halfstep.models.ops.add import plan_add
from halfstep.models.ops.column_sums import bind_column_sums
from halfstep.models.ops.linear import Linear
from halfstep.models.ops.masks import masks_for
from halfstep.models.ops.product import keeping_dtype, products_for


class _Fp32Products:
    """The products of an ``Fp32Linear``, whose input and its gradient are like ``like``."""

    def __init__(self, like: Tensor) -> None:
        self._dtype, self._products = like.dtype, products_for(like.float())

    def output(self, input: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor]) -> Tensor:
        with without_autocast(input.device):
            return self._products.output(input.float(), weights, biases)

    def input_gradient(self, grad: Tensor, weights: Sequence[Tensor]) -> Tensor:
        with keeping_dtype(grad):
            return self._products.input_gradient(grad, weights).to(self._dtype)

    def weight_gradient(self, grad: Tensor, input: Tensor, dtype: torch.dtype) -> Tensor:
        with keeping_dtype(grad):
            return self._products.weight_gradient(grad, input.float(), dtype)


class BoundLinear(NamedTuple):
    weights: slice
    biases: slice
    rows: list[int]  # of each weight
    dtype: torch.dtype  # the weights'
    products: Any
    place: int  # in the node's list of stacked weights. Those that stay fp32 count from its end

    @property
    def places(self) -> tuple[slice, slice]:
        return self.weights, self.biases

    def split(self, gradient: Tensor) -> Sequence[Tensor]:
        """The gradient of each stacked weight, or bias."""
        return gradient.split_with_sizes(self.rows) if self.rows[1:] else (gradient,)


class BoundNorm(NamedTuple):
    part: Any  # a bound PreNorm or AddNorm, or a BoundGainAdd
    at: slice
    adds: bool = True  # whether it adds a branch to the stream


class BoundBlock(NamedTuple):
    pre: BoundNorm | None
    inward: BoundLinear
    inner: Tensor  # an example of the mixer's input. A mixer is bound anew to each batch
    outward: BoundLinear
    post: BoundNorm | None  # None if the next block's `pre` adds this block's branch
    # From the gradients of the two linears' outputs, to those of each one's biases.
    sum_biases: Callable[[Tensor, Tensor], tuple[Sequence[Tensor], Sequence[Tensor]]]
    source: BoundLinear | None
    sum_source_biases: Any
    drop_source: Any  # a launch of `plan_add`, for the memory and for its gradient
    is_biased: bool


def bind_blocks(blocks: Sequence[Block], stream: Tensor, like: Tensor) -> list[BoundBlock] | None:
    """Bind to examples with no rows: the ``stream``, and ``like`` in the products' dtype.

    Returns None if a part has no backward of its own, or if the parts' shapes do not fit together.
    """
    bound, end, pending, products = [], 0, None, products_for(like)
    from_start, from_end = itertools.count(), itertools.count(-1, -1)

    def places(count: int) -> slice:
        nonlocal end
        end += count
        return slice(end - count, end)

    def bind_linear(linear: Linear) -> BoundLinear:
        weights, biases = linear
        rows = [weight.shape[0] for weight in weights]
        at = places(len(weights)), places(len(biases)), rows, weights[0].dtype
        if isinstance(linear, Fp32Linear):
            return BoundLinear(*at, _Fp32Products(like), next(from_end))
        return BoundLinear(*at, products, next(from_start))

    for block, following in zip(blocks, (*blocks[1:], None), strict=True):
        parts: Any = block
        inward, outward = bind_linear(parts.inward), bind_linear(parts.outward)
        inner = like.new_empty(0, sum(inward.rows))
        mixed = like.new_empty(0, parts.mixer.output_width(inner.shape[1]))
        branch = like.float() if outward.place < 0 else like
        if not (_fits(parts.inward, like) and _fits(parts.outward, mixed, True) and mixed.shape[1]):
            return None
        norms = [norm for norm in (block.pre_norm, block.post_norm) if norm]
        if sum(outward.rows) != like.shape[1] or not all(norm.takes(like) for norm in norms):
            return None

        pre = post = None
        part: Any
        if norm := block.pre_norm:
            adds = pending is not None
            part = PreNorm(pending or 0.0, norm).bind(like if adds else None, stream, like.dtype)
            pre = BoundNorm(part, places(1 + (norm.bias is not None)), adds)
        norm, pending = block.post_norm, block.dropout
        if block.gain is not None:
            part = None if norm else BoundGainAdd.bind(block.gain, branch, stream, block.dropout)
            post, pending = BoundNorm(part, places(1)), None
        elif norm or outward.place < 0 or not (following and following.pre_norm):
            part, pending = AddNorm(block.dropout, norm).bind(branch, stream), None
            post = BoundNorm(part, places(1 + (norm.bias is not None) if norm else 0))
        if any(each and each.part is None for each in (pre, post)):
            return None
        sums = _bias_sums(block, inward, outward, inner, like)
        source = source_sums = drop_source = None
        if block.source is not None:
            source = bind_linear(parts.source)
            memory = like.new_empty(0, parts.source.weights[0].shape[1])
            if not _fits(parts.source, memory) or sum(source.rows) != 2 * mixed.shape[1]:
                return None
            if p := block.source_dropout:
                drop_source = plan_add(memory, None, memory.dtype, p, masks_for(memory))
            if biases := parts.source.biases:
                keys = like.new_empty(0, sum(source.rows))
                source_sums = bind_column_sums(keys, keys, biases[0].dtype)
        context = source, source_sums, drop_source, block.is_biased
        bound.append(BoundBlock(pre, inward, inner, outward, post, sums, *context))
    return bound


def _fits(linear: Linear, input: Tensor, may_be_fp32: bool = False) -> bool:
    if not isinstance(linear, Fp32Linear):
        return linear.takes(input)
    with without_autocast(input.device):
        is_alone = len(linear.weights) == 1 and not linear.biases
        return may_be_fp32 and is_alone and linear.takes(input.float())


def _bias_sums(
    block: Any, inward: BoundLinear, outward: BoundLinear, inner: Tensor, branch: Tensor
) -> Any:
    has_inward, has_outward = bool(block.inward.biases), bool(block.outward.biases)
    if not (has_inward or has_outward):
        return None
    dtype = (*block.inward.biases, *block.outward.biases)[0].dtype
    sums = bind_column_sums(inner, branch, dtype)

    def sum_biases(grad_inner: Tensor, grad_branch: Tensor) -> tuple[Any, Any]:
        if has_inward and has_outward and grad_inner.shape[0] == grad_branch.shape[0]:
            first, second = sums(grad_inner, grad_branch)
            return inward.split(first), outward.split(second)
        return (
            inward.split(sums(grad_inner, None)[0]) if has_inward else (),
            outward.split(sums(grad_branch, None)[0]) if has_outward else (),
        )

    return sum_biases

"""Binds the parts of a layer's blocks to their kernels, for ``node.py`` to run.

A bound part holds no parameters, only their places in ``Layer.parameters``. So it serves every
layer of one kind.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from halfstep.core.tensors import without_autocast
from halfstep.models.layers.block import Block
from halfstep.models.layers.bound_linear import BoundLinear, Fp32Products
from halfstep.models.layers.gain import BoundGainAdd
from halfstep.models.layers.lora import Adapted
from halfstep.models.layers.norm import BoundRowNorm, Norm
from halfstep.models.layers.parts import Fp32Linear, tensors_of
from halfstep.models.layers.residual import AddNorm, PreNorm
from halfstep.models.ops.add import plan_add
from halfstep.models.ops.column_sums import bind_column_sums
from halfstep.models.ops.linear import Linear, Transposed
from halfstep.models.ops.masks import masks_for
from halfstep.models.ops.product import TransposedProducts, products_for


class BoundNorm(NamedTuple):
    part: Any  # a bound PreNorm, AddNorm, Norm or HeadNorms, or a BoundGainAdd
    at: slice
    adds: bool = True  # whether it adds a branch to the stream


class BoundSource(NamedTuple):
    linear: BoundLinear
    sum_biases: Any
    drop: Any  # a launch of `plan_add`, for the memory and for its gradient


class BoundBlock(NamedTuple):
    pre: BoundNorm | None
    inward: BoundLinear
    head_norms: BoundNorm | None
    outward: BoundLinear
    branch_norm: BoundNorm | None
    post: BoundNorm | None  # None if the next block's `pre` adds this block's branch
    source: BoundSource | None
    inner: Tensor  # an example of the mixer's input. A mixer is bound anew to each batch
    # From the gradients of the two linears' outputs, to those of each one's biases.
    sum_biases: Callable[[Tensor, Tensor], tuple[Sequence[Tensor], Sequence[Tensor]]]
    is_biased: bool


class _Misfit(Exception):
    """A part has no backward of its own, or the parts' shapes do not fit together."""


class Binder:
    """Binds a layer's parts in the order of their parameters, to examples with no rows.

    Args:
        stream: an example of the residual stream.
        like: the same in the products' dtype.
    """

    def __init__(self, stream: Tensor, like: Tensor) -> None:
        self._stream, self._like, self._products = stream, like, products_for(like)
        self._end, self._from_start, self._from_end = 0, itertools.count(), itertools.count(-1, -1)
        self._pending: float | None = None  # the dropout of a branch that is yet to be added
        self.adding_one: list[int] = []  # the places of the weights of such norms

    def blocks(self, blocks: Sequence[Block]) -> list[BoundBlock] | None:
        """None if the layer must run part by part."""
        try:
            return [*map(self._block, blocks, (*blocks[1:], None))]
        except _Misfit:
            return None

    def _block(self, block: Any, following: Block | None) -> BoundBlock:
        like, seeds = self._like, block.adapters_seeds
        inward = self._linear(block.inward, like, seeds[0])
        inner = like.new_empty(0, sum(inward.rows))
        mixed = like.new_empty(0, block.mixer.output_width(inner.shape[1]))
        outward = self._linear(block.outward, mixed, seeds[1], may_be_fp32=True)
        norms = [norm for norm in (block.pre_norm, block.post_norm, block.branch_norm) if norm]
        _require(sum(outward.rows) == like.shape[1] and all(norm.takes(like) for norm in norms))
        branch = like.float() if outward.place < 0 else like

        pre = block.pre_norm and self._pre_norm(block.pre_norm)
        must_add = outward.place < 0 or not (following and following.pre_norm)
        post = self._post(block, branch, must_add)
        source = block.source and self._source(block, mixed.shape[1], seeds[2])
        heads = block.head_norms and self._norm(block.head_norms.bind(inner), *block.head_norms[:2])
        norm = block.branch_norm
        branch_norm = norm and self._norm(BoundRowNorm(norm, branch), norm)
        sums = _bias_sums(block, inward, outward, inner, like)
        parts = pre, inward, heads, outward, branch_norm, post, source
        return BoundBlock(*parts, inner, sums, block.is_biased)

    def _places(self, count: int) -> slice:
        self._end += count
        return slice(self._end - count, self._end)

    def _linear(
        self, part: Linear | Adapted, input: Tensor, seeds: slice, may_be_fp32: bool = False
    ) -> BoundLinear:
        base, adapters = _base(part), None
        _require(input.shape[1] and _fits(base, input, may_be_fp32))
        weights, biases = self._places(len(base.weights)), self._places(len(base.biases))
        if isinstance(part, Adapted):
            _require(adapters := part.bind(input))
        of_adapters = self._places(2 * (seeds.stop - seeds.start))
        products: Any = self._products
        if isinstance(base, Transposed):
            products = TransposedProducts(products)
        elif isinstance(base, Fp32Linear):
            products = Fp32Products(self._like)
        place = next(self._from_end if isinstance(base, Fp32Linear) else self._from_start)
        layout = [*map(len, base.matrices)], base.weights[0].dtype
        return BoundLinear(weights, biases, *layout, products, place, adapters, of_adapters, seeds)

    def _norm(self, part: Any, *norms: Norm | None, adds: bool = True) -> BoundNorm:
        _require(part is not None)
        start = self._end
        for norm in filter(None, norms):
            self.adding_one += [self._end] * norm.adds_one
            self._places(len(tensors_of(norm)))
        return BoundNorm(part, slice(start, self._end), adds)

    def _pre_norm(self, norm: Norm) -> BoundNorm:
        branch = None if self._pending is None else self._like
        part = PreNorm(self._pending or 0.0, norm).bind(branch, self._stream, self._like.dtype)
        return self._norm(part, norm, adds=branch is not None)

    def _post(self, block: Block, branch: Tensor, must_add: bool) -> BoundNorm | None:
        """What adds the branch to the stream, unless the next block's norm can."""
        norm, p, self._pending = block.post_norm, block.dropout, None
        if block.gain is not None:
            _require(part := not norm and BoundGainAdd.bind(block.gain, branch, self._stream, p))
            return BoundNorm(part, self._places(1))
        if norm or must_add:
            return self._norm(AddNorm(p, norm).bind(branch, self._stream), norm)
        self._pending = p
        return None

    def _source(self, block: Any, width: int, seeds: slice) -> BoundSource:
        base, like = _base(block.source), self._like
        memory = like.new_empty(0, base.matrices[0].shape[1])
        linear, keys = self._linear(block.source, memory, seeds), like.new_empty(0, 2 * width)
        _require(sum(linear.rows) == 2 * width)
        sums = bind_column_sums(keys, keys, base.biases[0].dtype) if base.biases else None
        p = block.source_dropout
        drop = plan_add(memory, None, memory.dtype, p, masks_for(memory)) if p else None
        return BoundSource(linear, sums, drop)


def _require(condition: object) -> None:
    if not condition:
        raise _Misfit


def _base(part: Linear | Adapted) -> Linear:
    return part.base if isinstance(part, Adapted) else part


def _fits(linear: Linear, input: Tensor, may_be_fp32: bool) -> bool:
    if not isinstance(linear, Fp32Linear):
        return linear.takes(input)
    with without_autocast(input.device):
        is_alone = len(linear.weights) == 1 and not linear.biases
        return may_be_fp32 and is_alone and linear.takes(input.float())


def _bias_sums(
    block: Any, inward: BoundLinear, outward: BoundLinear, inner: Tensor, branch: Tensor
) -> Any:
    biases = _base(block.inward).biases, _base(block.outward).biases
    has_inward, has_outward = map(bool, biases)
    if not (has_inward or has_outward):
        return None
    sums = bind_column_sums(inner, branch, next(itertools.chain(*biases)).dtype)

    def sum_biases(grad_inner: Tensor, grad_branch: Tensor) -> tuple[Any, Any]:
        if has_inward and has_outward and grad_inner.shape[0] == grad_branch.shape[0]:
            first, second = sums(grad_inner, grad_branch)
            return inward.split(first), outward.split(second)
        return (
            inward.split(sums(grad_inner, None)[0]) if has_inward else (),
            outward.split(sums(grad_branch, None)[0]) if has_outward else (),
        )

    return sum_biases

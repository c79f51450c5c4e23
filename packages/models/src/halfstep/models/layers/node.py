"""A whole layer as one node of autograd's graph.

That saves the host a node for each part, and the device the sum of the stream's two gradients, a
launch for the biases and the memory of an activation's output. A ``Node`` has each part bound to
its kernels, so its forward and backward only allocate and launch.
"""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfstep.core.amp_modes import outside_modes
from halfstep.core.op import gradients_by_autograd, needs_torch_ops
from halfstep.core.tensors import aligned, widened
from halfstep.core.torch_private import direct_apply
from halfstep.models.layers.block import Block, Layer, Seeds, Shared, source_seed
from halfstep.models.layers.bound_block import Binder, BoundBlock, BoundSource
from halfstep.models.layers.bound_linear import Backward
from halfstep.models.layers.packing import Batch, Selection
from halfstep.models.layers.parts import with_tensors
from halfstep.models.ops.product import Stacked, Stacking, keeping_dtype, products_for

_LAYOUT = operator.attrgetter("dtype", "is_cpu", "nbytes")


class Pass(NamedTuple):
    """One forward of a layer."""

    blocks: Sequence[Block]
    batch: Batch
    mixers: Sequence[Any]  # bound to that batch
    seeds: Sequence[Seeds]
    rows: Selection | None  # the rows of the output, if not all are wanted
    stacked: Sequence[Stacked] | None  # copies of the weights, if the caller needs them too


class _Saved(NamedTuple):
    """What a block's forward has saved for each part."""

    mixer: Any
    inputs: Any  # of the two linears, if they are needed
    pre: Any
    inward: Any
    head_norms: Any
    source: Any
    outward: Any
    branch_norm: Any
    post: Any


class Node:
    """Runs any layer of one kind. ``bind`` makes it."""

    def __init__(
        self, layer: Layer, blocks: list[BoundBlock], like: Tensor, adding_one: list[int]
    ) -> None:
        self.blocks, self.like, self._adding_one = blocks, like, adding_one
        self.last_attention = layer.last_attention
        self.layouts = [*map(_LAYOUT, layer.parameters)]
        self.products = products_for(like)
        parts = ((b.inward, b.outward, b.source and b.source.linear) for b in blocks)
        linears = [*filter(None, itertools.chain(*parts))]
        self._linears = [each.places for each in linears if each.place >= 0]
        self._in_fp32 = [each.weights for each in reversed(linears) if each.place < 0]
        self._stacking = Stacking(layer.parameters, self._linears, self.products)
        # The features of the memory, if a block reads it.
        sources = [block.source.linear for block in blocks if block.source]
        self.memory_widths = {layer.parameters[each.weights][0].shape[1] for each in sources}
        self._copying: Stacking | None = None

    @staticmethod
    def bind(layer: Layer, stream: Tensor, dtype: torch.dtype) -> "Node | None":
        """The node for streams like this one, or None if a part has no backward of its own."""
        like = stream.new_empty(0, stream.shape[1], dtype=dtype)
        binder = Binder(like.to(stream.dtype), like)
        blocks = binder.blocks(layer.blocks)
        return None if blocks is None else Node(layer, blocks, like, binder.adding_one)

    def mixers_for(self, layer: Layer, batch: Batch) -> list[Any] | None:
        """The mixers, bound to a batch. None if one has no backward of its own for it."""
        pairs: Any = zip(layer.blocks, self.blocks, strict=True)
        mixers = [block.mixer.bind(bound.inner, batch) for block, bound in pairs]
        return mixers if all(mixers) else None

    def copy_weights(self, layer: Layer) -> tuple[list[Stacked] | None, dict[int, Tensor]]:
        """Copies in the products' dtype: stacked for a ``Pass``, and by parameter's id."""
        parameters = layer.parameters
        if not self.trains_weights([each.requires_grad for each in parameters]):
            return None, {}
        self._copying = self._copying or Stacking(parameters, self._linears, self.products, True)
        with torch.no_grad():
            stacked = self.stack(parameters, self._copying)
        originals = [each for places in self._linears for at in places for each in parameters[at]]
        copies = [copy for each in stacked for copy in each.copies]
        return stacked, dict(zip(map(id, originals), copies, strict=True))

    def stack(
        self, parameters: Sequence[Tensor], stacking: Stacking | None = None
    ) -> list[Stacked]:
        """The weights in the products' dtype, followed by those that stay in fp32."""
        stacked = (stacking or self._stacking)(parameters)
        for at in self._in_fp32:
            stacked.append(Stacked(parameters[at], ()))
        return stacked

    def __call__(self, layer: Layer, this: Pass, stream: Tensor, shared: Shared) -> Tensor:
        return _apply(self, this, stream, *shared, *layer.parameters)

    def with_factors(self, parameters: Sequence[Tensor]) -> Sequence[Tensor]:
        """The parameters, with each norm's ``factors`` in place of its weight."""
        if not self._adding_one:
            return parameters
        result, weights = [*parameters], [widened(parameters[at]) for at in self._adding_one]
        for at, factors in zip(self._adding_one, torch._foreach_add(weights, 1), strict=True):
            result[at] = factors
        return result

    def trains_weights(self, wanted: Sequence[bool]) -> bool:
        """Whether any linear's own weight needs a gradient. Frozen ones are never kept twice."""
        return any(True in wanted[at] for at, _ in self._linears)

    def forward(
        self,
        stream: Tensor,
        memory: Any,
        bias: Any,
        this: Pass,
        parameters: Sequence[Tensor],
        stacked: Sequence[Stacked],
        wanted: Sequence[bool],
    ) -> tuple[Tensor, list[Any]]:
        """The output, and for each block the tuples of tensors of a ``_Saved``."""
        dtype, saved = self.like.dtype, list[Any]()
        branch = seed = None  # a branch that the next block's norm adds to the stream
        for index, block in enumerate(self.blocks):
            pre, inward, heads, outward, branch_norm, post, source = block[:7]
            mixer, seeds, context = this.mixers[index], this.seeds[index], (bias,) * block.is_biased
            for_pre = for_heads = for_branch = for_post = ()
            for_source: Sequence[Tensor] = ()
            if pre:
                normed, stream, for_pre = pre.part.forward(branch, stream, parameters[pre.at], seed)
            else:
                normed = stream if stream.dtype is dtype else stream.to(dtype)
            inner, for_inward = inward.forward(normed, stacked, parameters, seeds)
            if heads:
                inner, for_heads = heads.part.forward(inner, parameters[heads.at])
            if source:
                given = source.drop(memory, None, source_seed(seeds[0])) if source.drop else memory
                keys, for_source = source.linear.forward(given, stacked, parameters, seeds)
                context = (keys,)
            mixed, for_mixer = mixer.forward(inner, seeds[0], *context)
            if this.rows and index == self.last_attention:
                mixed, stream = this.rows.take(mixed), this.rows.take(stream)
            branch, for_outward = outward.forward(mixed, stacked, parameters, seeds)
            seed = seeds[1]
            if branch_norm:
                branch, for_branch = branch_norm.part.forward(branch, parameters[branch_norm.at])
            if post:
                stream, for_post = post.part.forward(branch, stream, parameters[post.at], seed)
                branch = seed = None
            keeps_mixed = outward.needs_input(wanted) and not mixer.recomputes_output
            inputs = normed if inward.needs_input(wanted) else None, mixed if keeps_mixed else None
            saved += for_mixer, inputs, for_pre, for_inward, for_heads, for_source
            saved += for_outward, for_branch, for_post
        return stream, saved

    def backward(
        self,
        grad: Tensor,
        memory: Any,
        this: Pass,
        run: Backward,
        all_saved: Sequence[_Saved],
        wants_inputs: Sequence[bool],
    ) -> tuple[Any, ...]:
        """The gradients of the stream, the memory and the bias. Those in ``run`` are filled in.

        ``grad`` is not changed.
        """
        parameters, wanted, grads, _ = run
        grad_stream: Any = grad
        grad_memory = grad_bias = None
        for index in range(len(self.blocks) - 1, -1, -1):
            block, saved, seeds = self.blocks[index], all_saved[index], this.seeds[index]
            pre, inward, heads, outward, branch_norm, post, source = block[:7]
            (normed, mixed), rows = saved.inputs, index == self.last_attention and this.rows
            if post:
                grad_branch, grad_stream, *grads[post.at] = post.part.backward(
                    saved.post, parameters[post.at], seeds[1], grad_stream, wanted[post.at]
                )
            if branch_norm:
                at = branch_norm.at
                grad_branch, *grads[at] = branch_norm.part.backward(
                    saved.branch_norm, parameters[at], grad_branch, wanted[at]
                )
            grad_mixed, lows = outward.input_gradient(run, grad_branch, saved.outward, seeds)
            if rows:
                grad_mixed, grad_stream = rows.put_back(grad_mixed), rows.put_back(grad_stream)
            trains = outward.needs_input(wanted)
            grad_inner, again, *grad_context = this.mixers[index].backward(
                saved.mixer, seeds[0], grad_mixed, trains
            )
            if trains:
                if mixed is None:
                    mixed = rows.take(again) if rows else again
                outward.weight_gradients(run, grad_branch, mixed, saved.outward, seeds, lows)
            if source:
                own = _memory_gradient(
                    source, run, grad_context[0], memory, saved.source, seeds, wants_inputs[1]
                )
                grad_memory = own if grad_memory is None else grad_memory + own
            elif grad_context and wants_inputs[2]:
                grad_bias = grad_context[0] if grad_bias is None else grad_bias + grad_context[0]
            del grad_mixed, mixed, again, grad_context
            if heads:
                grad_inner, *grads[heads.at] = heads.part.backward(
                    saved.head_norms, parameters[heads.at], grad_inner, wanted[heads.at]
                )
            if True in wanted[inward.biases] or True in wanted[outward.biases]:
                sums = block.sum_biases(grad_inner, grad_branch)
                grads[inward.biases], grads[outward.biases] = sums

            goes_on = bool(index or wants_inputs[0] or (pre and True in wanted[pre.at]))
            # Last, because without dropout the stream's gradient is `grad_branch` itself.
            adds = goes_on and not pre and grad_stream is not grad
            total = grad_stream if adds and grad_stream.dtype is grad_inner.dtype else None
            own, lows = inward.input_gradient(run, grad_inner, saved.inward, seeds, goes_on, total)
            if normed is not None:
                inward.weight_gradients(run, grad_inner, normed, saved.inward, seeds, lows)
            if not goes_on:
                return None, grad_memory, grad_bias
            if pre:
                seed = this.seeds[index - 1][1] if pre.adds else None
                grad_branch, grad_stream, *grads[pre.at] = pre.part.backward(
                    saved.pre, parameters[pre.at], seed, own, grad_stream, wanted[pre.at]
                )
            else:
                grad_stream = grad_stream + own if total is None else own
        return grad_stream, grad_memory, grad_bias

    def by_parts(self, this: Pass, saved: Sequence[Any], stream: Tensor, *others: Any) -> Tensor:
        """Repeat a forward through autograd, with the same dropout masks."""
        like, shared, parameters = self.like, Shared(*others[:2]), others[2:]
        is_cast = any(each.dtype != like.dtype for each in (stream, *parameters))
        is_cast &= like.dtype.itemsize == 2
        with torch.autocast(like.device.type, like.dtype if is_cast else None, is_cast):
            for index, block in enumerate(with_tensors(this.blocks, iter(parameters))):
                seeds = this.seeds[index]
                replay, for_mixer = this.mixers[index].replay, saved[index].mixer
                rows = this.rows if this.rows and index == self.last_attention else Selection()
                mix = lambda inner, *more: replay(inner, for_mixer, seeds[0], *more)  # noqa: B023, E731
                stream = block.by_parts(stream, this.batch, seeds, rows, shared, mix)
        return stream


def _memory_gradient(
    source: BoundSource,
    run: Backward,
    grad: Tensor,
    memory: Tensor,
    saved: Any,
    seeds: Seeds,
    is_wanted: bool,
) -> Any:
    """From the gradient of the context that ``source`` made. Its parameters' are filled in."""
    (linear, sum_biases, drop), seed = source, source.drop and source_seed(seeds[0])
    own, lows = linear.input_gradient(run, grad, saved, seeds, is_wanted)
    if linear.needs_input(run.wanted):
        given = drop(memory, None, seed) if drop else memory
        linear.weight_gradients(run, grad, given, saved, seeds, lows)
    if True in run.wanted[linear.biases]:
        run.grads[linear.biases] = linear.split(sum_biases(grad, None)[0])
    return drop(own, None, seed) if drop and is_wanted else own


class _LayerFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        node: Node,
        this: Pass,
        stream: Tensor,
        memory: Any,
        bias: Any,
        *parameters: Tensor,
    ) -> Tensor:
        stacked = this.stacked or node.stack(parameters)
        wanted = ctx.needs_input_grad[5:]
        output, saved = node.forward(
            aligned(stream), memory, bias, this, node.with_factors(parameters), stacked, wanted
        )
        if this.stacked or (node.products.keeps_copies and node.trains_weights(wanted)):
            saved += [each.weights for each in stacked]
        # Copies of the weights are kept as saved tensors alone, so that backward frees them.
        ctx.node, ctx.this = node, this._replace(stacked=None) if this.stacked else this
        ctx.ends = [*itertools.accumulate(map(len, saved), initial=3 + len(parameters))]
        ctx.save_for_backward(stream, memory, bias, *parameters, *itertools.chain(*saved))
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        node, this, tensors = ctx.node, ctx.this, ctx.saved_tensors
        inputs, parameters = tensors[:3], tensors[3 : ctx.ends[0]]
        groups = iter([tensors[start:end] for start, end in itertools.pairwise(ctx.ends)])
        saved = [_Saved._make(itertools.islice(groups, len(_Saved._fields))) for _ in node.blocks]
        if needs_torch_ops(grad):
            repeat = functools.partial(node.by_parts, this, saved)
            return None, None, *gradients_by_autograd(repeat, (*inputs, *parameters), grad)
        with outside_modes(), keeping_dtype(node.like):
            if [*map(_LAYOUT, parameters)] != node.layouts:  # which a kernel would misread
                raise RuntimeError(
                    "a weight was cast, moved or resized between forward and backward"
                )
            weights = [*groups] or [each.weights for each in node.stack(parameters)]
            wanted, grads = ctx.needs_input_grad, [None] * len(parameters)
            run = Backward(node.with_factors(parameters), wanted[5:], grads, weights)
            of_inputs = node.backward(aligned(grad), inputs[1], this, run, saved, wanted[2:5])
        return None, None, *of_inputs, *grads


_apply = direct_apply(_LayerFunction)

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
from halfstep.core.tensors import aligned
from halfstep.core.torch_private import direct_apply
from halfstep.models.layers.block import Block, Layer, Seeds, Shared, source_seed
from halfstep.models.layers.bound_block import BoundBlock, bind_blocks
from halfstep.models.layers.packing import Batch, Selection
from halfstep.models.layers.parts import with_tensors
from halfstep.models.ops.product import Stacked, Stacking, keeping_dtype, products_for

_LAYOUT = operator.attrgetter("dtype", "is_cpu", "nbytes")


class Pass(NamedTuple):
    """One forward of a layer."""

    blocks: Sequence[Block]
    batch: Batch
    mixers: Sequence[Any]  # bound to that batch
    seeds: Seeds
    rows: Selection | None  # the rows of the output, if not all are wanted
    stacked: Sequence[Stacked] | None  # copies of the weights, if the caller needs them too


class Node:
    """Runs any layer of one kind. ``bind`` makes it."""

    def __init__(self, layer: Layer, blocks: list[BoundBlock], like: Tensor) -> None:
        self.blocks, self.like = blocks, like
        self.last_attention = layer.last_attention
        self.layouts = [*map(_LAYOUT, layer.parameters)]
        self.products = products_for(like)
        parts = ((block.inward, block.outward, block.source) for block in blocks)
        linears = [*filter(None, itertools.chain(*parts))]
        self._linears = [each.places for each in linears if each.place >= 0]
        self._in_fp32 = [each.weights for each in reversed(linears) if each.place < 0]
        self._stacking = Stacking(layer.parameters, self._linears, self.products)
        # The features of the memory, if a block reads it.
        sources = [block.source for block in blocks if block.source]
        self.memory_widths = {layer.parameters[each.weights][0].shape[1] for each in sources}
        self._copying: Stacking | None = None

    @staticmethod
    def bind(layer: Layer, stream: Tensor, dtype: torch.dtype) -> "Node | None":
        """The node for streams like this one, or None if a part has no backward of its own."""
        like = stream.new_empty(0, stream.shape[1], dtype=dtype)
        blocks = bind_blocks(layer.blocks, like.to(stream.dtype), like)
        return None if blocks is None else Node(layer, blocks, like)

    def mixers_for(self, layer: Layer, batch: Batch) -> list[Any] | None:
        """The mixers, bound to a batch. None if one has no backward of its own for it."""
        pairs: Any = zip(layer.blocks, self.blocks, strict=True)
        mixers = [block.mixer.bind(bound.inner, batch) for block, bound in pairs]
        return mixers if all(mixers) else None

    def copy_weights(self, layer: Layer) -> tuple[list[Stacked], dict[int, Tensor]]:
        """Copies in the products' dtype: stacked for a ``Pass``, and by parameter's id."""
        parameters = layer.parameters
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
        """The output, and four tuples of tensors to save for each block."""
        output, dtype, seeds = self.products.output, self.like.dtype, this.seeds
        saved: list[Any] = []
        branch = seed = None  # a branch that the next block's norm adds to the stream
        for index, block in enumerate(self.blocks):
            pre, inward, _, outward, post, _, source, _, drop_source, is_biased = block
            mixer, for_pre, for_post = this.mixers[index], (), ()
            if pre:
                normed, stream, for_pre = pre.part.forward(branch, stream, parameters[pre.at], seed)
            else:
                normed = stream if stream.dtype is dtype else stream.to(dtype)
            inner, context = output(normed, *stacked[inward.place][:2]), (bias,) * is_biased
            if source:
                given = memory
                if drop_source:
                    given = drop_source(memory, None, source_seed(seeds[2 * index]))
                context = (output(given, *stacked[source.place][:2]),)
            mixed, for_mixer = mixer.forward(inner, seeds[2 * index], *context)
            if this.rows and index == self.last_attention:
                mixed, stream = this.rows.take(mixed), this.rows.take(stream)
            branch = outward.products.output(mixed, *stacked[outward.place][:2])
            seed = seeds[2 * index + 1]
            if post:
                stream, for_post = post.part.forward(branch, stream, parameters[post.at], seed)
                branch = seed = None
            # Only a weight's gradient needs the input of its product.
            keeps_mixed = True in wanted[outward.weights] and not mixer.recomputes_output
            inputs = (
                normed if True in wanted[inward.weights] else None,
                mixed if keeps_mixed else None,
            )
            saved += for_pre, for_mixer, for_post, inputs
        return stream, saved

    def backward(
        self,
        grad: Tensor,
        memory: Any,
        this: Pass,
        parameters: Sequence[Tensor],
        weights: Sequence[Sequence[Tensor]],
        saved: Sequence[Any],
        wants_inputs: Sequence[bool],
        wanted: Sequence[bool],
    ) -> list[Any]:
        """The gradients of the stream, the memory, the bias and each parameter.

        ``grad`` is not changed.
        """
        products, seeds = self.products, this.seeds
        grads: list[Any] = [None] * len(parameters)
        grad_stream: Any = grad
        grad_memory = grad_bias = None
        for index in range(len(self.blocks) - 1, -1, -1):
            pre, inward, _, outward, post, sum_biases, source, *_ = block = self.blocks[index]
            mixer = this.mixers[index]
            for_pre, for_mixer, for_post, (normed, mixed) = saved[4 * index : 4 * index + 4]
            rows = this.rows if index == self.last_attention else None
            if post:
                grad_branch, grad_stream, *grads[post.at] = post.part.backward(
                    for_post,
                    parameters[post.at],
                    seeds[2 * index + 1],
                    grad_stream,
                    wanted[post.at],
                )
            grad_mixed = outward.products.input_gradient(grad_branch, weights[outward.place])
            if rows:
                grad_mixed, grad_stream = rows.put_back(grad_mixed), rows.put_back(grad_stream)
            trains = True in wanted[outward.weights]
            grad_inner, again, *grad_context = mixer.backward(
                for_mixer, seeds[2 * index], grad_mixed, trains
            )
            if trains:
                if mixed is None:
                    mixed = rows.take(again) if rows else again
                whole = outward.products.weight_gradient(grad_branch, mixed, outward.dtype)
                grads[outward.weights] = outward.split(whole)
            if source:
                (grad_keys,), drop = grad_context, block.drop_source
                seed = source_seed(seeds[2 * index]) if drop else None
                if wants_inputs[1]:
                    own = products.input_gradient(grad_keys, weights[source.place])
                    own = drop(own, None, seed) if drop else own
                    grad_memory = own if grad_memory is None else grad_memory + own
                if True in wanted[source.weights]:
                    given = drop(memory, None, seed) if drop else memory
                    whole = products.weight_gradient(grad_keys, given, source.dtype)
                    grads[source.weights] = source.split(whole)
                if True in wanted[source.biases]:
                    grads[source.biases] = source.split(block.sum_source_biases(grad_keys, None)[0])
                del grad_keys
            elif grad_context and wants_inputs[2]:
                grad_bias = grad_context[0] if grad_bias is None else grad_bias + grad_context[0]
            del grad_mixed, mixed, again, grad_context
            if normed is not None:
                whole = products.weight_gradient(grad_inner, normed, inward.dtype)
                grads[inward.weights] = inward.split(whole)
            if True in wanted[inward.biases] + wanted[outward.biases]:  # type: ignore[operator]
                grads[inward.biases], grads[outward.biases] = sum_biases(grad_inner, grad_branch)

            if not (index or wants_inputs[0] or (pre and True in wanted[pre.at])):
                return [None, grad_memory, grad_bias, *grads]
            if pre:
                grad_normed = products.input_gradient(grad_inner, weights[inward.place])
                seed = seeds[2 * index - 1] if pre.adds else None
                grad_branch, grad_stream, *grads[pre.at] = pre.part.backward(
                    for_pre, parameters[pre.at], seed, grad_normed, grad_stream, wanted[pre.at]
                )
            elif grad_stream.dtype is products.dtype and grad_stream is not grad:
                # Last, because without dropout this is `grad_branch` itself.
                grad_stream = products.input_gradient(
                    grad_inner, weights[inward.place], grad_stream
                )
            else:
                grad_stream = grad_stream + products.input_gradient(
                    grad_inner, weights[inward.place]
                )
        return [grad_stream, grad_memory, grad_bias, *grads]

    def by_parts(self, this: Pass, saved: Sequence[Any], stream: Tensor, *others: Any) -> Tensor:
        """Repeat a forward through autograd, with the same dropout masks."""
        like, shared, parameters = self.like, Shared(*others[:2]), others[2:]
        is_cast = any(each.dtype != like.dtype for each in (stream, *parameters))
        is_cast &= like.dtype.itemsize == 2
        with torch.autocast(like.device.type, like.dtype if is_cast else None, is_cast):
            for index, block in enumerate(with_tensors(this.blocks, iter(parameters))):
                seeds = this.seeds[2 * index : 2 * index + 2]
                replay, for_mixer = this.mixers[index].replay, saved[4 * index + 1]
                rows = this.rows if this.rows and index == self.last_attention else Selection()
                mix = lambda inner, *more: replay(inner, for_mixer, seeds[0], *more)  # noqa: B023, E731
                stream = block.by_parts(stream, this.batch, seeds, rows, shared, mix)
        return stream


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
            aligned(stream), memory, bias, this, parameters, stacked, wanted
        )
        if this.stacked or node.products.keeps_copies:
            saved += [each.weights for each in stacked]
        # Copies of the weights are kept as saved tensors alone, so that backward frees them.
        ctx.node, ctx.this = node, this._replace(stacked=None) if this.stacked else this
        ctx.sizes = [len(parameters), *map(len, saved)]
        ctx.save_for_backward(stream, memory, bias, *parameters, *itertools.chain(*saved))
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        node, this, tensors = ctx.node, ctx.this, iter(ctx.saved_tensors)
        inputs = [*itertools.islice(tensors, 3)]
        parameters, *saved = [(*itertools.islice(tensors, size),) for size in ctx.sizes]
        if needs_torch_ops(grad):
            repeat = functools.partial(node.by_parts, this, saved)
            return None, None, *gradients_by_autograd(repeat, (*inputs, *parameters), grad)
        with outside_modes(), keeping_dtype(node.like):
            if [*map(_LAYOUT, parameters)] != node.layouts:  # which a kernel would misread
                raise RuntimeError(
                    "a weight was cast, moved or resized between forward and backward"
                )
            weights = saved[4 * len(node.blocks) :] or [
                each.weights for each in node.stack(parameters)
            ]
            wanted = ctx.needs_input_grad
            grads = node.backward(
                aligned(grad), inputs[1], this, parameters, weights, saved, wanted[2:5], wanted[5:]
            )
        return None, None, *grads


_apply = direct_apply(_LayerFunction)

"""A block's linear layers, bound to their products, for ``node.py`` to run outside autograd."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfstep.core.tensors import without_autocast
from halfstep.models.ops.product import keeping_dtype, products_for


class Fp32Products:
    """The products of an ``Fp32Linear``, whose input and its gradient are like ``like``."""

    def __init__(self, like: Tensor) -> None:
        self._dtype, self._products = like.dtype, products_for(like.float())

    def output(self, input: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor]) -> Tensor:
        with without_autocast(input.device):
            return self._products.output(input.float(), weights, biases)

    def input_gradient(self, grad: Tensor, weights: Sequence[Tensor], total: None) -> Tensor:
        with keeping_dtype(grad):
            return self._products.input_gradient(grad, weights).to(self._dtype)

    def weight_gradient(self, grad: Tensor, input: Tensor, dtype: torch.dtype) -> Tensor:
        with keeping_dtype(grad):
            return self._products.weight_gradient(grad, input.float(), dtype)


class Backward(NamedTuple):
    """One backward of a layer. The lists have an item for each of its parameters."""

    parameters: Sequence[Tensor]
    wanted: Sequence[bool]
    grads: list[Any]  # filled in on the way
    stacked: Sequence[Sequence[Tensor]]  # the weights of each linear, by its ``place``


class BoundLinear(NamedTuple):
    """The slices are places in the layer's parameters, or for ``seeds`` in the block's seeds."""

    weights: slice
    biases: slice
    rows: list[int]  # the outputs of each weight
    dtype: torch.dtype  # the weights'
    products: Any
    place: int  # in the node's list of stacked weights. Those that stay fp32 count from its end
    adapters: Any  # ``BoundAdapters``, or None
    of_adapters: slice
    seeds: slice

    @property
    def places(self) -> tuple[slice, slice]:
        return self.weights, self.biases

    def split(self, gradient: Tensor) -> Sequence[Tensor]:
        """The gradient of each stacked weight, or bias."""
        return gradient.split_with_sizes(self.rows) if self.rows[1:] else (gradient,)

    def needs_input(self, wanted: Sequence[bool]) -> bool:
        """Only a matrix's gradient needs the input of its product."""
        return True in wanted[self.weights] or True in wanted[self.of_adapters]

    def forward(
        self, input: Tensor, stacked: Sequence[Any], parameters: Sequence[Tensor], seeds: Any
    ) -> tuple[Tensor, Sequence[Tensor]]:
        """The output, and what to save beside the input."""
        output = self.products.output(input, *stacked[self.place][:2])
        if not self.adapters:
            return output, ()
        own = parameters[self.of_adapters]
        return self.adapters.forward(input, output, own, seeds[self.seeds])  # type: ignore[no-any-return]

    def input_gradient(
        self,
        this: Backward,
        grad: Tensor,
        saved: Sequence[Tensor],
        seeds: Any,
        is_wanted: bool = True,
        total: Tensor | None = None,
    ) -> tuple[Any, Any]:
        """The input's gradient, added to any ``total``, and what ``weight_gradients`` needs."""
        if is_wanted:
            total = self.products.input_gradient(grad, this.stacked[self.place], total)
        if not self.adapters:
            return total, None
        return self.adapters.backward(saved, grad, total, seeds[self.seeds])  # type: ignore[no-any-return]

    def weight_gradients(
        self, this: Backward, grad: Tensor, input: Any, saved: Any, seeds: Any, grad_lows: Any
    ) -> None:
        """Fill in those of the wanted matrices."""
        if True in this.wanted[self.weights]:
            whole = self.products.weight_gradient(grad, input, self.dtype)
            this.grads[self.weights] = self.split(whole)
        if True in this.wanted[at := self.of_adapters]:
            dtype = this.parameters[at.start].dtype
            this.grads[at] = self.adapters.gradients(
                saved, grad, grad_lows, input, seeds[self.seeds], dtype
            )

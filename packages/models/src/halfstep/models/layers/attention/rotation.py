"""Rotary positions for one batch, and a route with them in front."""

from typing import Any

import torch
from torch import Tensor

from halfstep.core.op import gradients_by_autograd, needs_torch_ops
from halfstep.core.tensors import sum_dtype
from halfstep.core.torch_private import count_dispatch_modes
from halfstep.models.layers.attention.route import Gradients, Route, Saved, Settings
from halfstep.models.layers.packing import Packing
from halfstep.models.ops.rotary import ROTARY, RotaryOperands, bind_rotary


class Rotation:
    """Rotates the queries and keys of qkv. ``tables`` are the cosines and the sines."""

    def __init__(
        self, like: Tensor, packing: Packing, settings: Settings, tables: tuple[Tensor, Tensor]
    ) -> None:
        (sequences, length), size, (cos, sin) = packing.shape, settings.head_size, tables
        shapes = (1, length, size), (sequences, length, size)
        if size % 2 or cos.shape not in shapes or sin.shape != cos.shape:
            raise ValueError(
                f"rotary tables must be [1 or {sequences}, {length}, {size}] with an even head "
                f"size, got {list(cos.shape)} and {list(sin.shape)}"
            )
        if cos.requires_grad or sin.requires_grad:
            raise ValueError("rotary tables get no gradient in fused layers; detach them")
        rows = packing.positions if cos.shape[0] == 1 else packing.indices
        cos, sin = (t.to(like.device, sum_dtype(like)).contiguous().view(-1, size) for t in tables)
        self.operands = RotaryOperands(like, cos, sin, rows, settings.heads + settings.kv_heads)
        self.in_place = bind_rotary(self.operands)

    def of_a_copy(self, qkv: Tensor) -> Tensor:
        self.in_place(copy := qkv.clone(memory_format=torch.contiguous_format), False)
        torch.autograd.graph.increment_version(copy)  # which a kernel does not do
        return copy

    def __call__(self, qkv: Tensor) -> Tensor:
        return _Rotated.apply(qkv, self)  # type: ignore[no-any-return,no-untyped-call]


class _Rotated(torch.autograd.Function):
    """The op without its saved input, which a linear map does not need."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, rotation: Rotation) -> Tensor:
        ctx.rotation, ctx.shape = rotation, qkv.shape
        return rotation.of_a_copy(qkv)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None]:
        if needs_torch_ops(grad):
            like, *others = ctx.rotation.operands
            anything = like.new_zeros(ctx.shape, requires_grad=True)
            (grad_qkv,) = gradients_by_autograd(
                lambda qkv: ROTARY.composite(RotaryOperands(qkv, *others)), [anything], grad
            )
            return grad_qkv, None
        ctx.rotation.in_place(copy := grad.clone(memory_format=torch.contiguous_format), True)
        return copy, None


class RotatedRoute(Route):
    def __init__(self, rotation: Rotation, route: Route) -> None:
        self._rotation, self._route = rotation, route

    def forward(self, qkv: Tensor, seed: Tensor | None, *context: Tensor) -> tuple[Tensor, Saved]:
        if count_dispatch_modes():  # selective checkpointing may have kept this very tensor
            return self._route.forward(self._rotation.of_a_copy(qkv), seed, *context)
        self._rotation.in_place(qkv, False)
        return self._route.forward(qkv, seed, *context)

    def backward(
        self, saved: Saved, seed: Tensor | None, grad: Tensor, wants_output: bool
    ) -> Gradients:
        grads = self._route.backward(saved, seed, grad, wants_output)
        self._rotation.in_place(grads[0], True)
        return grads

    def replay(self, qkv: Tensor, saved: Saved, seed: Tensor | None, *context: Tensor) -> Tensor:
        return self._route.replay(self._rotation(qkv), saved, seed, *context)

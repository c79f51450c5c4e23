"""Attention as the mixer of a block, and the choice of its route."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfstep import backend_for
from halfstep.core.amp_modes import outside_modes
from halfstep.core.op import gradients_by_autograd, needs_torch_ops
from halfstep.core.tensors import aligned, sum_dtype
from halfstep.models.layers.attention import disentangled
from halfstep.models.layers.attention.cpu import CpuRoute
from halfstep.models.layers.attention.cpu_flash import CpuFlashRoute
from halfstep.models.layers.attention.dense import DenseRoute
from halfstep.models.layers.attention.documents import BinnedRoute, Bins
from halfstep.models.layers.attention.flash import FlashRoute
from halfstep.models.layers.attention.kernel import KernelRoute
from halfstep.models.layers.attention.padded import EfficientRoute, attend
from halfstep.models.layers.attention.rotation import RotatedRoute, Rotation
from halfstep.models.layers.attention.route import Route, Settings, Window, farthest
from halfstep.models.layers.attention.tiles import Tiles
from halfstep.models.layers.packing import Batch, Packing

# Our CUDA kernel costs the host less than flash, but has no tensor cores. With more scores than
# this in a head, a step waits for the GPU rather than for the host.
_MOST_KERNEL_SCORES = 2**18

ByAutograd = Callable[..., Tensor]  # torch's public ops, on qkv and any context


class _Plan(NamedTuple):
    settings: Settings
    rotation: Rotation | None
    route: Route | ByAutograd


class Attention(NamedTuple):
    """From [rows, 3 * width], each row a query, a key and a value, to [rows, width].

    With ``kv_heads``, a key and a value have only so many heads, and adjacent query heads share
    one. A query that sees no key gives zeros. Three kinds take one more tensor, the context:

    - ``cross``: the rows are queries alone. The context is [source rows, 2 * width], each row a key
      and a value, packed by ``batch.source``.
    - ``biased``: the context is a table [heads, 2 * padded length - 1] in fp32, or fp64 for fp64.
      The entry at ``key position - query position + length - 1`` is added to the scaled score.
    - ``disentangled``: the context is [``batch.buckets``, 2 * width], each row a relative
      position's key and query. A score sums three products: query and key, query and position's
      key, key and position's query. A row that is padding averages all its sequence's values.
    """

    heads: int
    p: float = 0.0  # of dropout on the weights
    is_eager: bool = False  # whether it must support double backward
    scale: float | None = None  # of the scores. None is 1 / sqrt(head size)
    window: Window | None = None
    rotary: str | None = None  # the name of its tables in the batch
    causal: bool = False  # whether a query sees no key at a later position
    cross: bool = False
    biased: bool = False
    disentangled: bool = False
    kv_heads: int | None = None

    def __call__(
        self, inner: Tensor, batch: Batch, seed: Tensor | None, *context: Tensor
    ) -> Tensor:
        with outside_modes():
            settings, rotation, route = self._plan(inner, batch)
            _check_context(context, inner, batch.packing, settings)
            qkv, context = (
                rotation(inner) if rotation else aligned(inner),
                (*map(aligned, context),),
            )
            if not isinstance(route, Route):
                return route(qkv, *context)
            return _ByRoute.apply(seed, route, qkv, *context)  # type: ignore[no-any-return,no-untyped-call]

    def bind(self, like: Tensor, batch: Batch) -> Route | None:
        _, rotation, route = self._plan(like, batch)
        if not isinstance(route, Route):
            return None
        return RotatedRoute(rotation, route) if rotation else route

    def output_width(self, width: int) -> int:
        """0 if an input cannot have this width."""
        heads = self.heads + (0 if self.cross else 2 * (self.kv_heads or self.heads))
        return 0 if width % heads else width // heads * self.heads

    def _plan(self, inner: Tensor, batch: Batch) -> _Plan:
        """Decide once for each batch, so a checkpoint's second forward takes the same route."""
        packing, width = batch.packing, inner.shape[1]
        source = batch.source if self.cross else None
        key = self, inner.dtype, width, source
        if key not in packing.attention_plans:
            self._check(width, batch)
            like, size = (
                inner.detach().new_empty((0, width)),
                self.output_width(width) // self.heads,
            )
            scale = size**-0.5 if self.scale is None else self.scale
            window = self._window_in(packing)
            buckets = batch.buckets if self.disentangled else None
            kind = window, source, self.biased, buckets.size if buckets else 0
            group = self.heads // (self.kv_heads or self.heads)
            settings = Settings(self.heads, size, self.p, scale, *kind, group)
            rotation = None
            if self.rotary is not None:
                rotation = Rotation(like, packing, settings, batch.rotary[self.rotary])
            route = (
                disentangled.choose_route(like, packing, settings, buckets)
                if buckets
                else choose_route(like, packing, settings, self.is_eager)
            )
            packing.attention_plans[key] = _Plan(settings, rotation, route)
        return packing.attention_plans[key]  # type: ignore[no-any-return]

    def _check(self, width: int, batch: Batch) -> None:
        if (kv_heads := self.kv_heads) is not None and kv_heads != self.heads:
            if kv_heads < 1 or self.heads % kv_heads:
                raise ValueError(f"kv_heads must divide the {self.heads} heads, got {kv_heads}")
            if self.cross or self.biased or self.disentangled:
                raise ValueError("cross, biased and disentangled attention take no grouped queries")
        if not self.output_width(width):
            parts = "queries" if self.cross else "queries, keys and values"
            raise ValueError(f"{width} features are no {parts} of {self.heads} heads")
        if self.window and min(self.window) < 0:
            raise ValueError(f"a window must not be negative, got {self.window}")
        if self.disentangled:
            if self.window or self.rotary or self.causal or self.biased or self.cross:
                raise ValueError("disentangled attention is of no other kind as well")
            distances = 2 * batch.packing.shape[1] - 1
            if batch.buckets is None or batch.buckets.of_distance.shape != (distances,):
                raise ValueError(f"disentangled attention needs buckets for {distances} distances")
        if not self.cross:
            return
        if self.window or self.rotary or self.causal or self.biased:
            raise ValueError("cross-attention takes no window, rotary positions, causality or bias")
        if batch.source is None:
            raise ValueError("cross-attention needs a batch with a source")
        if len(batch.source.counts) != len(batch.packing.counts):
            raise ValueError(
                f"the source has {len(batch.source.counts)} sequences, "
                f"but the target has {len(batch.packing.counts)}"
            )

    def _window_in(self, packing: Packing) -> Window | None:
        if not (self.window or self.causal):
            return None
        most = farthest(packing)
        before, after = self.window or (most, most)
        window = min(before, most), 0 if self.causal else min(after, most)
        return None if window == (most, most) else window


def _check_context(
    context: tuple[Tensor, ...], inner: Tensor, packing: Packing, settings: Settings
) -> None:
    count = int(bool(settings.source or settings.biased or settings.buckets))
    if len(context) != count:
        raise TypeError(f"this attention takes {count} context tensors, got {len(context)}")
    if not context:
        return
    if settings.source:
        name, dtype = "keys and values", inner.dtype
        shape = settings.source.rows, 2 * inner.shape[1]
    elif settings.buckets:
        name, dtype = "relative positions", inner.dtype
        shape = settings.buckets, 2 * settings.heads * settings.head_size
    else:
        name, dtype = "bias table", sum_dtype(inner)
        shape = settings.heads, 2 * packing.shape[1] - 1
    (given,) = context
    if given.shape != shape:
        raise ValueError(f"attention's {name} must be {list(shape)}, got {list(given.shape)}")
    if given.dtype != dtype:
        raise TypeError(f"attention's {name} must be {dtype}, got {given.dtype}")
    if given.device != inner.device:
        raise ValueError(f"attention's {name} must be on {inner.device}, got {given.device}")


def choose_route(
    like: Tensor, packing: Packing, settings: Settings, is_eager: bool
) -> Route | ByAutograd:
    case = like, packing, settings
    # torch's fused kernels have no second derivative.
    takes_torchs = not is_eager and backend_for(like) == "cuda"
    is_large = packing.rows * (settings.source or packing).max_seqlen > _MOST_KERNEL_SCORES
    if not is_large and (route := KernelRoute.bind(*case)):
        return route
    if takes_torchs and FlashRoute.is_usable(*case):
        return FlashRoute(*case)
    if is_large and (route := KernelRoute.bind(*case)):
        return route
    if like.is_cpu:
        return CpuFlashRoute(*case) if CpuFlashRoute.is_usable(*case) else CpuRoute(*case)
    return _padded_route(*case, is_eager, takes_torchs)


def _padded_route(
    like: Tensor, packing: Packing, settings: Settings, is_eager: bool, takes_torchs: bool
) -> Route | ByAutograd:
    bins = Bins.of(packing, settings)
    cases = [(like, each, settings) for each in (bins.packings if bins else [packing])]
    routes: list[Route]
    if takes_torchs and all(EfficientRoute.is_usable(*case) for case in cases):
        routes = [EfficientRoute(*case) for case in cases]
    elif DenseRoute.is_preferred(like, settings, is_eager):
        routes = [DenseRoute(*case) for case in cases]
    else:
        calls = [functools.partial(attend, Tiles(*case), settings, is_eager) for case in cases]
        return functools.partial(bins.map, calls) if bins else calls[0]
    return BinnedRoute(bins, routes) if bins else routes[0]


class _ByRoute(torch.autograd.Function):
    """A route as a node of its own, for a block that runs part by part."""

    @staticmethod
    def forward(
        ctx: Any, seed: Tensor | None, route: Route, qkv: Tensor, *context: Tensor
    ) -> Tensor:
        output, saved = route.forward(qkv, seed, *context)
        ctx.route, ctx.count = route, len(context)
        ctx.save_for_backward(seed, *context, *saved)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        seed, *tensors = ctx.saved_tensors
        context, saved = tensors[: ctx.count], tensors[ctx.count :]

        def replay(qkv: Tensor, *context: Tensor) -> Any:
            return ctx.route.replay(qkv, saved, seed, *context)

        with outside_modes():
            if needs_torch_ops(grad):
                return None, None, *gradients_by_autograd(replay, [saved[0], *context], grad)
            grad_qkv, _, *grad_context = ctx.route.backward(saved, seed, aligned(grad), False)
        return None, None, grad_qkv, *grad_context

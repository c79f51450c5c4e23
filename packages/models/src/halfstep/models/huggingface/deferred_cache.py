"""The cache that a decoder returns in training, computed only if it is read."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from halfstep.models.huggingface.arguments import Arguments
from halfstep.models.huggingface.fusion import defined_beside
from halfstep.models.huggingface.known_code import release
from halfstep.models.huggingface.planned_call import PlannedCall
from halfstep.models.layers.completion import Completion
from halfstep.models.layers.deferred_logits import Snapshot
from halfstep.models.layers.stack import Encoded

_FILL = "_halfstep_fill"
_STATE = (
    "self_attention_cache", "cross_attention_cache", "is_updated",
    "layers", "layer_class_to_replicate", "offloading",
)  # fmt: skip


def wants_a_cache(decoder: Any, config: Any, arguments: Arguments) -> bool:
    checkpoints = decoder.gradient_checkpointing and decoder.training
    # Earlier releases turn it off even without gradients, when nothing is checkpointed.
    if checkpoints and (torch.is_grad_enabled() or [*map(int, release().split(".")[:2])] < [5, 24]):
        return False
    return bool(arguments.get("use_cache", config.use_cache))


def deferred_cache(planned: PlannedCall, encoded: Encoded, source: Tensor, head_size: int) -> Any:
    """An ``EncoderDecoderCache`` for a decoder that has kept all its layers.

    ``source`` is the encoder's padded output, which may be deferred too.
    """
    snapshot, sequences = Snapshot(encoded, source, ()), len(source)
    numbers = [planned.stack.layers.index(each.layer) for each in encoded.kept]
    # Each layer's own keys and values, and then those that it makes from the source.
    shapes = [
        (sequences, length, 2, block.mixer.heads, head_size)  # type: ignore[union-attr]
        for each in encoded.kept
        for length, block in zip(
            (planned.packing.shape[1], source.shape[1]), each.layer.blocks, strict=False
        )
    ]

    def keys_and_values(*tensors: Tensor) -> Tensor:
        encoded, source, _ = snapshot.restore(tensors)
        completion, pieces = Completion(encoded), []
        for kept, input in zip(encoded.kept, completion.inputs(), strict=True):
            own, cross, _ = kept.layer.blocks
            inner = own.inward(input if own.pre_norm is None else own.pre_norm(input))
            pieces += [
                completion.padded(inner[:, inner.shape[1] // 3 :].contiguous()),
                cross.source(source.flatten(0, 1)),  # type: ignore[misc]
            ]
        return torch.cat([each.flatten() for each in pieces])

    sizes = [torch.Size(shape).numel() for shape in shapes]
    flat = None
    if shapes:
        flat = snapshot.defer(keys_and_values, [sum(sizes)], encoded.product_dtype, name="cache")
    kind, one_kind = (
        defined_beside(planned.module, name) for name in ("EncoderDecoderCache", "DynamicCache")
    )

    def build() -> Any:
        caches = one_kind(), one_kind()
        with torch.inference_mode(False):  # which also turns gradients on, as they were
            pieces: Sequence[Tensor] = () if flat is None else flat.split_with_sizes(sizes)
            for index, (piece, shape) in enumerate(zip(pieces, shapes, strict=True)):
                keys, values = piece.view(shape).permute(2, 0, 3, 1, 4)
                caches[index % 2].update(keys, values, numbers[index // 2])
        return kind(*caches)

    return _lazy(kind, build)


def deferred_causal_cache(planned: PlannedCall, encoded: Encoded) -> Any:
    """A ``DynamicCache`` for a decoder with no encoder, which has kept all its layers."""
    snapshot, shape = Snapshot(encoded, encoded.read, ()), planned.packing.shape
    mixers: list[Any] = [each.layer.blocks[0].mixer for each in encoded.kept]
    config, rotary = planned.module.config, encoded.batch.rotary
    heads = mixers[0].kv_heads or mixers[0].heads
    size = getattr(config, "head_dim", None) or config.hidden_size // mixers[0].heads

    def keys_and_values(*tensors: Tensor) -> Tensor:
        encoded = snapshot.restore(tensors)[0]
        completion, pieces = Completion(encoded), []
        for kept, input in zip(encoded.kept, completion.inputs(), strict=True):
            own: Any = kept.layer.blocks[0]
            inner = own.inward(own.pre_norm(input)).to(encoded.product_dtype)
            inner = own.head_norms(inner) if own.head_norms else inner
            pieces.append(completion.padded(inner[:, -2 * heads * size :].contiguous()))
        return torch.stack(pieces).view(layout)

    layout = len(mixers), *shape, 2, heads, size
    unrotated = snapshot.defer(keys_and_values, layout, encoded.product_dtype, name="cache")
    kind = defined_beside(planned.module, "DynamicCache")

    def build() -> Any:
        cache = kind(config=config)
        with torch.inference_mode(False):
            for index, (keys, values) in enumerate(unrotated.permute(0, 3, 1, 4, 2, 5)):
                if (name := mixers[index].rotary) is not None:
                    (cos, sin), (first, second) = rotary[name], keys.chunk(2, -1)
                    keys = keys * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]
                cache.update(keys, values, index)
        return cache

    return _lazy(kind, build)


def _lazy(kind: type, build: Callable[[], Any]) -> Any:
    instance: Any = object.__new__(_lazy_class(kind))
    vars(instance)[_FILL] = build
    return instance


@functools.cache
def _lazy_class(kind: type) -> type:
    """A subclass whose instances become ordinary ones when an attribute is first read or set."""

    def fill(self: Any) -> None:
        state = vars(vars(self)[_FILL]())
        object.__setattr__(self, "__class__", kind)
        self.__dict__ = state

    def getattr_(self: Any, name: str) -> Any:
        if name not in _STATE:  # libraries probe every output for other names, such as `_fields`
            raise AttributeError(name)
        fill(self)
        return getattr(self, name)

    def filling(name: str) -> Callable[..., Any]:
        def method(self: Any, *args: Any) -> Any:
            fill(self)
            return getattr(self, name)(*args)

        return method

    members = {name: filling(name) for name in ("__setattr__", "__reduce_ex__")}
    return type(kind.__name__, (kind,), {"__getattr__": getattr_, **members})

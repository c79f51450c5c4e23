"""The fused SentenceTransformer. It keeps its own forward, and tells its encoder what is read.

Its output holds ``token_embeddings``, which show the padding. So padding is dropped only for a
caller that is known to read just the pooled vectors. For any other it is deferred in training, and
computed in evaluation.
"""

import contextlib
import contextvars
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from halfstep.core.subclass import add_override, forward_overrides, original_class
from halfstep.core.torch_private import disable_dynamo, is_in_backward, is_replica
from halfstep.models.huggingface.encoder import Request, head_request
from halfstep.models.huggingface.fusion import can_defer, is_eager, memo_of
from halfstep.models.huggingface.padding import choice_of, masked_encoder
from halfstep.models.layers.deferred import through_logits
from halfstep.models.layers.deferred_logits import deferred_logits
from halfstep.models.layers.parts import Cast
from halfstep.models.layers.plan import Reads
from halfstep.models.layers.refusal import CannotFuse
from halfstep.models.sentence_transformers.pipeline import POOLED, TOKENS, Pipeline, read_pipeline
from halfstep.models.sentence_transformers.stock import stock_name, why_watched

__all__ = ["is_embedder", "reading_only_pooled", "skips_padding"]

_ONLY_POOLED = "_halfstep_only_pooled"
_WORKER = "_multi_process_worker"

# The model whose `encode` is running, and the output that was asked for. Threads may share a model.
_encoding = contextvars.ContextVar[tuple[nn.Module, object] | None]("encoding", default=None)


def is_embedder(module: nn.Module) -> bool:
    return stock_name(original_class(module)) == "SentenceTransformer"


def fuse_embedder(model: nn.Module) -> None:
    add_override(model, embedder_members, innermost=True)
    for module in model.children():
        if stock_name(original_class(module)) == "Pooling":
            add_override(module, pooling_members, innermost=True)


@contextlib.contextmanager
def reading_only_pooled(model: nn.Module) -> Iterator[None]:
    """Promise that the model's callers read only ``sentence_embedding``.

    It holds on this thread, DataParallel's and autograd's. A cached loss runs the model again in
    backward, and must pack the same rows in order to draw the same dropout masks.
    """
    vars(model)[_ONLY_POOLED] = threading.get_ident()
    try:
        yield
    finally:
        vars(model).pop(_ONLY_POOLED, None)


def skips_padding(model: nn.Module) -> bool:
    """Whether the model, as it stands, skips padding under ``reading_only_pooled``."""
    try:
        _skipping_pipeline(model)
    except CannotFuse:
        return False
    return not why_watched(model)


def describe_embedder(model: nn.Module) -> tuple[str, nn.Module]:
    """The model's entry in the report, and the encoder that it speaks for."""
    pipeline = _skipping_pipeline(model)
    encoder, keeps = pipeline.encoder, choice_of(pipeline.encoder)
    if keeps is False:
        otherwise = "skips padding in every output (keep_padding=False)"
    elif keeps or encoder.config.output_hidden_states:
        otherwise = "computes padding"
    else:
        otherwise = "computes padding, but in training only if token_embeddings is read"
    if watcher := why_watched(model):
        phrases = [watcher, f"it {otherwise}"]
    else:
        gain = "skips padding"
        if pipeline.modes == {"cls"} and not pipeline.may_want_states:
            gain += ", and runs the last layer on the first token only,"
        phrases = [f"{gain} in encode, and under the stock losses in halfstep's trainer"]
        phrases.append(f"in other calls it {otherwise}")
    if refusal := memo_of(encoder).refusal:
        phrases.append(f"but its last call ran transformers' own layers, because {refusal}")
    return "; ".join(phrases), encoder


def embedder_members(base: Any) -> dict[str, Any]:
    """Pickled models refer to this function by name."""
    # Worker processes and the other ranks of an evaluation call `_inference` directly.
    name = "_inference" if hasattr(base, "_inference") else "encode"
    signature = inspect.signature(getattr(base, name))

    @functools.wraps(base.forward)
    def forward(model: nn.Module, input: Any, **kwargs: Any) -> Any:
        if is_eager():
            return _forward(model, base.forward, input, kwargs)
        return base.forward(model, input, **kwargs)

    @functools.wraps(getattr(base, name))
    def encode(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        given = signature.bind_partial(model, *args, **kwargs).arguments
        with _setting(_encoding, (model, given.get("output_value", POOLED))):
            return getattr(base, name)(model, *args, **kwargs)

    # A pool pickles this method with its class, which must be one that can be imported.
    worker = {_WORKER: staticmethod(getattr(base, _WORKER))} if hasattr(base, _WORKER) else {}
    return {"forward": forward, name: encode, **worker}


def pooling_members(base: Any) -> dict[str, Any]:
    """Pickled models refer to this function by name."""

    @functools.wraps(base.forward)
    def forward(pooling: nn.Module, *args: Any, **kwargs: Any) -> Any:
        features = base.forward(pooling, *args, **kwargs)
        if is_eager():
            _defer_padding(features)
        return features

    return {"forward": forward}


@disable_dynamo
def _forward(model: nn.Module, forward: Callable[..., Any], features: Any, kwargs: Any) -> Any:
    with contextlib.ExitStack() as contexts:
        with contextlib.suppress(CannotFuse):  # the encoder then gives every output its true value
            pipeline = _fused_pipeline(model)
            encoder = pipeline.encoder
            if "attention_mask" in kwargs:
                raise CannotFuse("the encoder and the pooling may be given different masks")
            if _reads_only_pooled(model) and not why_watched(model):
                reads = pipeline.reads(features)
                if pipeline.may_want_states and skips_padding(model):
                    contexts.enter_context(_setting(masked_encoder, encoder))
            else:
                first = "cls" in pipeline.modes
                reads = Reads(tokens=True, first=first, padding_later=can_defer(encoder))
            contexts.enter_context(_setting(head_request, Request(encoder, reads)))
        return forward(model, features, **kwargs)


@disable_dynamo
def _defer_padding(features: dict[str, Any]) -> None:
    """After the pooling, replace token embeddings that lack their padding with lazy ones."""
    request = head_request.get()
    if request is None or (encoded := request.encoded) is None or not encoded.is_partial:
        return
    partial, pooled = features[TOKENS], features[POOLED]
    lazy = deferred_logits(
        encoded, encoded.read, [], [Cast(partial.dtype)], partial.shape, partial.dtype
    )
    features[TOKENS] = lazy
    features[POOLED] = through_logits(pooled, lazy, lambda *both: both, pooled, partial)


def _fused_pipeline(model: nn.Module) -> Pipeline:
    pipeline = read_pipeline(model)
    if pooling_members not in forward_overrides(pipeline.pooling):
        raise CannotFuse("fuse has not been called on its Pooling")
    if embedder_members not in forward_overrides(model):
        raise CannotFuse("fuse has not been called on it")
    return pipeline


def _skipping_pipeline(model: nn.Module) -> Pipeline:
    """It also checks the encoder's layers, which a forward leaves to the encoder."""
    pipeline = _fused_pipeline(model)
    if pipeline.fusion.recall(pipeline.encoder).pooled.tokens:
        raise CannotFuse("its encoder's pooler may read any token")
    return pipeline


def _reads_only_pooled(model: nn.Module) -> bool:
    if (encoding := _encoding.get()) is not None and encoding[0] is model:
        return encoding[1] == POOLED
    thread = vars(model).get(_ONLY_POOLED)
    return bool(thread) and (
        thread == threading.get_ident() or is_in_backward() or is_replica(model)
    )


@contextlib.contextmanager
def _setting(variable: contextvars.ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)

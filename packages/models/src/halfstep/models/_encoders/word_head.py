"""The forward of a masked language model, whose head is a large part of its work.

In training it runs the last layer and the head on the labelled tokens alone, and defers the logits.
"""

from operator import attrgetter
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halfstep.core.subclass import forward_overrides
from halfstep.models._bypass import (
    Obstacle,
    check_known,
    class_name_of,
    is_watched,
    part_at,
    why_foreign,
)
from halfstep.models._deferred import deferred
from halfstep.models._encoders import base
from halfstep.models._encoders.norm import Norm
from halfstep.models._encoders.packing import IGNORED, Reads
from halfstep.models._encoders.parts import (
    Layer,
    LayerParts,
    read_activation,
    read_linear,
    read_norm,
)
from halfstep.models._encoders.stack import Encoded, LastLayer
from halfstep.models._encoders.sublayer import Called, Gelu, tensors_of, with_tensors
from halfstep.models._families._shared import WordHead
from halfstep.models._ops.linear import Dense
from halfstep.models._ops.product import product_dtype
from halfstep.xentropy import cross_entropy, linear_cross_entropy

_LOSS_SETTINGS = attrgetter("weight", "ignore_index", "reduction", "label_smoothing")


class Words(NamedTuple):
    dense: Dense | Called
    activation: Gelu | Called
    norm: Norm
    decoder: Dense | Called

    def features(self, hidden: Tensor) -> Tensor:
        return self.norm(self.activation(self.dense(hidden)))

    def logits(self, hidden: Tensor) -> Tensor:
        return self.decoder(self.features(hidden))


class _Unread(NamedTuple):
    """The parts that have not been run on the tokens with no label."""

    layer: Layer | None
    words: Words


def read_word_head(model: Any, paths: WordHead) -> Words:
    encoder = model.base_model
    if base.fuse_encoder not in forward_overrides(encoder) or why_foreign(encoder):
        raise Obstacle("its encoder is not fused, or has a forward of its own")
    if is_watched(encoder):
        raise Obstacle("its encoder has a hook")
    others = {name: child for name, child in model.named_children() if child is not encoder}
    if getattr(encoder, "pooler", None) is not None:
        others["pooler"] = encoder.pooler
        if not class_name_of(encoder.pooler).endswith("Pooler"):
            raise Obstacle("its pooler has been replaced")
    for name, child in others.items():
        check_known(name, child, unwatched=True)
    loss = getattr(model, "mlm_loss_fct", nn.CrossEntropyLoss)  # DistilBERT keeps its loss
    if loss is not nn.CrossEntropyLoss and not _is_plain_loss(loss):
        raise Obstacle("its loss has been changed")
    dense, norm, decoder = (part_at(model, at) for at in (paths.dense, paths.norm, paths.decoder))
    activation = read_activation(part_at(model, paths.activation)) if paths.activation else None
    return Words(
        read_linear(dense), activation or Gelu(False), read_norm(norm), read_linear(decoder)
    )


def _is_plain_loss(loss: Any) -> bool:
    weight, *others = _LOSS_SETTINGS(loss) if type(loss) is nn.CrossEntropyLoss else (loss,)
    return weight is None and others == [IGNORED, "mean", 0]


def predict_words(model: Any, paths: WordHead, arguments: dict[str, Any], outputs: Any) -> Any:
    """What the model's own forward would return, or None if it is left to that.

    ``outputs`` is the library's module that has the classes to return.
    """
    arguments = dict(arguments)
    labels = arguments.pop("labels", None)
    order = arguments.pop("next_sentence_label", None) if paths.next_sentence else None
    if paths.next_sentence and order is None:
        labels = None  # the library has a loss only if it is given both
    try:
        words, layers = read_word_head(model, paths), base.read_layers(model.base_model)
        defers = labels is not None and model.training and torch.is_grad_enabled()
        defers = defers and _can_be_copied(words)
        # LoRA's weights and dropout cannot be had again later.
        narrows = defers and not _has_adapter(layers)
        reads = Reads(tokens=not narrows, first=bool(paths.next_sentence), labels=labels)
        call = base.prepare(model.base_model, layers, arguments, reads, is_certain=False)
    except Obstacle:
        return None

    encoded, hidden_states = call.run()
    loss = None
    targets = None if labels is None else _read_labels(labels, encoded)
    if defers and isinstance(words.decoder, Dense):
        (weight,), biases = words.decoder.parameters
        features, bias = words.features(encoded.read), biases[0] if biases else None
        loss = linear_cross_entropy(features, weight, targets, linear_bias=bias)  # type: ignore[arg-type]
        logits = _deferred_logits(words, encoded)
        call.watch.look_at(logits, encoded.packing.from_batch)
    else:
        read_logits = words.logits(encoded.read)
        logits = call.padded(read_logits)
        loss = None if targets is None else cross_entropy(read_logits, targets)

    if paths.next_sentence:
        pooled = model.base_model.pooler(call.padded(encoded.read))
        order_logits = attrgetter(paths.next_sentence)(model)(pooled)
        if loss is not None:
            loss = loss + F.cross_entropy(order_logits.view(-1, 2), order.view(-1))  # type: ignore[union-attr]
        output = outputs.BertForPreTrainingOutput(loss, logits, order_logits, hidden_states)
    else:
        output = outputs.MaskedLMOutput(loss, logits, hidden_states)
    return output if arguments.get("return_dict", model.config.return_dict) else output.to_tuple()


def _can_be_copied(words: Words) -> bool:
    return isinstance(words.dense, Dense) and isinstance(words.decoder, Dense)


def _has_adapter(layers: list[LayerParts]) -> bool:
    halves = layers[-1].layer
    linears = halves.attention.outward, halves.feed_forward.inward, halves.feed_forward.outward
    return not all(isinstance(linear, Dense) for linear in linears)


def _read_labels(labels: Tensor, encoded: Encoded) -> Tensor:
    taken = encoded.packing.read_from_batch.taken
    return labels.reshape(-1) if taken is None else labels.reshape(-1).index_select(0, taken)


def _deferred_logits(words: Words, encoded: Encoded) -> Tensor:
    packing, _, last, _ = encoded
    layer = None
    if last is not None:  # Q, K and V have been computed for every row, and need no copy
        layer = last.layer._replace(attention=last.layer.attention._replace(inward=Dense([], [])))
    unread = _Unread(layer, words)
    activations = [encoded.read] if last is None else [last.mixed, last.input]

    def compute(*tensors: Tensor) -> Tensor:
        layer, words = with_tensors(unread, iter(tensors[count:]))
        hidden, from_batch = tensors[0], packing.read_from_batch
        if layer is not None:
            # The labelled rows keep their places, and so their dropout masks.
            from_packed, from_batch = packing.read_then_others()
            hidden = LastLayer(layer, *tensors[:count]).output(from_packed)
        return from_batch.put_back(words.logits(hidden)).view(shape)

    count, shape = len(activations), (*packing.shape, len(words.decoder.weights[0]))  # type: ignore[union-attr]
    dtype = product_dtype(encoded.read)
    return deferred(compute, activations, list(tensors_of(unread)), shape, dtype)

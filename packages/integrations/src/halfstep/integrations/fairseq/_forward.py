"""Runs a model on only those rows of a batch that a criterion reads.

Each ``plan_`` function raises CannotFuse having changed nothing, or returns the function to run.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from fairseq.models.roberta import RobertaClassificationHead
from torch import Tensor

from halfstep.core.op import is_exporting
from halfstep.core.torch_private import is_transforming
from halfstep.integrations.fairseq._known_code import check_known
from halfstep.integrations.fairseq._layers import Side
from halfstep.integrations.fairseq._model import Model, Part
from halfstep.models.layers import (
    IGNORED,
    Batch,
    CannotFuse,
    Packing,
    Reads,
    Shared,
    best_row_multiple,
    encode,
    plan_packing,
)
from halfstep.xentropy.scored import Scores, scored_linear_cross_entropy

# fairseq's tasks pass these for other models' sake.
_IGNORED_BY_ROBERTA = ("prev_output_tokens", "src_id", "target_tokens")


class LossOptions(NamedTuple):
    padding_idx: int
    smoothing: float = 0.0  # as torch has it
    ignored_prefix: int = 0
    counts_correct: bool = False


class PlannedSide(NamedTuple):
    side: Side
    tokens: Tensor
    packing: Packing


def plan_loss(
    model: Model, sample: Mapping[str, Any], options: LossOptions
) -> tuple[Callable[[], Scores], Tensor]:
    """Plan the summed cross-entropy. Also returns, on the CPU, which targets count."""
    inputs, target = _inputs(model, sample["net_input"]), sample["target"]
    *on_host, target_on_host = _on_host([*inputs, target])
    if target.shape != inputs[-1].shape:
        raise CannotFuse("the targets are not one for each token")
    counted = target_on_host != options.padding_idx
    if options.ignored_prefix > 0:
        counted[:, : options.ignored_prefix] = False
    sides = _plan(model, inputs, on_host, _reading(counted))

    def run() -> Scores:
        targets, taken = target.flatten(), sides[-1].packing.read_from_batch.taken
        if options.ignored_prefix > 0:  # a batch with no target still has rows that are read
            targets = target.where(counted.to(target.device), options.padding_idx).flatten()
        return scored_linear_cross_entropy(
            _through(model.before_logits, _features(model, sides)),
            model.weight,
            targets if taken is None else targets.index_select(0, taken),
            linear_bias=model.bias,
            ignore_index=options.padding_idx,
            label_smoothing=options.smoothing,
            counts_correct=options.counts_correct,
        )

    return run, counted


def plan_classes(
    model: Model, module: Any, net_input: Mapping[str, Any], head_name: str
) -> Callable[[], tuple[Tensor, None]]:
    """Plan a classification head's logits, from RoBERTa's first token or BART's last eos."""
    if head_name not in module.classification_heads:
        raise CannotFuse(f"the model has no {head_name}")
    head, inputs = module.classification_heads[head_name], _inputs(model, net_input)
    on_host = _on_host(inputs)
    if model.decoder is None:
        check_known(head_name, head, RobertaClassificationHead)  # it is given every row
        sides = _plan(model, inputs, on_host, Reads(first=True))
        return lambda: (head(_features(model, sides)[:, None]), None)
    is_eos = on_host[0] == module.eos
    so_far = is_eos.cumsum(1)
    counts = set(so_far[:, -1].tolist())
    if inputs[0].shape != inputs[1].shape or len(counts) > 1 or 0 in counts:
        raise CannotFuse("the sentences do not line up, or have different numbers of eos")
    sides = _plan(model, inputs, on_host, _reading(is_eos & (so_far == counts.pop())))
    return lambda: (head(_features(model, sides)), None)


def _inputs(model: Model, net_input: Mapping[str, Any]) -> list[Any]:
    """The tokens of each side."""
    if torch.compiler.is_compiling() or is_exporting() or is_transforming():
        raise CannotFuse("the call is being compiled or traced")
    names = ["src_tokens", "prev_output_tokens"][: 2 if model.encoder and model.decoder else 1]
    understood = {*names, "src_lengths", *(() if model.decoder else _IGNORED_BY_ROBERTA)}
    if others := net_input.keys() - understood:
        raise CannotFuse(f"the model is given {min(others)}")
    if missing := set(names) - net_input.keys():
        raise CannotFuse(f"the model is given no {min(missing)}")
    return [net_input[name] for name in names]


def _on_host(tokens: list[Any]) -> Sequence[Tensor]:
    """Copy a batch's tokens to the CPU, in one transfer."""
    first = tokens[0]
    for each in tokens:
        if not (type(each) is Tensor and each.dtype == torch.int64 and each.dim() == 2):
            raise CannotFuse("the batch is not made of matrices of tokens")
        if len(each) != len(first) or each.device != first.device or not each.numel():
            raise CannotFuse("the batch is empty, or its tensors do not fit together")
    if first.is_cpu:
        return tokens
    if not first.is_cuda or torch.cuda.is_current_stream_capturing():
        raise CannotFuse("the batch is not on a CPU or a GPU, or a CUDA graph is being captured")
    return torch.cat(tokens, 1).cpu().split_with_sizes([each.shape[1] for each in tokens], 1)


def _reading(is_read: Tensor) -> Reads:
    return Reads(labels=torch.where(is_read, 0, IGNORED))


def _plan(
    model: Model, inputs: Sequence[Tensor], on_host: Sequence[Tensor], reads: Reads
) -> list[PlannedSide]:
    """``reads`` is of the last side. A decoder reads all of the encoder's real tokens."""
    sides, planned = [side for side in (model.encoder, model.decoder) if side], []
    multiple = best_row_multiple(model.weight)
    for side, tokens, seen in zip(sides, inputs, on_host, strict=True):
        wanted = reads if side is sides[-1] else Reads(tokens=True)
        shape, is_causal = (tokens.shape[0], tokens.shape[1]), side is model.decoder
        is_real = seen != side.padding_idx
        packing = plan_packing(is_real, wanted, shape, tokens.device, multiple, is_causal)
        planned.append(PlannedSide(side, tokens, packing))
    return planned


def _features(model: Model, sides: Sequence[PlannedSide]) -> Tensor:
    """The model's features on the rows that are read."""
    encoded = None
    for side, tokens, packing in sides:
        embedded = side.embedding(tokens)
        if side is model.encoder and packing.counts != packing.keys:  # some padding is computed
            embedded = embedded.masked_fill((tokens == side.padding_idx)[..., None], 0)
        stack, batch, shared = side.drawn_stack(), Batch(packing), Shared()
        # An encoder that no layer attends to must get no gradient, not one of zeros.
        if encoded and any(block.source for layer in stack.layers for block in layer.blocks):
            batch, shared = Batch(packing, source=encoded.batch.packing), Shared(encoded.packed)
        encoded = encode(embedded, stack, batch, shared=shared)
    assert encoded is not None
    return _through(model.after_layers, encoded.read)


def _through(parts: Sequence[Part], rows: Tensor) -> Tensor:
    for part in parts:
        rows = part(rows)
    return rows

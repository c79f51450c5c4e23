"""The calls on which a trial compares a small model with its fused twin."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from halfstep.models.huggingface.modules import attention_of
from halfstep.models.layers.plan import IGNORED

WORDS = 32
EVALUATES = "evaluates"  # a key of a call that is no argument: run it in evaluation mode

Call = dict[str, Any]

_RAGGED = [[1] * 9, [1] * 7 + [0, 0], [0, 0, 1, 1, 0, 1, 1, 1, 0], [1] * 8 + [0]]
_TARGETS = [[1] * 6, [1] * 3 + [0] * 3, [1, 0, 1, 1, 0, 0], [1, 1, 0, 0, 0, 0]]


def encoder_calls(model: Any) -> Iterator[Call]:
    """Padding on both sides, each argument that the fused forward takes, and both modes."""
    mask, names = torch.tensor(_RAGGED), inspect.signature(model.forward).parameters
    shape = (2, 2, -1) if "MultipleChoice" in type(model).__name__ else (4, -1)
    ids, mask = torch.randint(2, WORDS, mask.shape).view(shape), mask.view(shape)
    batch = {"input_ids": ids, "attention_mask": mask}
    yield batch
    yield {"input_ids": ids, "return_dict": False}
    others: Call = {"inputs_embeds": model.get_input_embeddings()(ids).detach(), "input_ids": None}
    if "token_type_ids" in names:
        others["token_type_ids"] = ids % max(model.config.type_vocab_size, 1)
    if "position_ids" in names and ids.dim() == 2:  # not every choice model reshapes them
        others["position_ids"] = ids % 7
    yield batch | others | {"output_hidden_states": True}
    if "labels" in names or "start_positions" in names:
        batch |= _labels_for(model, ids, model(**batch), names)
        yield batch
        yield batch | {"num_items_in_batch": 50}
    yield batch | {EVALUATES: True}


def image_calls(model: Any) -> Iterator[Call]:
    config, names = model.config, inspect.signature(model.forward).parameters
    shape = 3, config.num_channels, config.image_size, config.image_size
    batch: Call = {"pixel_values": torch.randn(shape, dtype=torch.float64)}
    if "labels" in names:
        batch["labels"] = torch.tensor([1, 0, 1])
    yield batch
    yield batch | {"output_hidden_states": True}
    wider = {"pixel_values": batch["pixel_values"].repeat(1, 1, 1, 2), "return_dict": False}
    yield batch | wider | dict.fromkeys({"interpolate_pos_encoding"} & names.keys(), True)
    yield batch | {EVALUATES: True}


def decoder_calls(model: Any) -> Iterator[Call]:
    """For a decoder with no encoder, with or without a head."""
    mask, names = torch.tensor(_RAGGED), inspect.signature(model.forward).parameters
    if attention_of(model.config) == "eager":  # where a row that sees no key is not fused
        mask = torch.ones_like(mask)
    ids = torch.randint(2, WORDS, mask.shape).where(mask > 0, 1)
    if hasattr(model, "score") and model.config.pad_token_id is None:
        ids, mask = ids[2:3], mask[2:3]
    labels: Call = {}
    if "labels" in names:
        per_token = ids.where(ids % 3 > 0, IGNORED)
        labels["labels"] = ids[:, 2] % 2 if hasattr(model, "score") else per_token
    batch = {"input_ids": ids, "attention_mask": mask, **labels}
    yield batch
    yield batch | {"num_items_in_batch": 50, "output_hidden_states": True, "return_dict": False}
    others: Call = {"inputs_embeds": model.get_input_embeddings()(ids).detach(), "input_ids": None}
    yield batch | others | {"position_ids": ids % 7 + 1, "token_type_ids": ids % 2}
    packed = torch.arange(mask.shape[1]).expand_as(ids) % 5
    yield {"input_ids": ids, "position_ids": packed, "use_cache": False, **labels}
    yield batch | {"use_cache": False, EVALUATES: True}


def _labels_for(model: Any, ids: Tensor, output: Any, names: Any) -> Call:
    if "start_positions" in names:
        return {"start_positions": ids[:, 0] % 9, "end_positions": ids[:, 1] % 9}
    logits = output[0]
    if logits.shape == ids.shape:  # ELECTRA's discriminator has one logit for each token
        return {"labels": ids % 2}
    labels = torch.randint(logits.shape[-1], logits.shape[:-1])
    if labels.shape != ids.shape:
        return {"labels": labels}
    order = {"next_sentence_label": ids[:, 0] % 2} if "next_sentence_label" in names else {}
    return {"labels": labels.where(ids % 3 > 0, IGNORED), **order}


def stack_calls(model: Any, is_decoder: bool, masks_source: bool) -> Iterator[Call]:
    """For either half of an encoder-decoder model."""
    batch, others = _target(model) if is_decoder else _source(model, model)
    if is_decoder:
        batch["encoder_hidden_states"] = _embeddings(model, torch.tensor(_RAGGED))
        batch |= {"encoder_attention_mask": torch.tensor(_RAGGED)} if masks_source else {}
    if getattr(model, "embed_tokens", True) is None:  # T5's may be built without them
        batch |= others
    yield batch
    yield batch | others | {"output_hidden_states": True, "return_dict": False}
    yield batch | {EVALUATES: True, **({"use_cache": False} if is_decoder else {})}


def seq2seq_calls(model: Any) -> Iterator[Call]:
    (source, other_source), (target, other_target) = (
        _source(model, model.get_encoder()),
        _target(model),
    )
    labels = target["input_ids"].where(target["attention_mask"] > 0, IGNORED)
    target, other_target = (
        {f"decoder_{name}": value for name, value in each.items()}
        for each in (target, other_target)
    )
    yield source | {"labels": labels}
    yield source | target | {"return_dict": False}
    others = other_source | other_target | {"output_hidden_states": True, "num_items_in_batch": 50}
    yield source | target | others | {"labels": labels}
    yield source | {"labels": labels, "use_cache": False, EVALUATES: True}


def _source(model: Any, encoder: Any) -> tuple[Call, Call]:
    """An encoder's arguments, and the changes that give it embeddings instead."""
    if hasattr(encoder, "conv1"):
        frames = 2 * model.config.max_source_positions
        shape = len(_RAGGED), model.config.num_mel_bins, frames
        audio = torch.randn(shape, dtype=torch.float64)
        mask = torch.tensor(_RAGGED).repeat_interleave(2, 1)  # which must still be ignored
        return {"input_features": audio, "attention_mask": mask}, {}
    return _tokens(model, torch.tensor(_RAGGED))


def _target(model: Any) -> tuple[Call, Call]:
    return _tokens(model, torch.tensor(_TARGETS))


def _tokens(model: Any, mask: Tensor) -> tuple[Call, Call]:
    batch = {"input_ids": torch.randint(2, WORDS, mask.shape), "attention_mask": mask}
    return batch, {"input_ids": None, "inputs_embeds": _embeddings(model, mask)}


def _embeddings(model: Any, mask: Tensor) -> Tensor:
    return torch.randn(*mask.shape, model.config.d_model, dtype=torch.float64)

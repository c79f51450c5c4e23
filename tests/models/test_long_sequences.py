"""Whole models on sequences too long for the CUDA attention kernel."""

import copy

import pytest
import torch

from halfstep.models import fuse
from halfstep.models.layers.attention.tiles import Tiles
from tests.models import decoders, seq2seqs
from tests.models.encoders import (
    HAS_MODERNBERT,
    assert_same_gradients,
    assert_trains_alike,
    batch_for,
    exact_twin,
    tiny,
)

MASK = torch.arange(77) < torch.tensor([[77], [9], [30]])
TOLERANCE = 16 * torch.finfo(torch.float16).eps


@pytest.mark.parametrize("head", ["ForSequenceClassification", "ForQuestionAnswering"])
@pytest.mark.parametrize("prefix", ["Bert", *["ModernBert"] * HAS_MODERNBERT])
def test_fp16_follows_float64(backend, prefix, head):
    """The second head reads its padding, so some rows are queries but no keys."""
    model = tiny(name := prefix + head).half()
    twin, batch = exact_twin(model), batch_for(name, MASK.long(), backend.device)
    assert_trains_alike(fuse(model.to(backend.device)), twin, batch, TOLERANCE)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_drops_the_same(backend, use_reentrant, dtype):
    model = fuse(tiny(dropout=0.25).to(backend.device, dtype))
    twin, batch = copy.deepcopy(model), batch_for("BertFor", MASK.long(), backend.device)
    model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    for each in (model, twin):
        torch.manual_seed(1)
        each(**batch).loss.backward()
    assert_same_gradients(model, twin.cpu(), TOLERANCE)


@pytest.mark.parametrize("family", ["llama", pytest.param("gemma3", marks=pytest.mark.extended)])
@pytest.mark.parametrize("form", ["right", "left", "packed"])
def test_a_decoder_in_fp16_follows_float64(backend, family, form):
    model = decoders.one_layer(family, use_cache=False, sliding_window=20).half()
    ids, mask = (
        torch.randint(3, decoders.WORDS, MASK.shape),
        MASK.flip(1) if form == "left" else MASK,
    )
    batch = {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.where(mask, -100)}
    if form == "packed":
        batch |= {"attention_mask": None, "position_ids": torch.arange(77)[None] % 70}
    twin = exact_twin(model)
    batch = {name: each.to(backend.device) for name, each in batch.items() if each is not None}
    assert_trains_alike(fuse(model.to(backend.device)), twin, batch, TOLERANCE)


def translation_batch(device):
    ids, labels = torch.randint(3, seq2seqs.WORDS, (2, *MASK.shape))
    labels = labels.where(MASK.flip(0), -100)
    batch = dict(input_ids=ids, attention_mask=MASK.flip(1).long(), labels=labels)
    return {name: value.to(device) for name, value in batch.items()}


@pytest.mark.extended
@pytest.mark.parametrize(
    ("family", "dtype", "tolerance"),
    [("t5", torch.float32, 1e-4), ("bart", torch.float16, TOLERANCE)],
)
def test_an_encoder_decoder_follows_float64(backend, family, dtype, tolerance, monkeypatch):
    model = seq2seqs.tiny(seq2seqs.CLASSES[family], use_cache=False).to(dtype)
    batch = translation_batch(backend.device)
    twin, biases, masked_bias = exact_twin(model), [], Tiles.masked_bias
    assert_trains_alike(fuse(model.to(backend.device)), twin, batch, tolerance)
    monkeypatch.setattr(Tiles, "masked_bias", lambda *args: biases.append(1) or masked_bias(*args))
    model(**batch).loss.backward()
    assert len(biases) == (2 if (family, backend.name) == ("t5", "cuda") else 0)  # one a stack


@pytest.mark.extended
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_of_t5_drops_the_same(backend, use_reentrant):
    model = fuse(seq2seqs.tiny(seq2seqs.CLASSES["t5"], dropout=0.25).to(backend.device))
    twin, batch = copy.deepcopy(model), translation_batch(backend.device)
    model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    for each in (model, twin):
        torch.manual_seed(1)
        each(**batch).loss.backward()
    assert_same_gradients(model, twin.cpu(), TOLERANCE)

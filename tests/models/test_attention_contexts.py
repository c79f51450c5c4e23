"""Causal, biased and cross-attention, on whichever route each backend gives them."""

import pytest
from torch import bfloat16, float16, float32

from halfstep.models.layers.attention import Attention, cpu
from tests.models.attention_cases import BATCHES, HEADS, P, batch_of, right_padded
from tests.models.context_cases import check_kind, cross_batch

KINDS = {
    "causal": Attention(HEADS, causal=True),
    "biased": Attention(HEADS, biased=True),
    "causal and biased": Attention(HEADS, causal=True, biased=True),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", BATCHES)
def test_batches(backend, name, kind):
    check_kind(backend, KINDS[kind], batch_of(*BATCHES[name], backend.device), float16)


@pytest.mark.parametrize(
    ("target", "source"),
    [
        ("short", "padding"),
        ("padding", "short"),
        ("left", "holes"),
        ("full", "full"),
        ("ragged",) * 2,
    ],
)
def test_cross_attention(backend, target, source):
    batch = cross_batch(BATCHES[target], BATCHES[source], backend.device)
    check_kind(backend, Attention(HEADS, cross=True), batch, float16)


@pytest.mark.parametrize("kind", [*KINDS, "cross"])
@pytest.mark.parametrize("dtype", [bfloat16, float32])
def test_dropout(backend, kind, dtype):
    batch = cross_batch(BATCHES["short"], (right_padded(7, 20, 1), True), backend.device)
    check_kind(backend, KINDS.get(kind, Attention(HEADS, cross=True))._replace(p=P), batch, dtype)


@pytest.mark.parametrize("kind", [*KINDS, "cross"])
def test_several_blocks_of_queries_and_of_heads(backend, kind, monkeypatch):
    monkeypatch.setattr(cpu, "_BLOCK_SCORES", 2**12)
    batch = cross_batch((right_padded(140, 135), True), BATCHES["left"], backend.device)
    check_kind(backend, KINDS.get(kind, Attention(HEADS, cross=True)), batch, float32)

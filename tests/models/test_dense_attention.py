"""The route of batched products with a softmax kernel between them, on every backend."""

import pytest
import torch
from torch import bfloat16, float16, float32

from halfstep.models.layers.attention import Attention, mixer
from halfstep.models.layers.attention.dense import DenseRoute
from tests.models.attention_cases import BATCHES, HEADS, P, batch_of, right_padded
from tests.models.context_cases import check_kind, inputs_of

# The first is several turns of a row's threads, and no multiple of 8.
MASKS = {"long": (right_padded(133, 5), False), "short": BATCHES["short"]}


@pytest.fixture(autouse=True)
def always_dense(monkeypatch):
    monkeypatch.setattr(mixer, "choose_route", lambda *case: DenseRoute(*case[:3]))


def assert_kernel_ran(backend):
    ran = "models/softmax.cu" in +backend.launches
    assert ran == (backend.name in ("cuda", "emulator"))


@pytest.mark.parametrize(
    ("name", "biased", "dtype", "p"),
    [("long", False, float16, 0.0), ("short", True, bfloat16, 0.0), ("long", True, float32, P)],
)
def test_both_passes_and_the_replay(backend, name, biased, dtype, p):
    attention = Attention(HEADS, p, biased=biased)
    batch = batch_of(*MASKS[name], backend.device)
    check_kind(backend, attention, batch, dtype)
    assert_kernel_ran(backend)


def test_scores_past_the_range_of_fp16(backend):
    batch, attention = batch_of(*MASKS["short"], backend.device), Attention(HEADS)
    (qkv,), _ = inputs_of(backend, attention, batch, float16)
    assert attention(qkv * 300, batch, None).isfinite().all()
    assert_kernel_ran(backend)


def test_a_nan_stays_in_its_sequence(backend):
    batch, attention = batch_of(*MASKS["short"], backend.device), Attention(HEADS)
    (qkv,), _ = inputs_of(backend, attention, batch, float32)
    qkv[0] = torch.nan
    assert attention(qkv, batch, None).isnan().any(1).tolist() == [True] * 30 + [False] * 60
    assert_kernel_ran(backend)

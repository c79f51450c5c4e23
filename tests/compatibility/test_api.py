"""Code that was written for a release can still make its calls."""

import collections
import json
from pkgutil import resolve_name

import pytest
import torch
from torch import nn

from halfstep.amp import MixedPrecision
from tests.compatibility import api
from tests.compatibility.signatures import accepts_every_call

PROMISES = json.loads(api.FILE.read_text())
GONE = object()


def test_released_names_and_signatures_hold():
    assert api.broken(PROMISES) == []


@pytest.mark.parametrize(
    ("old", "new", "is_compatible"),
    [
        ("(a, b=1)", "(a, b=1, c=2)", True),
        ("(a, *, b=1)", "(a, *, c=2, b=1)", True),
        ("(a, *, b=1)", "(a, b=1)", True),
        ("(a)", "(a=1, *args, **kwargs)", True),
        ("(a, /)", "(b)", True),
        ("(*args, **kwargs)", "(*rest, a=torch.float16, **options)", True),
        ("(a=...)", "(a=2)", True),
        ("(a=...)", "(a)", False),
        ("(a, b=1)", "(a)", False),
        ("(a, b=1)", "(a, c=1)", False),
        ("(a, b=1)", "(a, b=2)", False),
        ("(a, b=None)", "(a, b)", False),
        ("(a, b=1)", "(a, c=2, b=1)", False),
        ("(a, b=1)", "(a, *, b=1)", False),
        ("(a, b)", "(b, a)", False),
        ("(a)", "(a, /)", False),
        ("(a)", "(a, b)", False),
        ("(a)", "(a, *, b)", False),
        ("(*, a=torch.float16)", "(*, a=torch.bfloat16)", False),
        ("(a, *args)", "(a, b=1, *args)", False),
        ("(a, *args)", "(a)", False),
        ("(a, **kwargs)", "(a)", False),
    ],
)
def test_a_signature_may_only_grow(old, new, is_compatible):
    assert accepts_every_call(new, old) == is_compatible


Longer = collections.namedtuple("Longer", "skipped grad_norm loss_scale more")
PLANTED = [
    ("halfstep.amp", "__all__", ["LossScaler", "MixedPrecision"], "find_overflow is gone"),
    ("halfstep.amp", "DivergenceError", type("Error", (Exception,), {}), "DivergenceError was"),
    ("halfstep.amp:LossScaler", "after_replay", GONE, "after_replay is gone"),
    ("halfstep.amp:LossScaler", "get_scale", property(lambda self: 1), "get_scale was"),
    ("halfstep.amp:LossScaler", "update", lambda self, scale=None: None, "update was"),
    ("halfstep.amp:MixedPrecision", "step", lambda self: Longer(0, 0, 0, 0), "by:step was"),
    ("halfstep.normalization:FusedRMSNorm", "__init__", lambda self, n: None, "__init__ was"),
    ("apex.normalization", "FusedLayerNorm", nn.LayerNorm, "FusedLayerNorm was"),
    ("apex.fp16_utils:FP16_Optimizer", "loss_scale", property(lambda self: 1), "loss_scale was"),
    ("apex.optimizers:FusedAdagrad", "zero_grad", False, "zero_grad was"),
    ("xentropy_cuda", "forward", lambda logits: None, "xentropy_cuda:forward was"),
    ("torch:ops.halfstep", "norm", torch.ops.aten.layer_norm, "halfstep:norm was"),
]


@pytest.mark.parametrize(("owner", "name", "value", "text"), PLANTED, ids=[p[3] for p in PLANTED])
def test_a_planted_break_is_named(monkeypatch, owner, name, value, text):
    if value is GONE:
        monkeypatch.delattr(resolve_name(owner), name)
    else:
        monkeypatch.setattr(resolve_name(owner), name, value)
    assert text in "\n".join(api.broken(PROMISES))


def test_a_release_promises_only_what_the_user_docs_show(monkeypatch):
    monkeypatch.setattr(MixedPrecision, "not_shown", lambda self: None, raising=False)
    monkeypatch.setattr("halfstep.amp.not_shown", print, raising=False)
    monkeypatch.setattr(
        "halfstep.amp.__all__", [*resolve_name("halfstep.amp:__all__"), "not_shown"]
    )
    promises = api.describe()["halfstep.amp"]
    assert "MixedPrecision.backward" in promises
    assert not any("not_shown" in name for name in promises)


def test_growth_breaks_nothing(monkeypatch):
    before = api.broken(PROMISES)
    monkeypatch.setattr(MixedPrecision, "more", lambda self: None, raising=False)
    monkeypatch.setattr(MixedPrecision, "unscale_", lambda self, first=0, *, second=0: None)
    monkeypatch.setattr("amp_C.more", print, raising=False)
    monkeypatch.setattr("amp_C.__all__", [*resolve_name("amp_C:__all__"), "more"])
    assert api.broken(PROMISES) == before

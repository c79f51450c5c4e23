"""What padding holds, and that no loss reads skipped padding without a word."""

import warnings

import pytest
import torch
from torch import nn

from halfstep.core import half_matmul
from halfstep.models import fuse, report
from halfstep.models._encoders import base
from tests.models.encoders import (
    assert_near,
    assert_same_gradients,
    assert_trains_alike,
    batch_for,
    exact_twin,
    loss_of,
    tiny,
)

PER_TOKEN = ["BertForTokenClassification", "RobertaForMaskedLM", "ElectraForPreTraining"]


def reads_padding():
    return pytest.warns(UserWarning, match="reads this model's outputs at padding")


def test_padding_holds_zeros_until_a_loss_reads_it():
    model, batch = tiny("BertModel"), batch_for("BertModel")
    expected, padding = exact_twin(model)(**batch)[0], batch["attention_mask"] == 0
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        output = fuse(model)(**batch)
        loss_of(output, batch).backward()
    assert not output[0][padding].any()
    with reads_padding():
        model(**batch)[0].mean(1).sum().backward()
    assert_near(model(**batch)[0], expected)


def test_a_head_of_the_users_own_is_given_the_padding():
    model = nn.ModuleDict({"encoder": tiny("BertModel")})
    batch = batch_for("BertModel")
    expected = exact_twin(model).encoder(**batch)[0]
    assert_near(fuse(model).encoder(**batch)[0], expected)
    assert "encoder" in report(model).fused


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("has_labels", [False, True])
@pytest.mark.parametrize("name", PER_TOKEN)
def test_a_loss_on_all_logits_is_noticed(name, has_labels, is_frozen):
    model, batch = tiny(name), batch_for(name)
    model.base_model.requires_grad_(not is_frozen)
    twin = exact_twin(model)
    if not has_labels:
        del batch["labels"]
    with reads_padding():
        fuse(model)(**batch).logits.mean().backward()
    model.zero_grad()
    for each in (model, twin):
        each(**batch).logits.sin().mean().backward()
    assert_same_gradients(model, twin)


@pytest.mark.filterwarnings("error:the loss reads")
@pytest.mark.parametrize("name", PER_TOKEN)
def test_the_models_own_loss_raises_no_alarm(name):
    model, batch = fuse(tiny(name)), batch_for(name, "ragged")
    output = model(**batch, output_hidden_states=True)
    output.loss.backward()
    assert not output.hidden_states[1].any(-1).all()


def test_checks_are_counted_by_the_pass_and_not_by_the_tensor():
    model, batch = fuse(tiny("BertModel", num_hidden_layers=5)), batch_for("BertModel")
    for _ in range(3):
        loss_of(model(**batch, output_hidden_states=True), batch).backward()
    with reads_padding():
        model(**batch, output_hidden_states=True).hidden_states[1].mean().backward()


@pytest.mark.parametrize("name", ["BertForSequenceClassification", *PER_TOKEN])
@pytest.mark.parametrize("how", ["keep_padding", "in a module of the user's"])
def test_padding_is_computed_for_code_that_may_read_it(name, how):
    model, batch = tiny(name), batch_for(name) | {"output_hidden_states": True}
    expected = exact_twin(model)(**batch)
    if how == "keep_padding":
        fuse(fuse(fuse(model), keep_padding=True))
    else:
        fuse(nn.ModuleDict({"inner": model}))
    output = model(**batch)
    assert_near(output.logits, expected.logits)
    assert_near(torch.stack(output.hidden_states), torch.stack(expected.hidden_states))
    assert "" in report(model).fused


def test_padding_is_skipped_through_lora():
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(tiny("BertModel"), peft.LoraConfig(target_modules=["query"]))
    batch = batch_for("BertModel")
    assert not fuse(model)(**batch)[0][batch["attention_mask"] == 0].any()


@pytest.fixture
def packings(monkeypatch):
    """Lists the plan of each fused forward."""
    made, plan = [], base.plan
    monkeypatch.setattr(base, "plan", lambda *args: made.append(plan(*args)) or made[-1])
    return made


@pytest.mark.parametrize(
    ("name", "dtype", "lengths", "options", "counts"),
    [
        ("BertForSequenceClassification", torch.bfloat16, [9, 1, 3], {}, [9, 4, 3]),
        ("BertForSequenceClassification", torch.bfloat16, [9, 2, 5], {}, [9, 2, 5]),
        ("BertForSequenceClassification", torch.bfloat16, [9, 9, 8], {}, [9, 9, 8]),  # too little
        ("BertForSequenceClassification", torch.float32, [9, 1, 3], {}, [9, 1, 3]),
        ("BertModel", torch.bfloat16, [9, 1, 3], {}, [9, 1, 3]),
        (
            "BertForSequenceClassification",
            torch.bfloat16,
            [9, 1, 3],
            {"output_hidden_states": True},
            [9, 1, 3],
        ),
    ],
)
def test_rows_are_filled_up_for_onednn_where_no_output_shows_it(
    name, dtype, lengths, options, counts, packings, monkeypatch
):
    monkeypatch.setattr(half_matmul, "has_matrix_hardware", lambda dtype: True)
    mask = (torch.arange(9) < torch.tensor(lengths)[:, None]).long()
    fuse(tiny(name).to(dtype))(**batch_for(name, mask), **options)
    assert [packing.counts for packing in packings] == [counts]


def test_rows_are_filled_up_under_autocast_too(packings, monkeypatch):
    monkeypatch.setattr(half_matmul, "has_matrix_hardware", lambda dtype: True)
    mask = (torch.arange(9) < torch.tensor([[9], [1], [3]])).long()
    with torch.autocast("cpu", torch.bfloat16):
        fuse(tiny())(**batch_for("BertFor", mask))
    assert [packing.counts for packing in packings] == [[9, 4, 3]]


@pytest.mark.parametrize("mask", ["right", "ragged"])
@pytest.mark.parametrize("p", [0.0, 1e-12])  # neither drops anything, but their code differs
def test_rows_that_fill_up_change_no_result(backend, mask, p, packings, monkeypatch):
    monkeypatch.setattr(base, "best_row_multiple", lambda weight: 21)
    model = tiny(attention_probs_dropout_prob=p)
    twin, batch = exact_twin(model), batch_for("BertFor", mask, backend.device)
    assert_trains_alike(fuse(model.to(backend.device)), twin, batch)
    assert [len(packing.places) for packing in packings] == [21]
    backend.assert_ran("models/attention_backward")

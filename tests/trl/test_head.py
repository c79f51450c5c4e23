"""Our head in place of TRL's, and the model around it."""

import copy
import math
import pickle
from unittest import mock

import pytest
import torch
import trl as stock
from torch.testing import assert_close
from trl.trainer.utils import add_fused_lm_head

from halfstep.integrations import trl as halfstep
from halfstep.integrations.trl import _head
from halfstep.integrations.trl._head import replace_head
from halfstep.models import fuse
from tests.integrations.compare import weights
from tests.integrations.trainer_runs import logged
from tests.trl.runs import against_stock, build, decoder

ALL = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1")
TOKENS = torch.randint(2, 61, (3, 7), generator=torch.Generator().manual_seed(0))
MASK = (torch.arange(7) < torch.tensor([[7], [4], [6]])).long()
LABELS = TOKENS.where((MASK == 1) & (torch.arange(7) > 1), -100)


@pytest.fixture
def our_calls():
    with mock.patch.object(_head, "token_scores", wraps=_head.token_scores) as spy:
        yield spy


def both(family="llama", changes=(), **settings):
    theirs, ours = (decoder(family, **dict(changes)) for _ in range(2))
    for model in (theirs, ours):
        add_fused_lm_head(model, **{"outputs": ALL} | settings)
    replace_head(fuse(ours))
    return theirs, ours


def assert_same_output(theirs, ours, **arguments):
    expected, actual = (
        model(TOKENS, attention_mask=MASK, fused_lm_head=True, **arguments)
        for model in (theirs, ours)
    )
    assert type(actual) is type(expected)
    assert_close(dict(actual), dict(expected), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    "arguments",
    [{"labels": LABELS}, {"shift_labels": LABELS, "num_items_in_batch": 5}],
    ids=lambda arguments: next(iter(arguments)),
)
@pytest.mark.parametrize("outputs", [ALL, ALL[:1]], ids=len)
def test_every_field_is_trls(arguments, outputs, our_calls):
    assert_same_output(*both(outputs=outputs), **arguments)
    assert our_calls.call_count == 1


def test_the_auxiliary_loss_is_part_of_the_loss(our_calls):
    models = both("qwen3_moe", {"output_router_logits": True})
    assert_same_output(*models, labels=LABELS)
    assert_same_output(*models, labels=LABELS, router_aux_loss_coef=0.3)
    assert our_calls.call_count == 2


@pytest.mark.parametrize(
    ("options", "arguments"),
    [
        ({"temperature": 0.7}, {}),
        ({"family": "gemma3_text", "changes": {"final_logit_softcapping": 2.0}}, {}),
        ({"family": "granite", "changes": {"logits_scaling": 4.0}}, {}),
        ({}, {"score_ids": TOKENS[..., None]}),
        ({}, {"support_ids": torch.stack([TOKENS, TOKENS // 2], 2)}),
    ],
)
@pytest.mark.filterwarnings("ignore:halfstep found nothing")
def test_trls_head_runs_for_what_ours_lacks(options, arguments, our_calls):
    assert_same_output(*both(**options), labels=LABELS, **arguments)
    assert not our_calls.called


def test_a_head_of_another_release_is_left_with_a_warning(our_calls, monkeypatch):
    monkeypatch.setattr(_head, "_SETTINGS", _head._SETTINGS - {"vocab_size"})
    with pytest.warns(UserWarning, match="does not know the fused head of TRL"):
        models = both()
    assert_same_output(*models, labels=LABELS)
    assert not our_calls.called


def test_torch_compile_accepts_the_model():
    torch.compile(both()[1], backend="eager")  # it inspects the forward at once


def test_no_labels_is_an_error():
    with pytest.raises(ValueError, match="needs labels"):
        both()[1](TOKENS, fused_lm_head=True)


@pytest.mark.parametrize("fused_first", [True, False])
def test_a_trained_model_generates_and_can_be_copied(fused_first, tmp_path, our_calls):
    trainer = build(halfstep, "SFT", fuse(decoder()) if fused_first else decoder(), tmp_path)
    trainer.train()
    assert our_calls.called
    model, plain = trainer.model.eval(), decoder().eval()
    plain.load_state_dict(weights(model))
    model.disable_input_require_grads()  # checkpointing leaves a hook that no pickle can hold
    model.activation_checkpointing_disable()
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    options = {"max_new_tokens": 4, "do_sample": False}
    expected = plain.generate(TOKENS, **options)
    assert torch.equal(model.generate(TOKENS, **options), expected)
    with pytest.raises(ValueError, match="not used by the model"):
        model.generate(TOKENS, misspelt=1)
    model.lm_head.weight.data.zero_()  # the copies must not run on the original
    for each in copies:
        assert torch.equal(each.generate(TOKENS, **options), expected)
        assert_close(each(TOKENS, labels=LABELS).loss, plain(TOKENS, labels=LABELS).loss)
    loss = copies[0](TOKENS, labels=LABELS, fused_lm_head=True).loss
    assert_close(loss, plain(TOKENS, labels=LABELS).loss)


def test_a_forward_of_the_users_still_takes_the_other_calls():
    model = decoder()
    model.forward = lambda *args, **kwargs: "mine"
    for _ in range(2):  # as under one trainer after another
        add_fused_lm_head(model)
        replace_head(model)
    assert model(TOKENS) == "mine"


@pytest.mark.parametrize("first", [stock, halfstep], ids=["stock", "ours"])
def test_dpo_takes_a_model_straight_from_sft(first, tmp_path, our_calls):
    def tuned():
        trainer = build(first, "SFT", decoder(), tmp_path, bf16=True, max_steps=1)
        trainer.train()
        return trainer.model

    model = tuned()
    trainer = build(halfstep, "DPO", model, tmp_path, max_steps=1, bf16=True)
    our_calls.reset_mock()
    trainer.train()
    assert our_calls.call_count == 4 and trainer.state.log_history[0]["rewards/chosen"] == 0


@pytest.mark.parametrize("task", ["SFT", "DPO"])
@pytest.mark.parametrize("fuses", [True, False], ids=["our head", "TRL's"])
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_keep_fp32_reaches_a_head_that_fp16_cannot_hold(task, fuses, level, tmp_path):
    model = decoder()
    model.lm_head.weight.data *= 1e6
    keywords = {"fuse": fuses, "opt_level": level, "keep_fp32": "lm_head", "loss_scale": 1e-6}
    arguments = {"fp16": True, "max_steps": 1, "logging_nan_inf_filter": False}
    trainer = build(halfstep, task, model, tmp_path, None, keywords, **arguments)
    trainer.train()
    assert math.isfinite(*logged(trainer, "loss")) and logged(trainer, "skipped_steps") == [0]


def test_without_fuse_trls_head_runs(tmp_path, our_calls):
    against_stock("SFT", decoder, tmp_path, dtype=torch.float16, own={"fuse": False}, fused=False)
    assert not our_calls.called

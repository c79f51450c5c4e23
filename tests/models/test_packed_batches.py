"""Documents that share a row get the results that each would get alone."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from halfstep.models import fuse, report
from tests.models.decoders import WORDS, build
from tests.models.encoders import assert_near, assert_same_gradients, exact_twin

ROWS = [[5, 1, 6], [2, 10]]  # the documents' lengths


def packed(rows=ROWS, device="cpu"):
    positions = torch.stack([torch.cat([*map(torch.arange, row)]) for row in rows])
    ids = torch.randint(3, WORDS, positions.shape)
    labels = ids.where((positions > 1) & (positions < 5), -100)  # some documents have none
    batch = {"input_ids": ids, "position_ids": positions, "labels": labels}
    return {name: each.to(device) for name, each in batch.items()}


def bounds_of(rows):
    ends = itertools.accumulate(itertools.chain(*rows), initial=0)
    return dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), torch.tensor([*ends]).int())


def one_by_one(twin, batch, rows):
    ids, labels = batch["input_ids"].cpu(), batch["labels"].cpu()
    documents = ids.flatten().split([*itertools.chain(*rows)])
    logits = torch.cat([twin(each[None]).logits[0] for each in documents]).view(*ids.shape, -1)
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()), logits


def assert_apart(model, twin, batch, rows=ROWS, is_compared=slice(None)):
    output, (loss, logits) = model(**batch), one_by_one(twin, batch, rows)
    assert_near(output.loss, loss)
    assert_near(output.logits[:, is_compared], logits[:, is_compared])
    (output.loss + output.logits[:, is_compared].sin().mean()).backward()
    (loss + logits[:, is_compared].sin().mean()).backward()
    assert_same_gradients(model, twin)


def pair(family, device="cpu"):
    model = build(family)
    return fuse(model.to(device)), exact_twin(model)


@pytest.mark.parametrize("family", ["mistral", "gemma3", "gpt2"])
def test_positions_that_restart(backend, family):
    model, twin = pair(family, backend.device)
    assert_apart(model, twin, packed(device=backend.device))
    assert "transformers' own" not in str(report(model))
    backend.assert_ran("models/attention_backward")


FORMS = {
    "positions": lambda batch: batch,
    "bounds": lambda batch: batch | bounds_of(ROWS) | {"position_ids": None},
    "both": lambda batch: batch | bounds_of(ROWS) | {"max_length_q": 10, "max_length_k": 10},
    "a mask of ones": lambda batch: batch | {"attention_mask": torch.ones(2, 12, dtype=torch.long)},
    "a cache": lambda batch: batch | bounds_of(ROWS) | {"use_cache": True},
    "no cache": lambda batch: batch | {"use_cache": False},
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("state", ["training", "evaluation", "hooked"])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_each_way_to_mark_them_holds_on_the_librarys_layers_too(family, form, state):
    model, twin = pair(family)
    model.train(state != "evaluation")
    if state == "hooked":
        next(
            each for name, each in model.named_modules() if name.endswith("mlp")
        ).register_forward_hook(lambda *_: None)
    assert_apart(model, twin, FORMS[form](packed()))
    assert ("hook" in str(report(model))) == (state == "hooked")


def test_a_packed_row_with_masked_padding():
    rows, batch = [[5, 4, 3]], packed([[5, 4, 3]])
    batch["attention_mask"] = (torch.arange(12) < 9).long()[None]
    batch["labels"][:, 9:], batch["position_ids"][:, 9:] = -100, torch.arange(4, 7)
    assert_apart(*pair("llama"), batch, rows, slice(9))
    assert_apart(*pair("llama"), batch | bounds_of([[5, 4]]), rows, slice(9))


def test_positions_that_restart_at_2():
    batch = packed()
    assert_apart(*pair("llama"), batch | {"position_ids": batch["position_ids"] + 2})


@pytest.mark.parametrize("positions", [[0, 0, 1, 2, 3, 4], [0] * 6, [3, 4, 1, 2, 0, 1]])
def test_other_positions_under_a_mask_are_one_document(positions):
    (model, twin), batch = pair("gpt2"), packed([[6]])
    batch |= {"position_ids": torch.tensor([positions]), "attention_mask": torch.ones(1, 6)}
    assert_near(model(**batch).logits, twin(**batch).logits)


def test_bounds_around_one_document_a_row_change_nothing():
    (model, twin), batch = pair("llama"), packed([[6]])
    batch |= {"attention_mask": torch.tensor([[0, 0, 1, 1, 1, 1]])} | bounds_of([[4]])
    assert_near(model(**batch).logits, twin(**batch).logits)


@pytest.mark.extended
def test_a_compiled_model_keeps_them_apart():
    (model, twin), batch = pair("llama"), packed()
    loss = torch.compile(model, backend="eager", fullgraph=True)(**batch).loss
    assert_near(loss, one_by_one(twin, batch, ROWS)[0])


def test_keep_padding_false_leaves_every_token_its_logits():
    model, twin = pair("llama")
    assert_apart(fuse(model, keep_padding=False), twin, packed())


def test_bounds_with_positions_that_run_on():
    model, twin = pair("llama")  # whose attention depends only on distances
    batch = packed() | bounds_of(ROWS) | {"position_ids": torch.arange(12)[None]}
    assert_apart(model, twin, batch)
    with pytest.raises(ValueError, match="position_ids must restart"):
        model(**batch, output_attentions=True)


@pytest.mark.parametrize(
    "options", [{}, {"use_cache": False}, {"attention_mask": torch.ones(1, 6)}]
)
def test_positions_that_skip_ahead_mean_what_they_do_unfused(options):
    (model, twin), batch = pair("llama"), packed([[6]])
    batch |= options | {"position_ids": torch.tensor([[0, 1, 2, 7, 8, 9]])}
    assert_near(model(**batch).logits, twin(**batch).logits)


@pytest.mark.parametrize("bounds", [[1, 12], [0, 7, 5, 12], [0, 25], [[0, 12]]])
def test_bounds_that_do_not_fit_are_refused(bounds):
    with pytest.raises(ValueError, match="cu_seq_lens_q must rise from 0"):
        pair("llama")[0](**packed(), cu_seq_lens_q=torch.tensor(bounds))

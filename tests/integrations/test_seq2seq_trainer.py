"""Seq2SeqTrainer on the fused encoder-decoders, with padding in the source and the target."""

import copy

import pytest
import torch

from halfstep.models import report
from halfstep.models.layers import completion
from tests.integrations.compare import assert_moved_alike, weights
from tests.integrations.trainer_runs import logged, train, transformers
from tests.models import seq2seqs

from halfstep.integrations.transformers import Seq2SeqTrainer  # isort: skip

pytestmark = pytest.mark.extended


def examples(family):
    batches = [seq2seqs.batch_for(family, mask) for mask in ("right", "ragged")]
    for batch in batches:
        batch["labels"][-1, 0] = 3  # the stock loss of a batch with no label is NaN
    return [{name: batch[name][at] for name in batch} for batch in batches for at in range(4)]


def both(family, folder, device, ours, **arguments):
    model, arguments = (
        seq2seqs.tiny(seq2seqs.CLASSES[family]),
        arguments | {"data": examples(family)},
    )
    stock = train(copy.deepcopy(model), folder, device, transformers.Seq2SeqTrainer, **arguments)
    keywords = {"loss_scale": 256.0}
    fused = train(
        copy.deepcopy(model), folder, device, Seq2SeqTrainer, keywords, **arguments | ours
    )
    return fused, stock, model


@pytest.mark.parametrize("family", seq2seqs.CLASSES)
def test_it_follows_the_stock_trainer_and_predicts_the_same_tokens(family, tmp_path):
    options = {"predict_with_generate": True, "generation_max_length": 6}
    fused, stock, start = both(family, tmp_path, "cpu", {}, **options)
    assert "skips padding" in report(fused.model).fused[""]
    assert logged(fused, "loss") == pytest.approx(logged(stock, "loss"), abs=2e-3)
    assert_moved_alike(weights(fused.model), weights(stock.model), weights(start), torch.float32)
    ours, theirs = (each.predict(stock.eval_dataset) for each in (fused, stock))
    assert (ours.predictions == theirs.predictions).all()
    assert ours.metrics["test_loss"] == pytest.approx(theirs.metrics["test_loss"], rel=1e-4)


@pytest.mark.parametrize("family", ["t5", "bart", "whisper"])
@pytest.mark.parametrize("options", [{}, {"gradient_checkpointing": True}])
def test_in_fp16_no_deferred_output_is_computed(backend, family, options, tmp_path, monkeypatch):
    monkeypatch.delattr(completion.Completion, "__init__")
    fused, stock, start = both(family, tmp_path, backend.device, {"fp16": True}, **options)
    assert_moved_alike(weights(fused.model), weights(stock.model), weights(start), torch.float16)
    backend.assert_ran("models/attention_backward")

"""The embedder's benchmark runs, and takes the steps that a trainer would."""

import json
import sys

import pytest
import torch
from datasets import Dataset

from tests.cross_package.clients.sentence_transformers_models import embedder, texts
from tests.integrations.compare import assert_moved_alike, weights
from tools.benchmark import embedder_step
from tools.benchmark.embedder_works import Training


def test_a_quick_run_fills_both_tables(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["", "--quick", "--device=cpu", f"--output={tmp_path}"])
    embedder_step.main()
    report = json.loads((tmp_path / "embedder.json").read_text())
    step, encode = (row["contenders"] for row in report["rows"])
    assert step["native"].keys() >= {"speedup", "over_floor"}
    assert step["native"]["agrees"] and encode["native"]["agrees"]
    assert not any("error" in entry for entry in (*step.values(), *encode.values()))
    stock, ours = report["host"]
    assert stock["own_launches"] == 0 < ours["own_launches"]
    assert 3 * ours["launches"] < stock["launches"]


@pytest.mark.parametrize("is_ours", [True, False])
def test_its_step_is_the_trainers(is_ours, tmp_path):
    pairs, model = [*zip(texts(8), texts(8, seed=1), strict=True)], embedder()
    by_hand = Training(model, model.device, torch.float32, is_ours)
    by_trainer = Training(model, model.device, torch.float32, ours=False)
    for run in (by_hand, by_trainer):
        for group in run.trainer.optimizer.param_groups:
            group.update(lr=0.02, eps=0.03)  # so that the update depends on the gradients' size
    for _ in range(2):
        by_hand.step(pairs)
    trainer = by_trainer.trainer
    trainer.train_dataset = Dataset.from_list(
        [dict(zip("ab", pair, strict=True)) for pair in pairs]
    )
    vars(trainer.args).update(max_steps=2, lr_scheduler_type="constant", output_dir=str(tmp_path))
    trainer.train()
    trained = weights(by_hand.model), weights(by_trainer.model)
    assert_moved_alike(*trained, weights(model), torch.float32)

"""The benchmark runs, and takes the steps that a trainer would."""

import json
import sys

import pytest
import torch
from datasets import Dataset

from tests.integrations.compare import assert_moved_alike, weights
from tools.benchmark import trl_step
from tools.benchmark.trl_works import WORKS, Training, batches_of, smollm2


def test_a_quick_run_fills_the_table(tmp_path, monkeypatch):
    options = ["--quick", "--device=cpu", "--contender=torch path", "--contender=eager"]
    monkeypatch.setattr(sys, "argv", ["", *options, f"--output={tmp_path}", "lora", "dpo"])
    trl_step.main()
    rows = json.loads((tmp_path / "trl.json").read_text())["rows"]
    ours = [row["contenders"]["torch path"] for row in rows]
    assert len(ours) == 2 and all(each["agrees"] and each["speedup"]["eager"] for each in ours)


@pytest.mark.parametrize("name", ["sft", "dpo-lora"])
def test_its_step_is_the_trainers(name, tmp_path):
    work, model = WORKS[name], smollm2(quick=True)
    rows = batches_of(work, model.config.vocab_size, quick=True)[0]
    by_hand, by_trainer = runs = [
        Training(work, model, model.device, torch.float32, ours, True) for ours in (True, False)
    ]
    start = weights(by_hand.trainer.model)
    for run in runs:
        for group in run.trainer.optimizer.param_groups:
            group.update(lr=0.02, eps=0.03)  # so that the update depends on the gradients' size
    for _ in range(2):
        by_hand.step(rows)
    (trainer := by_trainer.trainer).train_dataset = Dataset.from_list(rows)
    vars(trainer.args).update(max_steps=2, lr_scheduler_type="constant", output_dir=str(tmp_path))
    trainer.train()
    assert_moved_alike(*(weights(run.trainer.model) for run in runs), start, torch.float32)

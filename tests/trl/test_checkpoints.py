"""Resuming, saving and DDP."""

import os
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

from halfstep.integrations import trl as halfstep
from tests.integrations.compare import weights
from tests.support import ranks
from tests.trl.runs import NO_SKIPS, against_stock, assert_resumes, build, decoder, lora, saved

SYNCS = {"sync_ref_model": True, "ref_model_sync_steps": 1}
LOADS = """
import sys, torch, transformers
for folder in sys.argv[1:]:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    torch.save(model(torch.arange(2, 8)[None]).logits, f"{folder}/logits.pt")
assert not any(name.startswith(("halfstep", "trl")) for name in sys.modules)
"""


@pytest.mark.parametrize(
    ("task", "keywords", "arguments"),
    [
        ("SFT", {}, {"bf16": True}),
        ("SFT", {"peft_config": lora(lora_dropout=0.2)}, {"fp16": True}),
        ("SFT", {"opt_level": "O2", **NO_SKIPS}, {"fp16": True, "packing": True}),
        ("DPO", {}, {"bf16": True, "precompute_ref_log_probs": True}),
        ("DPO", {"peft_config": lora()}, {"bf16": True}),
        ("DPO", {"opt_level": "O2"}, {"bf16": True, **SYNCS}),
    ],
)
def test_a_run_resumes_bit_for_bit(task, keywords, arguments, tmp_path):
    assert_resumes(task, decoder, tmp_path, keywords, **arguments)


def test_a_16_bit_policy_resumes_beside_its_reference(tmp_path):
    """Resuming widens the policy before the run starts, and the reference must still match it."""
    assert_resumes("DPO", lambda: decoder().bfloat16(), tmp_path, {"opt_level": "O1"}, bf16=True)


def test_saved_models_load_without_halfstep(tmp_path):
    name, expected = saved(tmp_path / "base"), {}
    for task, keywords in [("SFT", {"peft_config": lora()}), ("DPO", {"opt_level": "O2"})]:
        trainer = build(halfstep, task, name, tmp_path / task, None, keywords, bf16=True)
        trainer.train()
        trainer.save_model()
        expected[tmp_path / task] = trainer.model.eval()(torch.arange(2, 8)[None]).logits
    subprocess.run([sys.executable, "-c", LOADS, *expected], check=True)
    for folder, logits in expected.items():
        assert_close(torch.load(folder / "logits.pt"), logits)


def on_a_rank(backend, folder):
    rank = str(torch.distributed.get_rank())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    runs = [
        ("SFT", {}, {"eval_strategy": "steps", "eval_steps": 2}),
        ("SFT", {"peft_config": lora()}, {"loss_type": "dft"}),
        ("DPO", {}, {}),
        ("DPO", {"peft_config": lora()}, {}),
    ]
    results = []
    for task, keywords, arguments in runs:
        ours = against_stock(task, decoder, folder, None, keywords, ddp_backend="gloo", **arguments)
        assert ours.args.world_size == 2
        results.append(weights(ours.model))
    options = {"bf16": True, "ddp_backend": "gloo", **SYNCS}
    return [*results, assert_resumes("DPO", decoder, folder, {"opt_level": "O2"}, **options)]


def test_ddp_follows_the_stock_trainer_and_resumes(tmp_path, monkeypatch):
    monkeypatch.setattr(ranks, "_PRELOAD", ["halfstep.integrations.trl", "pytest"])
    assert_close(*ranks.run_ranks(2, "torch", on_a_rank, tmp_path), rtol=0, atol=0)

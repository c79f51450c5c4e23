"""fairseq's benchmark runs, and its product floor counts what a step multiplies."""

import json
import subprocess
import sys

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tools.benchmark.fairseq_works import WORKS, Recipe
from tools.packaging.link_tree import ROOT


def test_a_quick_run_fills_both_tables(tmp_path):
    script = ROOT / "tools/benchmark/fairseq_step.py"
    options = ["--quick", "--device=cpu", f"--output={tmp_path}"]
    result = subprocess.run([sys.executable, script, *options], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    report = json.loads((tmp_path / "fairseq.json").read_text())
    assert [row["name"] for row in report["rows"]] == [work.arch for work in WORKS]
    for row in report["rows"]:
        ours = row["contenders"]["native, bf16"]
        assert ours.keys() >= {"speedup", "over_floor", "gradient_error"}
        assert ours["padded_activations_share"] < ours["activations_share"] < 1
    for plain, ours in zip(report["host"][::2], report["host"][1::2], strict=True):
        assert plain["own_launches"] == 0 < ours["own_launches"]
        assert 2 * ours["launches"] < plain["launches"]


@pytest.mark.parametrize("work", WORKS, ids=lambda work: work.arch)
def test_the_floor_has_the_products_of_a_step_with_no_padding(work):
    recipe = Recipe(work, torch.device("cpu"), width=16, layers=2)
    sample = recipe.sample([5, 5], [3, 3])
    if not work.has_decoder:
        sample["target"] = sample["net_input"]["src_tokens"]  # every row is read
    criterion = recipe.task.build_criterion(recipe.cfg.criterion)
    with FlopCounterMode(display=False) as counter:
        criterion(recipe.model, sample)[0].backward()
    counts, rows = counter.get_flop_counts()["Global"], recipe.count_rows(sample)
    floor = sum(2 * rows[each.rows] * each.inputs * each.outputs for each in recipe.products())
    assert floor == counts[torch.ops.aten.mm] + counts[torch.ops.aten.addmm]

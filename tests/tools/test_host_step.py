"""What a step asks of the host. Counts only: nothing here depends on a clock."""

import json
import sys

import pytest
import torch

from tools.benchmark import host_step, host_timing
from tools.benchmark.__main__ import main


@pytest.mark.extended
def test_the_benchmark_reports_each_route_beside_stock(monkeypatch, tmp_path, capsys):
    arguments = ["host time", "--rounds=1", "--device=cpu", f"--output={tmp_path}"]
    monkeypatch.setattr(sys, "argv", ["benchmark.py", *arguments])
    main()
    rows = json.loads((tmp_path / "host_step.json").read_text())["rows"]
    assert [row["name"] for row in rows if row["own_launches"]] == list(host_step.ROUTES)
    stock, *ours = (row for row in rows if row["name"].startswith("BERT"))
    # Each of a layer's six linear modules takes three products. Ours joins three of them.
    assert (stock["own_launches"], stock["products"]) == (0, 3 * (12 * 6 + 2))
    assert all(row["own_launches"] > 100 and row["products"] == 3 * (12 * 4 + 2) for row in ours)
    assert "Planning 256 x 512" in capsys.readouterr().out
    assert torch.ones(1).is_cpu and "is_cuda" not in vars(torch.Tensor)


@pytest.mark.extended
@pytest.mark.parametrize(
    ("model", "products", "most_launches"),
    # An encoder's layer takes four linear layers, a decoder's seven, and the head one.
    [
        ("flan-t5", 3 * (8 * 11 + 1), 900),
        ("BART", 3 * (6 * 11 + 1), 550),
        ("whisper", 3 * (4 * 11 + 1), 400),
        ("ViT", 3 * (12 * 4 + 1), 420),
        ("SmolLM2-135M, 8", 3 * (30 * 4 + 1), 1000),
        # A frozen layer takes two products, and an adapter six. The first needs no input gradient.
        ("with LoRA", 2 * (30 * 4 + 1) + 6 * 30 * 7 - 4, 3000),
        ("GPT-2", 3 * (12 * 4 + 1), 420),
        # Attention on batched products takes two forward and five backward.
        ("MPNet-base, 32 x 128", 3 * (12 * 4 + 2) + 12 * 7, 650),
        # The positions take a linear layer, and their terms a product forward and three backward.
        ("DeBERTa-v3-base, 32 x 16", 3 * (12 * 5 + 2) + 12 * 4, 650),
    ],
)
def test_another_family_s_step_runs_on_fused_layers(model, products, most_launches):
    (route,) = (name for name in host_step.ROUTES if model in name)
    with host_step.contenders([route], torch.float16) as made:
        work = host_timing.count_work(made[route])
    assert work["own_launches"] > 100 and work["products"] == products
    assert work["launches"] <= most_launches


@pytest.mark.parametrize("route", [name for name in host_step.ROUTES if "BERT-" in name])
def test_a_bert_step_makes_at_most_10_000_calls(route):
    with host_step.contenders([route], torch.float16) as made:
        work = host_timing.count_work(made[route])
    assert work["own_launches"] > 100 and work["products"] == 150
    assert work["calls"] <= 10_000

"""The benchmark at tiny sizes. Nothing here depends on how long anything takes."""

import json
import math
import sys
import types

import pytest
import torch

from tools.benchmark import models, peers
from tools.benchmark.__main__ import main
from tools.benchmark.batches import batch_of, cola, log_normal
from tools.benchmark.case import Case, Contender, Setup
from tools.benchmark.floor import count_rows, needed_products
from tools.benchmark.runner import WrongResultError, run_case
from tools.benchmark.whole_steps import Work

pytestmark = pytest.mark.extended

SETUP = Setup(torch.device("cpu"), torch.float16, quick=True, rounds=2)


@pytest.fixture
def run(monkeypatch, tmp_path):
    def run(*arguments):
        options = ["--quick", "--rounds=2", "--device=cpu", f"--output={tmp_path}"]
        monkeypatch.setattr(sys, "argv", ["benchmark.py", *options, *arguments])
        main()

    return run


def test_every_case_agrees_with_its_reference_and_is_charted(run, tmp_path):
    run("--contender=native", "--contender=torch path", "--contender=eager")
    rows = json.loads((tmp_path / "benchmark.json").read_text())["rows"]
    names = {"layer norm", "cross-entropy", "O2 step", "step of ModernBERT-base"}
    names |= {"compact O2 step", "SGD at O2", "LAMB at O2"}
    ours = {row["name"]: row["contenders"].get("native") for row in rows}
    assert ours.keys() >= names
    compact, full = (ours[name]["bytes_a_parameter"] for name in ("compact O2 step", "O2 step"))
    assert compact < full == pytest.approx(16, abs=0.1)
    for row in rows:
        assert all("peak_mb" in entry for entry in row["contenders"].values()), row
        if row.get("fastest_peer"):
            assert row["contenders"]["native"]["agrees"]
            assert row["contenders"]["native"]["speedup"].keys() == {"eager"}
    assert (tmp_path / "benchmark.png").read_bytes().startswith(b"\x89PNG")


def test_a_step_is_set_against_its_floor_and_autocast_s_activations(run, tmp_path):
    run("XLM-R", "scaling of a BERT")
    step, small, large = json.loads((tmp_path / "benchmark.json").read_text())["rows"]
    ours, autocast, floor = map(step["contenders"].get, ("native", "autocast", "product floor"))
    assert ours["over_floor"] == pytest.approx(ours["median_ms"] / floor["median_ms"])
    assert ours["share_of_autocast"] == ours["activations_mb"] / autocast["activations_mb"]
    assert "growth" not in small["contenders"]["native"]
    assert large["contenders"]["native"]["growth"]["tokens"] == 10


def test_the_batches_are_about_half_padding():
    for batches, mean in ((log_normal(32, 16), 16 * math.exp(0.45**2 / 2)), (cola(32), 11.6)):
        assert torch.cat(batches).float().mean() == pytest.approx(mean, rel=0.07)
        shares = [lengths.float().mean() / lengths.max() for lengths in batches]
        assert 0.35 < shares[1] < shares[0] < shares[2] < 0.6


WIDTH, INNER, WORDS, REAL, RANK = 64, 96, 101, 30, 8
QKV, REST = 3 * WIDTH * WIDTH, WIDTH * (WIDTH + 2 * INNER)
POOLER, CLASSIFIER, ADAPTER = WIDTH * WIDTH, 2 * WIDTH, RANK * WIDTH
LAYERS = REAL * (2 * QKV + REST)  # all but what follows the last attention
MULTIPLICATIONS = {
    "BERT": lambda read: 3 * (LAYERS + read * (REST + POOLER + CLASSIFIER)),
    "BERT_MLM": lambda read: 3 * (LAYERS + read * (REST + WIDTH * WIDTH + WIDTH * WORDS)),
    # Frozen layers take two products. In the first layer, nothing needs the input's gradient.
    "BERT_LORA": lambda read: (
        2 * (LAYERS + read * (REST + POOLER))
        + 3 * (read * CLASSIFIER + REAL * 8 * ADAPTER)
        - REAL * (QKV + 2 * ADAPTER)
    ),
    # Its MLP is gated, and it pools the mean of all tokens.
    "MODERNBERT": lambda read: (
        3 * (2 * REAL * (QKV + REST + WIDTH * INNER) + read * (POOLER + CLASSIFIER))
    ),
}


@pytest.mark.parametrize("name", MULTIPLICATIONS)
def test_the_floor_has_only_the_products_that_are_needed(name):
    sizes = dict(hidden_size=WIDTH, intermediate_size=INNER, vocab_size=WORDS, pad_token_id=0)
    kind = getattr(models, name).with_config(**sizes, num_hidden_layers=2, num_attention_heads=1)
    model, batch = kind.build(), batch_of(torch.tensor([17, 4, 9]), kind.configuration(), kind.head)
    rows = count_rows(batch, model.config)
    total = sum(rows[p.rows] * p.inputs * p.outputs for p in needed_products(model, batch))
    assert total == MULTIPLICATIONS[name]((batch["labels"] != -100).sum())


SOURCE, TARGET, CLIP, BINS = 30, 12, 10, 5
# Of cross-attention, the keys and values are on the source, and the rest is on the target.
LINEARS = QKV + REST
SEQ2SEQ = {
    "BART": 2 * (SOURCE + TARGET) * (LINEARS + 2 * WIDTH**2),
    "FLAN_T5": 2 * (SOURCE + TARGET) * (LINEARS + 2 * WIDTH**2 + WIDTH * INNER),
    # Three clips make 30 rows too. The first convolution takes two products, on twice as many.
    "WHISPER": 2 * (SOURCE + TARGET) * (LINEARS + 2 * WIDTH**2 + 2 * CLIP * WIDTH)
    + SOURCE * (3 * WIDTH**2 + 4 * BINS * WIDTH),
}


@pytest.mark.parametrize("name", SEQ2SEQ)
def test_an_encoder_decoder_s_floor_has_each_side_s_real_rows(name):
    sizes = dict(width=WIDTH, inner=INNER, words=WORDS, audio_positions=CLIP, audio_bins=BINS)
    kind = getattr(models, name).resized(**sizes, layers=2)
    lengths = torch.tensor([[17, 2], [4, 7], [9, 3]])
    model, batch = kind.build(), batch_of(lengths, kind.configuration(), kind.head)
    rows = count_rows(batch, model.config)
    total = sum(rows[p.rows] * p.inputs * p.outputs for p in needed_products(model, batch))
    assert total == 3 * (SEQ2SEQ[name] + TARGET * WIDTH * WORDS)


@pytest.mark.parametrize(("name", "gated"), [("SMOLLM2", WIDTH * INNER), ("GPT2", 0)])
def test_a_decoder_s_floor_has_its_head_on_the_labelled_rows(name, gated):
    kind = getattr(models, name).resized(width=WIDTH, inner=INNER, words=WORDS, layers=2)
    model, batch = kind.build(), batch_of(torch.tensor([17, 4, 9]), kind.configuration(), kind.head)
    rows = count_rows(batch, model.config)
    total = sum(rows[p.rows] * p.inputs * p.outputs for p in needed_products(model, batch))
    assert total == 3 * (LAYERS + REAL * gated + (9 + 2 + 5) * (REST + gated + WIDTH * WORDS))


def test_liger_s_patches_reach_only_its_own_steps(monkeypatch):
    from transformers.models.llama import modeling_llama

    rotate, calls = modeling_llama.apply_rotary_pos_emb, []

    def apply(model):
        modeling_llama.apply_rotary_pos_emb = lambda *args: calls.append(1) or rotate(*args)

    liger = types.SimpleNamespace(apply_liger_kernel_to_llama=apply)
    monkeypatch.setattr(peers, "_find", lambda *_: liger)
    gpu, work = torch.device("cuda"), Work(SETUP, models.SMOLLM2_LORA, log_normal(8, 64))
    assert not peers.liger_for("gpt2", gpu) and not peers.liger_for("llama", SETUP.device)
    patched = work.plain(patch=peers.liger_for("llama", gpu))
    work.plain().run()
    assert not calls
    patched.run()
    assert len(calls) == 2 and modeling_llama.apply_rotary_pos_emb is rotate


def test_the_launch_plans_are_counted(run, tmp_path):
    run("--plans")
    rows = {row["name"]: row for row in json.loads((tmp_path / "plans.json").read_text())["rows"]}
    assert (rows["layer norm"]["launches"], rows["layer norm"]["torch_launches"]) == (3, 0)
    of_amp = {"scaled_norms", "add_tile_sums", "decide", "move_scale"}
    assert rows["O2 step"]["occupancy"].keys() == {*of_amp, "advance", "update"}


def giving(value):
    return lambda: Contender(lambda: torch.empty(250_000), lambda: [torch.tensor([1.0, value])])


@pytest.mark.parametrize("wrong", [2.1, torch.nan])
def test_a_wrong_result_stops_ours_and_marks_a_peers(wrong):
    with pytest.raises(WrongResultError):
        run_case(Case("op", "2", {"torch path": giving(wrong)}, giving(2.0)), SETUP)
    case = Case("op", "2", {"torch path": giving(2.0), "eager": giving(wrong)}, giving(2.0))
    ours, peer = run_case(case, SETUP)["contenders"].values()
    assert (ours["agrees"], peer["agrees"], ours["peak_mb"]) == (True, False, 1.0)

import re
import shutil
import subprocess
import sys

import pytest
import torch
import transformers

from tests.support.backends import AVAILABLE, use_backend

KERNELS = (
    *("normalization/forward", "normalization/backward", "xentropy/forward", "xentropy/backward"),
    *("amp/scaled_norms", "optimizers/adam"),
)


def test_it_learns_and_saves_an_fp32_model_that_opens(example):
    before, after = example.run("--steps", 40)
    assert after < 0.95 * before
    assert "fused: bert: " in example.printed.out
    assert "40/40" in example.printed.err
    assert torch.load(example.folder / "out/checkpoint.pt")["run"]["opt_level"] == "O1"
    weight = example.weights()["bert.encoder.layer.0.output.dense.weight"]
    assert weight.dtype == torch.float32
    assert not torch.equal(weight, weight.half().float())
    assert transformers.AutoTokenizer.from_pretrained(example.folder / "out").mask_token
    reopened, _ = example.run("--steps", 1, "--model", example.folder / "out", output="again")
    assert reopened == pytest.approx(after, rel=1e-3)


@pytest.mark.extended
def test_mixed_precision_ends_where_fp32_does(example):
    _, expected = example.run("--steps", 20, "--opt-level", "O0")
    for options in ([], ["--opt-level", "O2"], ["--dtype", "bf16"]):
        assert example.run("--steps", 20, *options)[1] == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("name", [name for name in AVAILABLE if name != "torch"])
def test_the_kernels_track_the_pytorch_path(example, name):
    def losses():
        held_out = example.run("--steps", 6, "--log-every", 1)
        shown = re.findall(r"loss=([\d.]+)", example.printed.err)
        return [*held_out, *map(float, dict.fromkeys(shown))]

    with use_backend("torch"):
        expected = losses()
    with use_backend(name) as backend:
        assert losses() == pytest.approx(expected, rel=0.01)
    assert len(expected) == 8
    backend.assert_ran(*KERNELS)


@pytest.mark.extended
def test_it_classifies_colas_layout(example):
    before, after = example.run("--cola", example.inputs, "--epochs", 3)
    assert after < before / 2
    assert "75/75" in example.printed.err
    assert float(re.findall(r"Matthews correlation (\S+)", example.printed.out)[-1]) > 0.9
    classifier = transformers.AutoModelForSequenceClassification
    _, notes = classifier.from_pretrained(example.folder / "out", output_loading_info=True)
    assert not notes["missing_keys"]


@pytest.mark.extended
def test_it_classifies_a_table_and_a_pipeline_answers_with_the_labels(example):
    # With larger weights, the first word reaches [CLS] from the start.
    model = shutil.copytree(example.inputs / "bert", example.folder / "bert")
    torch.manual_seed(0)
    config = transformers.BertConfig.from_pretrained(model, initializer_range=0.2)
    transformers.BertModel(config).save_pretrained(model)
    quick = ["--model", model, "--length", 3, "--batch-size", 32]
    example.run("--labelled", example.inputs / "labelled.csv", "--steps", 20, *quick)
    assert re.search(r"3 classes: art .+, sport .+, world news", example.printed.out)
    before, after = map(float, re.findall(r"accuracy (\S+)", example.printed.out))
    assert before < after == 1
    classify = transformers.pipeline("text-classification", str(example.folder / "out"))
    answers = [answer["label"] for answer in classify(["w0", "w1", "w2"])]
    assert answers == ["sport", "art", "world news"]


@pytest.mark.extended
def test_it_runs_under_torchrun(example):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        command = [sys.executable, *launcher, *example.arguments("--steps", 40)]
        process = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert process.returncode == 0, process.stderr
    before, after = example.losses(process.stdout)  # from one rank only
    assert after < 0.95 * before
    assert torch.load(example.folder / "out/checkpoint.pt")["run"]["processes"] == 2


@pytest.mark.extended
def test_compact_state_learns_as_full_state_does(example):
    full = example.run("--steps", 30, output="full")
    assert example.run("--steps", 30, "--compact") == pytest.approx(full, rel=0.005)
    saved = torch.load(example.folder / "out/checkpoint.pt")["trainer"]["optimizer"]["state"]
    assert any("remainder" in state for state in saved.values())

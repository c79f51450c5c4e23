"""A run that goes wrong says so, exits with an error, and leaves the last good files alone."""

import resource
import shutil

import pytest
import torch
import transformers

from halfstep.amp import MixedPrecision


@pytest.fixture
def saved(example):
    example.run("--steps", 2, "--opt-level", "O0")
    return example.files()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--lr", 1e9, "--steps", 4], "is not finite after 4 steps"),
        (["--lr", 1e9, "--steps", 6, "--save-every", 4], "is not finite after 4 steps"),
        (["--lr", 1e15, "--steps", 1, "--opt-level", "O0"], "held-out loss is nan after"),
        (["--lr", 1e15, "--steps", 60, "--opt-level", "O0"], "the run diverged"),
    ],
)
def test_a_run_that_ends_in_nan_saves_nothing(example, saved, options, message):
    with pytest.raises(SystemExit, match=f"{message}.* no model was saved"):
        example.run(*options)
    assert example.files() == saved


def test_a_model_that_overflows_from_the_start_is_not_trained(example):
    folder = shutil.copytree(example.inputs / "bert", example.folder / "large")
    model = transformers.BertForMaskedLM.from_pretrained(folder)
    torch.nn.init.constant_(model.bert.embeddings.LayerNorm.weight, 6e4)
    model.save_pretrained(folder)
    with pytest.raises(SystemExit, match=r"held-out loss is nan before.*--dtype bf16"):
        example.run("--model", folder)


@pytest.mark.parametrize(
    ("bad", "report"),
    [(0, "\nskipped 0 of 4 steps\n"), (1, "\nskipped 1 of 4 steps, whose"), (3, "warning: skip")],
)
def test_skipped_steps_are_counted(example, monkeypatch, bad, report):
    backward, factors = MixedPrecision.backward, iter([torch.inf] * bad + [1] * 4)
    monkeypatch.setattr(MixedPrecision, "backward", lambda mp, x: backward(mp, x * next(factors)))
    example.run("--steps", 4, "--log-every", 1, "--dtype", "bf16")
    assert report in example.printed.out
    assert f"skipped={bad}" in example.printed.err


@pytest.mark.parametrize(
    ("owner", "name", "what"),
    [
        (torch, "save", "checkpoint"),
        (transformers.PreTrainedModel, "save_pretrained", "model"),
        (transformers.PreTrainedTokenizerBase, "save_pretrained", "model"),
    ],
)
def test_a_failed_write_is_explained_and_leaves_nothing(example, saved, owner, name, what):
    write, limits = getattr(owner, name), resource.getrlimit(resource.RLIMIT_FSIZE)

    def write_with_no_room(*args, **kwargs):
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
        try:
            write(*args, **kwargs)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, write_with_no_room)
        with pytest.raises(SystemExit, match=f"cannot write the {what} in .*out: .*File too large"):
            example.run("--steps", 3)
    changed = {name for name, _ in example.files().items() ^ saved.items()}
    assert changed == ({"checkpoint.pt"} if what == "model" else set())
    if what == "model":
        example.run("--steps", 3, "--resume")
        assert "after 3 steps" in example.printed.out
        assert example.files()["model.safetensors"] != saved["model.safetensors"]

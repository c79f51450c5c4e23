import gzip
import shutil
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
import transformers

# Runs the script again and again in forks, which spares each the imports. Each is killed at the
# next of the given moments: a function's nth call, after `torch.save` has written half its file.
KILLER = """
import os, runpy, signal, sys, pathlib, torch, transformers
from transformers import AutoTokenizer, BertForMaskedLM
from halfstep.amp import MixedPrecision

MOMENTS = [
    (MixedPrecision, "step", 2),
    (torch, "save", 1),
    (torch, "save", 2),
    (MixedPrecision, "step", 4),
    (pathlib.Path, "replace", 1),
    (MixedPrecision, "load_state_dict", 1),
    (MixedPrecision, "fp32_model", 1),
    (pathlib.Path, "replace", 2),
]

def kill_at(owner, name, count):
    original, calls = getattr(owner, name), []
    def call(*args, **kwargs):
        calls.append(1)
        if len(calls) < count:
            return original(*args, **kwargs)
        if name == "save":
            original(*args, **kwargs)
            args[1].truncate(args[1].tell() // 2)
        os.kill(os.getpid(), signal.SIGKILL)
    setattr(owner, name, call)

sys.argv = sys.argv[1:]
sys.path.insert(0, os.path.dirname(sys.argv[0]))
for moment in MOMENTS:
    if (child := os.fork()) == 0:
        kill_at(*moment)
        runpy.run_path(sys.argv[0], run_name="__main__")
        os._exit(0)
    print("exit", os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


@pytest.mark.extended
def test_killed_again_and_again_it_ends_with_an_unbroken_runs_weights(example, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", str(torch.get_num_threads()))
    options = ("--steps", 14, "--save-every", 3, "--resume")
    command = [sys.executable, "-c", KILLER, *example.arguments(*options, output="killed")]
    process = subprocess.run(command, capture_output=True, text=True, timeout=600)
    exits = [line for line in process.stdout.splitlines() if line.startswith("exit")]
    assert exits == [f"exit {-signal.SIGKILL}"] * 8, process.stderr
    assert "after 6 steps" in process.stdout

    example.run(*options, output="killed")
    example.run("--steps", 14, output="unbroken")
    killed, unbroken = example.weights("killed"), example.weights("unbroken")
    assert all(torch.equal(killed[key], unbroken[key]) for key in unbroken)
    assert not (example.folder / "killed/.partial").exists()


@pytest.fixture
def unfinished(example):
    example.run("--steps", 2)
    path = example.folder / "out/checkpoint.pt"
    torch.save(torch.load(path) | {"done": 1}, path)
    return path


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "unfinished run, at step 1 of 2; add --resume"),
        (["--resume", "--batch-size", 4], "its batch_size is 8, not 4"),
        (["--resume", "--opt-level", "O2"], "its opt_level is O1, not O2"),
    ],
)
def test_an_unfinished_run_is_neither_overwritten_nor_changed(
    example, unfinished, options, message
):
    saved = unfinished.read_bytes()
    with pytest.raises(SystemExit, match=message):
        example.run("--steps", 2, *options)
    assert unfinished.read_bytes() == saved


def test_a_file_that_is_no_checkpoint_is_named_and_kept(example):
    path = example.folder / "out/checkpoint.pt"
    path.parent.mkdir()
    path.write_text("mine")
    with pytest.raises(SystemExit, match=r"checkpoint\.pt is not a checkpoint"):
        example.run("--steps", 2, "--resume")
    assert path.read_text() == "mine"


@pytest.mark.parametrize("damage", ["zeroed", "one bit", "cut short"])
def test_a_damaged_checkpoint_is_refused_and_kept(example, unfinished, damage):
    with zipfile.ZipFile(unfinished) as archive:
        tensors = [entry for entry in archive.infolist() if "/data/" in entry.filename]
    inside = max(tensors, key=lambda entry: entry.file_size).header_offset + 1000
    contents = bytearray(unfinished.read_bytes())
    if damage == "zeroed":
        contents[inside : inside + 4096] = bytes(4096)
    elif damage == "one bit":
        contents[inside] ^= 1
    else:
        del contents[inside:]
    unfinished.write_bytes(contents)
    with pytest.raises(SystemExit, match=r"checkpoint\.pt .* is damaged"):
        example.run("--steps", 2, "--resume")
    assert unfinished.read_bytes() == contents


def test_other_labels_do_not_resume(example):
    table, original = example.folder / "table.csv", (example.inputs / "labelled.csv").read_text()
    table.write_text(original)
    example.run("--labelled", table, "--steps", 1)
    table.write_text(original.replace(",art", ",weather"))
    with pytest.raises(SystemExit, match="its data is"):
        example.run("--labelled", table, "--steps", 1, "--resume")


# The commit in each name wrote it at step 20 of 40, and went on to print these held-out losses.
@pytest.mark.extended
@pytest.mark.parametrize(
    ("name", "losses"),
    [
        ("145c38e_text_O0", [4.3946, 4.3278]),
        ("145c38e_cola_O0", [0.6955, 0.6707]),
        ("145c38e_text_O2", [4.4267, 4.3357]),
        ("0831931_labelled_O2", [1.1025, 1.0996]),
        ("0831931_scores_O2", [2.0801, 2.082]),
    ],
)
def test_a_checkpoint_of_an_earlier_release_resumes(example, module, monkeypatch, name, losses):
    _, task, level = name.split("_")
    monkeypatch.chdir(example.folder)  # it holds the model's name
    monkeypatch.setattr(module("text"), "SMALLEST_SAMPLE", 1)  # that release took no sample
    monkeypatch.setattr(module("text"), "_BYTES_FOR_A_TOKEN", 1)
    shutil.copytree(example.inputs / "bert", "bert")
    config = transformers.BertConfig.from_pretrained("bert", hidden_size=8, intermediate_size=8)
    config.hidden_dropout_prob = config.attention_probs_dropout_prob = 0.0
    transformers.BertForMaskedLM(config).save_pretrained("bert")
    saved = Path(__file__).parent / f"fixtures/{name}.pt.gz"
    Path("out").mkdir()
    Path("out/checkpoint.pt").write_bytes(gzip.decompress(saved.read_bytes()))
    # It read these scores as classes, and left out the second text.
    rows = "".join(f"w{i % 8} w{i},w{i},{i % 8}.5\n" for i in range(80))
    Path("scores.csv").write_text(f"text,text_pair,label\n{rows}")
    data = {
        "text": [],
        "cola": ["--cola", example.inputs],
        "labelled": ["--labelled", example.inputs / "labelled.csv"],
        "scores": ["--labelled", "scores.csv"],
    }[task]
    options = [*data, "--model", "bert", "--steps", 40, "--batch-size", 4, "--lr", 0.02, "--resume"]
    options += ["--opt-level", level] if level != "O2" else []  # which was the default
    first, last = example.run(*options)
    assert "after 20 steps" in example.printed.out
    assert [first, last] == pytest.approx(losses, abs=2e-4 if level == "O0" else 3e-3)
    assert example.run(*options) == [last, last]  # and so does the one that it saves in turn

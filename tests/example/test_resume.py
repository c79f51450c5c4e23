import signal
import subprocess
import sys

import pytest
import torch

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
    (MixedPrecision, "fp32_state_dict", 1),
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
            os.truncate(args[1], os.path.getsize(args[1]) // 2)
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
        (["--resume", "--opt-level", "O1"], "its opt_level is O2, not O1"),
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

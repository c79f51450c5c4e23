"""What finetune_bert.py saves. A kill or a failed write at any moment leaves every file whole."""

import argparse
import contextlib
import os
import shutil
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from finetuning.data import Task
from finetuning.labels import CLASSES
from finetuning.lines import InputError
from halfstep.amp import MixedPrecision

# A run continues exactly only if these stay the same.
_BINDING_OPTIONS = ("model", "opt_level", "dtype", "batch_size", "length", "seed")


def save_pretrained(folder: Path, task: Task, mp: MixedPrecision) -> None:
    """Save the fp32 weights in the form that ``from_pretrained`` opens. This ends the run."""
    with _staged(folder, "the model") as staging, mp.fp32_model():
        if task.head:
            task.head.finish()
        task.model.save_pretrained(staging)
        task.tokenizer.save_pretrained(staging)


class Checkpoint:
    """``checkpoint.pt`` in the output folder: the model, the trainer and the step.

    Making one fills in the options that were left open, from the run that it resumes.
    """

    def __init__(self, options: argparse.Namespace) -> None:
        self.path: Path = options.output / "checkpoint.pt"
        self._saved = self._read(options.resume) if self.path.is_file() else None
        level = "O2" if options.compact else "O1"
        if self._saved is not None:
            level = self._saved["run"].get("opt_level", level)
            # Older runs read every table as classes of single texts.
            was = self._saved.get("reading", {"task": CLASSES, "pair_column": ""})
            vars(options).update({k: v for k, v in was.items() if getattr(options, k) is None})
        options.opt_level = options.opt_level or level
        self._reading = {"task": options.task, "pair_column": options.pair_column}
        self.run = {name: getattr(options, name) for name in _BINDING_OPTIONS}
        # A run that began on the whole of a large text must go on with it.
        self.may_sample: bool = self._saved is None or self._saved.get("may_sample", False)

    def _read(self, resuming: bool) -> dict[str, Any] | None:
        try:
            with zipfile.ZipFile(self.path) as archive:  # torch writes checksums, but reads none
                if damaged := archive.testzip():
                    raise ValueError(f"{damaged} fails its checksum")
            saved: dict[str, Any] = torch.load(self.path, map_location="cpu", weights_only=True)
            steps, done = int(saved["run"]["steps"]), int(saved["done"])
        except Exception as error:  # torch.load raises many kinds
            raise InputError(
                f"{self.path} is not a checkpoint of this script, or is damaged ({error}); "
                "restore it, delete it, or choose another --output"
            ) from error
        if done < steps and not resuming:
            raise InputError(
                f"{self.path} holds an unfinished run, at step {done} of {steps}; "
                "add --resume, choose another --output, or delete it"
            )
        return saved if resuming else None

    def start(self, run: dict[str, Any], model: nn.Module, mp: MixedPrecision) -> int:
        """Load the checkpoint if asked to, and return the steps that it has done."""
        self.run |= run
        _make_writable_folder(self.path.parent)  # now, not after the training
        saved, self._saved = self._saved, None
        if saved is None:
            return 0
        for name, value in self.run.items():
            if (was := saved["run"].get(name)) != value:
                raise InputError(f"cannot resume {self.path}: its {name} is {was}, not {value}")
        weights = saved["model"]
        if "version" not in saved:  # the first format held the model as a member named `bert`
            weights = {key.removeprefix("bert."): value for key, value in weights.items()}
        try:
            model.load_state_dict(weights)
            mp.load_state_dict(saved["trainer"])
        except (RuntimeError, ValueError) as error:
            raise InputError(f"cannot resume {self.path} with this model: {error}") from error
        return int(saved["done"])

    def save(self, done: int, model: nn.Module, mp: MixedPrecision) -> None:
        state = {"version": 2, "run": self.run, "done": done, "may_sample": self.may_sample}
        state |= {"model": model.state_dict(), "trainer": mp.state_dict(), "reading": self._reading}
        with (
            _staged(self.path.parent, "the checkpoint") as staging,
            (staging / self.path.name).open("wb") as file,  # given a path, torch hides the OSError
        ):
            torch.save(state, file)


def _make_writable_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the folder {folder}: {error.strerror}") from error
    if not os.access(folder, os.W_OK):
        raise InputError(f"cannot write in {folder}")


@contextlib.contextmanager
def _staged(folder: Path, what: str) -> Iterator[Path]:
    """A folder to write in. Its files replace those of ``folder`` once all are on the disk."""
    staging = folder / ".partial"
    shutil.rmtree(staging, ignore_errors=True)  # what a killed run left
    try:
        staging.mkdir()
        yield staging
        files = sorted(file for file in staging.rglob("*") if file.is_file())
        targets = [folder / file.relative_to(staging) for file in files]
        for file, target in zip(files, targets, strict=True):
            if target.is_dir():
                raise IsADirectoryError(f"{target} is a folder")
            target.parent.mkdir(exist_ok=True)
            with file.open("r+b") as written:
                os.fsync(written.fileno())
        for file, target in zip(files, targets, strict=True):
            file.replace(target)
    except Exception as error:  # torch, safetensors and tokenizers each raise their own kinds
        raise InputError(
            f"cannot write {what} in {folder}: {_reason(error)}. "
            "Once that is put right, --resume goes on from the last checkpoint"
        ) from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _reason(error: BaseException) -> str:
    """The system's own words, if they are anywhere in the chain of errors."""
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, OSError) and cause.strerror:
            return cause.strerror
        cause = cause.__context__
    return str(error)

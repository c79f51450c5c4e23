"""What finetune_bert.py loads and saves. A kill at any moment leaves every file whole."""

import argparse
import os
import shutil
from pathlib import Path
from typing import Any

import torch
import transformers
from bert_data import InputError
from torch import Tensor, nn

from halfstep.amp import MixedPrecision

# A run continues exactly only if these stay the same.
_BINDING_OPTIONS = ("model", "opt_level", "dtype", "batch_size", "length", "seed")


def load_pretrained(options: argparse.Namespace) -> tuple[Any, Any]:
    """The tokenizer and an fp32 model with the task's head."""
    name = options.model
    try:
        config = transformers.AutoConfig.from_pretrained(name)
        if config.model_type != "bert":
            raise ValueError(f"it is a {config.model_type}, not a BERT")
        if options.length > config.max_position_embeddings:
            raise ValueError(f"it takes a --length of at most {config.max_position_embeddings}")
        head = "BertForSequenceClassification" if options.cola else "BertForMaskedLM"
        # On a GPU, transformers would otherwise download kernels, and fail where it cannot.
        load = getattr(transformers, head).from_pretrained
        bert = load(name, dtype=torch.float32, use_kernels=False)
        return transformers.AutoTokenizer.from_pretrained(name), bert
    except (OSError, ValueError) as error:
        raise InputError(f"cannot use the model {name}: {error}") from error


def save_pretrained(folder: Path, tokenizer: Any, bert: Any, weights: dict[str, Tensor]) -> None:
    """Save the fp32 master weights in the form that ``from_pretrained`` opens."""
    bert.float().load_state_dict(weights)
    staging = folder / ".partial"
    shutil.rmtree(staging, ignore_errors=True)
    bert.save_pretrained(staging)
    tokenizer.save_pretrained(staging)
    for file in list(staging.iterdir()):
        _publish(file, folder / file.name)
    staging.rmdir()


class Checkpoint:
    """``checkpoint.pt`` in the output folder: the model, the trainer and the step."""

    def __init__(
        self, options: argparse.Namespace, run: dict[str, Any], model: nn.Module, mp: MixedPrecision
    ) -> None:
        self.path: Path = options.output / "checkpoint.pt"
        self.run = {name: getattr(options, name) for name in _BINDING_OPTIONS} | run
        self.resuming, self.model, self.mp = options.resume, model, mp
        try:  # now, not after the training
            options.output.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(
                f"cannot make the folder {options.output}: {error.strerror}"
            ) from error
        if not os.access(options.output, os.W_OK):
            raise InputError(f"cannot write in {options.output}")

    def save(self, done: int) -> None:
        state = {"model": self.model.state_dict(), "trainer": self.mp.state_dict()}
        partial = self.path.with_suffix(".partial")
        torch.save({"run": self.run, "done": done, **state}, partial)
        _publish(partial, self.path)

    def resume(self) -> int:
        """Load the checkpoint if asked to, and return the steps that it has done."""
        if not self.path.exists():
            return 0
        try:
            saved = torch.load(self.path, map_location="cpu", weights_only=True)
            run, done = saved["run"], int(saved["done"])
        except Exception as error:  # torch.load raises many kinds
            raise InputError(f"{self.path} is not a checkpoint of this script: {error}") from error
        if not self.resuming:
            if done < run["steps"]:
                raise InputError(
                    f"{self.path} holds an unfinished run, at step {done} of {run['steps']}; "
                    "add --resume, choose another --output, or delete it"
                )
            return 0
        for name, value in self.run.items():
            if run[name] != value:
                raise InputError(
                    f"cannot resume {self.path}: its {name} is {run[name]}, not {value}"
                )
        self.model.load_state_dict(saved["model"])
        self.mp.load_state_dict(saved["trainer"])
        return done


def _publish(written: Path, path: Path) -> None:
    with written.open("r+b") as file:
        os.fsync(file.fileno())
    written.replace(path)

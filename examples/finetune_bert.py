"""Fine-tune a Hugging Face model in mixed precision, on a GPU or a laptop, alone or under torchrun.

The default is a small BERT, as a masked language model of the English text that ships with Python.
"""

import argparse
import contextlib
import io
import math
import os
import sys
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import nn
from tqdm import tqdm

from finetuning.batches import IGNORED, on_device
from finetuning.data import Task, load_task
from finetuning.lines import InputError
from finetuning.options import parse_options
from finetuning.saving import Checkpoint, save_pretrained
from halfstep.amp import DivergenceError, MixedPrecision
from halfstep.models import fuse, report
from halfstep.optimizers import FusedAdam

RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
NOT_SAVED = "no model was saved. Try a lower --lr, or --dtype bf16"


@torch.no_grad()
def evaluate(task: Task, when: str) -> float:
    """Print how well the model does, and return its loss. Stop the run if that is not finite."""
    model, total, count, logits, labels = task.model.eval(), 0.0, 0, [], []
    for batch in task.held_out.evaluation_batches():
        if targets := int((batch["labels"] != IGNORED).sum()):
            output = model(**on_device(batch, model.device))
            total, count = total + output.loss.item() * targets, count + targets
            if task.head:
                logits.append(output.logits.float().cpu())
                labels.append(batch["labels"])
    model.train()
    if not count:
        raise InputError("the held-out text has no token to predict that the tokenizer knows")
    if not math.isfinite(loss := total / count):
        raise InputError(f"the held-out loss is {loss} {when}; {NOT_SAVED}")
    measures = f", {task.head.measure(torch.cat(logits), torch.cat(labels))}" if task.head else ""
    print(f"held-out loss {when}: {loss:.4f}{measures}", flush=True)
    return loss


def check_weights(model: nn.Module, done: int, dtype: torch.dtype) -> None:
    """Each must fit the ``dtype`` that it is used in. Held-out text may never touch a bad one."""
    for name, weight in model.named_parameters():
        if not weight.to(dtype).isfinite().all():
            raise InputError(f"{name} is not finite after {done} steps; {NOT_SAVED}")


def train(options: argparse.Namespace, device: torch.device) -> None:
    checkpoint = Checkpoint(options)
    rows_a_step = options.batch_size * RANKS
    rows_needed = options.steps * rows_a_step if options.steps and checkpoint.may_sample else None
    torch.manual_seed(options.seed)
    task = load_task(options, rows_needed)
    model, training = task.model, task.training
    steps = options.steps or -(-options.epochs * len(training) // rows_a_step)
    peak_lr = options.lr or 0.04 / model.config.hidden_size

    fuse(model)
    print(report(model))
    model.to(device).train()
    groups: list[dict[str, Any]] = [
        {"params": [p for p in model.parameters() if p.dim() > 1], "weight_decay": 0.01},
        {"params": [p for p in model.parameters() if p.dim() <= 1]},
    ]
    optimizer = FusedAdam(groups, lr=peak_lr, compact=options.compact)
    mp = MixedPrecision(model, optimizer, options.opt_level, dtype=options.dtype, max_grad_norm=1.0)

    run = {"steps": steps, "lr": peak_lr, "processes": RANKS, "data": task.checksum}
    done = checkpoint.start(run, model, mp)
    replica = nn.parallel.DistributedDataParallel(model) if RANKS > 1 else model
    if RANK == 0:
        before = evaluate(task, f"after {done} steps" if done else "before")

    dtype = torch.float32 if options.opt_level == "O0" else options.dtype
    skipped = torch.zeros((), dtype=torch.long, device=device)
    with tqdm(range(done, steps), initial=done, total=steps, unit="step", disable=RANK > 0) as bar:
        for step in bar:
            # Data, dropout and learning rate follow from the step, so resuming needs nothing else.
            number = step * RANKS + RANK
            torch.manual_seed(hash((options.seed, number)))
            share = min(10 * (step + 1) / steps, (steps - step) / (0.9 * steps), 1)
            for group in optimizer.param_groups:  # warm up for a tenth of the run, then decay
                group["lr"] = peak_lr * share

            batch = on_device(training.training_batch(number, options.batch_size), device)
            loss = replica(**batch).loss
            mp.backward(loss)
            result = mp.step()
            skipped += result.skipped

            if step % options.log_every == 0:  # reading a value waits for the device
                scale = f"{result.loss_scale.item():g}"
                bar.set_postfix(loss=f"{loss.item():.4f}", scale=scale, skipped=int(skipped))
            if RANK == 0 and (step + 1) % options.save_every == 0 and step + 1 < steps:
                check_weights(model, step + 1, dtype)
                checkpoint.save(step + 1, model, mp)

    if RANK == 0:
        print(describe_skips(int(skipped), done, steps))
        check_weights(model, steps, dtype)
        if evaluate(task, "after") > before:
            print("warning: the held-out loss rose; try a lower --lr, or more data")
        checkpoint.save(steps, model, mp)
        save_pretrained(options.output, task, mp)
        print(f"saved the model in {options.output}")


def describe_skips(skipped: int, done: int, steps: int) -> str:
    line = f"skipped {skipped} of {steps - done} steps{' since resuming' if done else ''}"
    if not skipped:
        return line
    if 2 * skipped > steps - done:
        return f"warning: {line}, so it learnt little; try more --steps, or --dtype bf16"
    return f"{line}, whose gradients overflowed; in fp16 a few are normal"


def main() -> None:
    options = parse_options(__doc__)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a label may not exist in its encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if RANKS > 1:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        with contextlib.redirect_stdout(io.StringIO() if RANK else sys.stdout):  # one rank reports
            train(options, device)
    except InputError as error:
        sys.exit(f"error: {error}")
    except DivergenceError as error:
        sys.exit(f"error: the run diverged, and {NOT_SAVED}.\n{error}")
    finally:
        if RANKS > 1:
            dist.destroy_process_group()


if __name__ == "__main__":
    main()

"""Fine-tune a Hugging Face BERT in mixed precision, on a GPU or a laptop, alone or under torchrun.

The default is masked-LM on the English text that ships with Python.
"""

import argparse
import os
import sys
from typing import Any

import bert_files
import torch
import torch.distributed as dist
import transformers
from bert_data import IGNORED, Batch, Examples, InputError, load_cola, load_text
from bert_options import parse_options
from torch import Tensor, nn
from tqdm import tqdm

from halfstep.amp import MixedPrecision
from halfstep.normalization import fuse_norms
from halfstep.optimizers import FusedAdam
from halfstep.xentropy import cross_entropy, linear_cross_entropy

RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


class Task(nn.Module):
    """BERT with its loss inside forward, where MixedPrecision and DDP see it."""

    def __init__(self, bert: Any) -> None:
        super().__init__()
        self.bert = bert

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """Return the loss and, when classifying, the predicted classes."""
        tokens, attention_mask, labels = (tensor.to(self.bert.device) for tensor in batch)
        if labels.dim() == 1:
            logits = self.bert(tokens, attention_mask).logits
            return cross_entropy(logits, labels), logits.argmax(1)
        head = self.bert.cls.predictions
        hidden = head.transform(self.bert.bert(tokens, attention_mask).last_hidden_state)
        weight, bias = head.decoder.weight, head.decoder.bias
        return linear_cross_entropy(hidden, weight, labels, linear_bias=bias), None


@torch.no_grad()
def evaluate(task: Task, examples: Examples) -> str:
    task.eval()
    total, count, pairs = 0.0, 0, []
    for batch in examples.evaluation_batches():
        loss, predicted = task(batch)
        targets = int((batch.labels != IGNORED).sum())
        total, count = total + loss.item() * targets, count + targets
        if predicted is not None:
            pairs.append(torch.stack([predicted.cpu(), batch.labels]))
    task.train()
    report = f"{total / max(1, count):.4f}"
    if pairs:  # for two classes, Matthews' correlation is Pearson's
        report += f", Matthews correlation {torch.cat(pairs, 1).corrcoef()[0, 1].nan_to_num():.4f}"
    return report


def train(options: argparse.Namespace, device: torch.device) -> None:
    torch.manual_seed(options.seed)
    tokenizer, bert = bert_files.load_pretrained(options)
    if options.cola:
        training, held_out = load_cola(options.cola, tokenizer, options.length)
    else:
        training, held_out = load_text(options.text, tokenizer, options.length)
    steps = options.steps or -(-options.epochs * len(training) // (options.batch_size * RANKS))
    peak_lr = options.lr or 0.04 / bert.config.hidden_size

    task = fuse_norms(Task(bert)).to(device).train()
    groups: list[dict[str, Any]] = [
        {"params": [p for p in task.parameters() if p.dim() > 1], "weight_decay": 0.01},
        {"params": [p for p in task.parameters() if p.dim() <= 1]},
    ]
    optimizer = FusedAdam(groups, lr=peak_lr)
    mp = MixedPrecision(task, optimizer, options.opt_level, dtype=options.dtype, max_grad_norm=1.0)

    run = {"steps": steps, "lr": peak_lr, "processes": RANKS, "data": training.checksum()}
    checkpoint = bert_files.Checkpoint(options, run, task, mp)
    done = checkpoint.resume()
    model = nn.parallel.DistributedDataParallel(task) if RANKS > 1 else task
    if RANK == 0:
        when = f"after {done} steps" if done else "before"
        print(f"held-out loss {when}: {evaluate(task, held_out)}", flush=True)

    progress = tqdm(range(done, steps), initial=done, total=steps, unit="step", disable=RANK > 0)
    for step in progress:
        # Data, dropout and learning rate follow from the step, so resuming needs nothing else.
        number = step * RANKS + RANK
        torch.manual_seed(hash((options.seed, number)))
        for group in optimizer.param_groups:  # warm up for a tenth of the run, then decay
            group["lr"] = peak_lr * min(10 * (step + 1) / steps, (steps - step) / (0.9 * steps), 1)

        loss, _ = model(training.training_batch(number, options.batch_size))
        mp.backward(loss)
        result = mp.step()

        if step % options.log_every == 0:  # reading a value waits for the device
            progress.set_postfix(loss=f"{loss.item():.4f}", scale=f"{result.loss_scale.item():g}")
        if RANK == 0 and ((step + 1) % options.save_every == 0 or step + 1 == steps):
            checkpoint.save(step + 1)

    if RANK == 0:
        print(f"held-out loss after: {evaluate(task, held_out)}")
        weights = {key.removeprefix("bert."): value for key, value in mp.fp32_state_dict().items()}
        bert_files.save_pretrained(options.output, tokenizer, bert, weights)
        print(f"saved the model in {options.output}")


def main() -> None:
    options = parse_options(__doc__)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if RANKS > 1:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        train(options, device)
    except InputError as error:
        sys.exit(f"error: {error}")
    finally:
        if RANKS > 1:
            dist.destroy_process_group()


if __name__ == "__main__":
    main()

"""Runs of transformers' Trainer and of Lightning, at their default opt level.

Each function trains in a folder: up to a checkpoint, or from it if the folder holds one. The linear
models have exact gradients, so their results are the same at O1 and O2.
"""

import tempfile
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import IterableDataset

from halfstep.amp import LossScaler
from halfstep.optimizers import FusedAdam
from tests.compatibility import compact, fused_models, loops
from tests.compatibility.loops import AFTER, BEFORE

_CHECKPOINT = f"checkpoint-{len(BEFORE)}"


def written_by(train):
    """The checkpoint's files, but for the arguments: they hold paths, and resuming ignores them."""
    with tempfile.TemporaryDirectory() as folder:
        train(Path(folder))
        files = sorted(Path(folder, _CHECKPOINT).iterdir())
        return {file.name: file.read_bytes() for file in files if file.name != "training_args.bin"}


def resumed_by(train, files):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, _CHECKPOINT).mkdir()
        for name, data in files.items():
            Path(folder, _CHECKPOINT, name).write_bytes(data)
        return train(Path(folder))


class Batches(IterableDataset):
    def __init__(self, batch_at):
        self.batch_at = batch_at

    def __iter__(self):
        return map(self.batch_at, (*BEFORE, *AFTER))


class WithLoss(nn.Module):
    def __init__(self, layer, loss_of):
        super().__init__()
        self.layer, self.loss_of = layer, loss_of

    def forward(self, step):
        return {"loss": self.loss_of(self.layer, int(step))}


def linear(folder):
    model = WithLoss(nn.Linear(3, 2), _linear_loss)
    results = _train(folder, model, _numbered)
    return results | {"weights": nn.utils.parameters_to_vector(model.parameters()).detach()}


def compact_linear(folder):
    model = WithLoss(compact.layer(), compact.loss_of)
    results = _train(folder, model, _numbered, compact=True)
    return results | {"weights": model.layer.weight.detach()[compact.ROWS, ::4]}


def bert(folder):
    model = fused_models.build("BertForSequenceClassification")
    results = _train(folder, model, lambda step: fused_models.batch_for(model, step))
    with torch.no_grad():
        return results | {"logits": model.eval()(**fused_models.batch_for(model, 0)).logits}


def lightning(folder):
    from lightning import LightningModule, Trainer

    from halfstep.integrations.lightning import HalfstepPrecision

    class Module(LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(3, 2)

        def training_step(self, batch):
            return _linear_loss(self.layer, self.current_epoch)

        def configure_optimizers(self):
            return FusedAdam(self.parameters(), lr=0.05, weight_decay=0.1)

    path = folder / _CHECKPOINT / "last.ckpt"
    module, plugin = Module(), HalfstepPrecision(loss_scale=LossScaler(1024, growth_interval=2))
    trainer = Trainer(
        accelerator="cpu",
        plugins=[plugin],
        max_epochs=len(BEFORE + AFTER if path.exists() else BEFORE),
        gradient_clip_val=2.0,
        barebones=True,
    )
    trainer.fit(module, [torch.zeros(1)], ckpt_path=path if path.exists() else None)
    trainer.save_checkpoint(path)
    return {
        "loss_scale": torch.tensor(plugin.loss_scale),
        "skipped": torch.tensor(plugin.skipped_steps),
        "weights": nn.utils.parameters_to_vector(module.parameters()).detach(),
    }


def _linear_loss(layer, step):
    return loops.loss_of(layer, step, dtype=layer.weight.dtype)


def _numbered(step):
    return {"step": torch.tensor(step)}


def _train(folder, model, batch_at, **options):
    from transformers import TrainingArguments

    from halfstep.integrations.transformers import Trainer

    args = TrainingArguments(
        folder,
        fp16=True,
        use_cpu=True,
        learning_rate=0.05,
        adam_epsilon=0.1,
        weight_decay=0.1,
        max_steps=len(BEFORE + AFTER),
        save_steps=len(BEFORE),
        logging_steps=1,
        per_device_train_batch_size=1,
        remove_unused_columns=False,
        accelerator_config={"dispatch_batches": False},
        disable_tqdm=True,
        report_to=[],
    )
    scaler = LossScaler(1024, growth_interval=2)
    trainer = Trainer(
        model, args, lambda rows: rows[0], Batches(batch_at), loss_scale=scaler, **options
    )
    path = folder / _CHECKPOINT
    trainer.train(str(path) if path.exists() else None)
    logs = [entry for entry in trainer.state.log_history if "loss_scale" in entry]
    return {
        "loss_scale": torch.tensor([entry["loss_scale"] for entry in logs]),
        "skipped": torch.tensor([entry["skipped_steps"] for entry in logs]),
    }

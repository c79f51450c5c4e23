"""Losses and data for sentence-transformers' trainers, and a run beside the stock one."""

import functools

import pytest
import sentence_transformers as stock
import torch
from accelerate.state import AcceleratorState
from datasets import Dataset
from sentence_transformers.cross_encoder import losses as reranking
from sentence_transformers.sentence_transformer import losses
from torch import bfloat16, float16, float32, nn

from halfstep.integrations import sentence_transformers as halfstep
from halfstep.optimizers import FusedAdam
from tests.cross_package.clients.sentence_transformers_models import (
    WIDTH,
    embedder,
    forwards,
    texts,
)
from tests.integrations.compare import assert_moved_alike, weights
from tests.integrations.trainer_runs import ARGUMENTS, logged

BATCH, STEPS, ROWS = 8, 3, 32
OPTIONS = ARGUMENTS | {"max_steps": STEPS, "per_device_train_batch_size": BATCH, "warmup_steps": 0}
PAIRS = {"first": texts(ROWS), "second": texts(ROWS, seed=1)}
SCORES = [index % 5 / 4 for index in range(ROWS)]
SCORED = PAIRS | {"score": SCORES}
CLASSES = PAIRS | {"label": [index % 3 for index in range(ROWS)]}
TRIPLETS = PAIRS | {"third": texts(ROWS, seed=2)}
NO_SKIPS = {"loss_scale": 64.0}

ranking = losses.MultipleNegativesRankingLoss
cached = functools.partial(losses.CachedMultipleNegativesRankingLoss, mini_batch_size=6)


class ReadsPadding(losses.MultipleNegativesRankingLoss):
    def forward(self, columns, labels):
        return super().forward(columns, labels) + columns[0]["token_embeddings"][:, -1, 0].mean()


def softmax(model):
    return losses.SoftmaxLoss(model, WIDTH, 3)


def guided(kind, **options):
    """With no margin, a rounding would decide whether a repeated text counts as a negative."""
    options |= {"temperature": 0.1, "margin": 1e-3}
    return lambda model: kind(model, embedder(model.device, seed=1), **options)


def around(kind, inner, *options):
    return lambda model: kind(model, inner(model), *options)


LOSSES = {
    "ranking": (ranking, PAIRS),
    "triplets": (ranking, TRIPLETS),
    "cached": (cached, PAIRS),
    "cosent": (losses.CoSENTLoss, SCORED),
    "matryoshka": (around(losses.MatryoshkaLoss, ranking, [WIDTH, 4]), PAIRS),
    "cached matryoshka": (around(losses.MatryoshkaLoss, cached, [WIDTH, 4]), PAIRS),
    "adaptive": (around(losses.AdaptiveLayerLoss, ranking), PAIRS),
    "2d": (around(losses.Matryoshka2dLoss, losses.CoSENTLoss, [WIDTH, 4]), SCORED),
    "gist": (guided(losses.GISTEmbedLoss), PAIRS),
    "cached gist": (guided(losses.CachedGISTEmbedLoss, mini_batch_size=6), PAIRS),
    "softmax": (softmax, CLASSES),
}
RERANKING = {
    "binary": (reranking.BinaryCrossEntropyLoss, SCORED),
    "cached": (functools.partial(reranking.CachedMultipleNegativesRankingLoss), PAIRS),
}


def build(library, model, folder, loss=ranking, data=PAIRS, keywords=(), **arguments):
    if not torch.distributed.is_initialized():  # Accelerate keeps one setup for a process
        AcceleratorState._reset_state(reset_partial_state=True)
    name, on_cpu = type(model).__name__, model.device.type == "cpu"
    args = getattr(stock, f"{name}TrainingArguments")(
        str(folder), use_cpu=on_cpu, **OPTIONS | arguments
    )
    if isinstance(loss, dict):
        loss = {key: make(model) for key, make in loss.items()}
        data = {key: Dataset.from_dict(each) for key, each in data.items()}
    else:
        loss, data = loss(model), Dataset.from_dict(data)
    return getattr(library, f"{name}Trainer")(model, args, data, data, loss, **dict(keywords))


def trained_weights(trainer):
    """The model's, and the losses' own."""
    named = trainer.loss if isinstance(trainer.loss, dict) else {"loss": trainer.loss}
    own = {key: each.classifier for key, each in named.items() if hasattr(each, "classifier")}
    return weights(nn.ModuleDict({"model": trainer.model, **own}))


def against_stock(make, folder, *task, dtype=float32, keywords=(), kind=halfstep, **arguments):
    """Returns our trainer and its forwards, if its run follows the stock one in fp32."""
    shared = {name: value for name, value in dict(keywords).items() if name == "evaluator"}
    torch.manual_seed(0)
    theirs = build(stock, make(), folder / "stock", *task, keywords=shared, **arguments)
    start = trained_weights(theirs)
    theirs.train()
    torch.manual_seed(0)
    arguments |= {"fp16": dtype is float16, "bf16": dtype is bfloat16}
    keywords = (NO_SKIPS if dtype is float16 else {}) | dict(keywords)
    ours = build(kind, make(), folder / "ours", *task, keywords=keywords, **arguments)
    with forwards() as calls:
        ours.train()
    assert type(ours.optimizer.optimizer) is FusedAdam
    assert_moved_alike(trained_weights(ours), trained_weights(theirs), start, dtype)
    tolerance = 1e-4 if dtype is float32 else 20 * torch.finfo(dtype).eps
    keys = {key for entry in theirs.state.log_history for key in entry}
    for key in (key for key in keys if key.endswith(("loss", "grad_norm")) or "pearson" in key):
        assert logged(ours, key) == pytest.approx(logged(theirs, key), rel=tolerance), key
    return ours, calls

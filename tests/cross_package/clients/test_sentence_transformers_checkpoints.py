"""What the trainers for sentence-transformers save, and how they resume, also under DDP."""

import functools
import os

import pytest
import torch
from sentence_transformers.sentence_transformer import losses
from sentence_transformers.sentence_transformer.evaluation import EmbeddingSimilarityEvaluator
from torch import float16, nn
from torch.testing import assert_close

from halfstep.integrations import sentence_transformers as halfstep
from tests.cross_package.clients.sentence_transformers_models import (
    WIDTH,
    embedder,
    reranker,
    rows_in,
)
from tests.cross_package.clients.sentence_transformers_training import (
    CLASSES,
    LOSSES,
    NO_SKIPS,
    PAIRS,
    RERANKING,
    SCORES,
    STEPS,
    ReadsPadding,
    against_stock,
    build,
    ranking,
    softmax,
    trained_weights,
)
from tests.integrations.compare import weights
from tests.support.ranks import run_ranks


class Centred(losses.MultipleNegativesRankingLoss):
    def __init__(self, model):
        super().__init__(model)
        self.guide = nn.BatchNorm1d(WIDTH)

    def forward(self, columns, labels):
        vectors = [self.guide(self.model(each)["sentence_embedding"]) for each in columns]
        return self.compute_loss_from_embeddings(vectors, labels)


def test_a_checkpoint_of_only_the_model_has_the_losss_weights_and_buffers(tmp_path):
    saving = {"save_strategy": "steps", "save_steps": STEPS, "save_only_model": True}
    (trainer := build(halfstep, embedder(), tmp_path, Centred, **saving)).train()
    saved = torch.load((folder := tmp_path / f"checkpoint-{STEPS}") / "loss_weights.pt")
    assert_close(saved, dict(trainer.loss.guide.state_dict(prefix="loss.guide.")))
    assert {"loss_weights.pt", "loss_scale.pt"} <= trainer._checkpoint_push_skip_names(str(folder))


def assert_resumes(make, folder, *task, **arguments):
    arguments |= {"max_steps": 4, "save_strategy": "steps", "save_steps": 1, "fp16": True}
    whole = build(halfstep, make(dropout=0.1), folder, *task, **arguments)
    start = trained_weights(whole)
    whole.train()
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
    resumed = build(halfstep, make(dropout=0.1, seed=2), folder / "again", *task, **arguments)
    resumed.train(str(folder / "checkpoint-1"))
    assert_close(trained_weights(resumed), end := trained_weights(whole), rtol=0, atol=0)
    assert not all(torch.equal(end[name], start[name]) for name in end)
    return end


@pytest.mark.parametrize(
    ("name", "level"), [("ranking", "O1"), ("2d", "O1"), ("softmax", "O1"), ("softmax", "O2")]
)
def test_a_run_resumes_bit_for_bit(name, level, tmp_path):
    assert_resumes(embedder, tmp_path, *LOSSES[name], NO_SKIPS | {"opt_level": level})


def test_a_reranker_resumes_bit_for_bit(tmp_path):
    assert_resumes(reranker, tmp_path, *RERANKING["binary"], NO_SKIPS)


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_the_best_model_comes_with_the_weights_of_its_loss(level, tmp_path):
    options = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 1, "save_steps": 1}
    options |= {"metric_for_best_model": "loss", "greater_is_better": True, "fp16": True}
    task = softmax, CLASSES, NO_SKIPS | {"opt_level": level}
    trainer = build(halfstep, embedder(), tmp_path, *task, load_best_model_at_end=True, **options)
    trainer.train()
    assert trainer.state.best_global_step < STEPS
    assert trainer.evaluate()["eval_loss"] == trainer.state.best_metric


def test_a_checkpoint_of_another_loss_is_refused_before_anything_loads(tmp_path):
    saves = {"max_steps": 1, "save_strategy": "steps", "save_steps": 1}
    build(halfstep, embedder(), tmp_path, softmax, CLASSES, **saves).train()
    trainer = build(halfstep, embedder(), tmp_path, lambda m: losses.SoftmaxLoss(m, WIDTH, 2))
    before = trained_weights(trainer)
    with pytest.raises(ValueError, match="Resume with the same loss"):
        trainer.train(str(tmp_path / "checkpoint-1"))
    assert_close(trained_weights(trainer), before, rtol=0, atol=0)


def on_a_rank(backend, folder):
    rank = str(torch.distributed.get_rank())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    gathering = functools.partial(ranking, gather_across_devices=True)
    evaluator = EmbeddingSimilarityEvaluator(*PAIRS.values(), SCORES)
    evaluates = {"keywords": {"evaluator": evaluator}, "eval_strategy": "steps", "eval_steps": 2}
    runs = [
        (embedder, (gathering, PAIRS), evaluates),
        (embedder, LOSSES["matryoshka"], {}),
        (embedder, (ReadsPadding, PAIRS), {}),
        (embedder, LOSSES["cached"], {"dtype": float16}),
        (reranker, RERANKING["binary"], {"ddp_find_unused_parameters": False}),  # as stock needs
    ]
    results = []
    for make, task, options in runs:
        ours, calls = against_stock(make, folder, *task, ddp_backend="gloo", **options)
        assert ours.args.world_size == 2 and rows_in(calls) - {"all"}
        results.append(weights(ours.model))
    return [
        *results,
        assert_resumes(embedder, folder, ranking, PAIRS, NO_SKIPS, ddp_backend="gloo"),
    ]


def test_ddp_follows_the_stock_trainer_and_resumes(tmp_path):
    assert_close(*run_ranks(2, "torch", on_a_rank, tmp_path), rtol=0, atol=0)

"""halfstep's trainers for sentence-transformers, against the stock ones."""

import functools
import inspect
import os
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import sentence_transformers as stock
import torch
from accelerate.state import AcceleratorState
from datasets import Dataset
from sentence_transformers.cross_encoder import losses as reranking
from sentence_transformers.cross_encoder.evaluation import CrossEncoderCorrelationEvaluator
from sentence_transformers.sentence_transformer import losses
from sentence_transformers.sentence_transformer.evaluation import EmbeddingSimilarityEvaluator
from torch import bfloat16, float16, float32, nn
from torch.testing import assert_close

from halfstep.integrations import sentence_transformers as halfstep
from halfstep.models import fuse
from halfstep.optimizers import FusedAdam
from tests.cross_package.clients.sentence_transformers_models import (
    WIDTH,
    Forward,
    embedder,
    features_of,
    forwards,
    reranker,
    rows_in,
    texts,
)
from tests.integrations.compare import assert_moved_alike, weights
from tests.integrations.trainer_runs import ARGUMENTS, logged
from tests.support.ranks import run_ranks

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


@pytest.mark.parametrize("name", ["SentenceTransformerTrainer", "CrossEncoderTrainer"])
def test_the_signature_is_the_stock_one_and_our_keywords(name):
    ours, theirs = (inspect.signature(getattr(each, name)).parameters for each in (halfstep, stock))
    assert [*ours.values()][: len(theirs)] == [*theirs.values()]
    assert {"opt_level", "dtype", "fuse", "compact"} <= ours.keys() - theirs.keys()


@pytest.mark.parametrize("name", LOSSES)
def test_a_stock_loss_follows_the_stock_trainer_and_skips_padding(name, tmp_path):
    _, calls = against_stock(embedder, tmp_path, *LOSSES[name])
    assert "real" in rows_in(calls) and "lazy" not in rows_in(calls)
    assert all(call.rows == "real" for call in calls if call.sequences >= BATCH)


class MeanOfAllPositions(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.inner = model

    def forward(self, features):
        return {"sentence_embedding": self.inner(features)["token_embeddings"].mean(1)}


def test_a_stock_loss_around_a_module_that_reads_padding(tmp_path):
    make = functools.partial(embedder, mode="cls")
    _, calls = against_stock(make, tmp_path, lambda model: ranking(MeanOfAllPositions(model)))
    assert rows_in(calls) == {"lazy"}


def test_columns_stay_apart_for_a_batch_norm(tmp_path):
    def make():
        dense = stock.sentence_transformer.modules.Dense(WIDTH, WIDTH, False, nn.BatchNorm1d(WIDTH))
        return embedder(after=[dense])

    _, calls = against_stock(make, tmp_path)
    assert set(calls) == {Forward(BATCH, "real")}


def test_another_thread_gets_exact_outputs_during_a_step(tmp_path):
    model, seen = fuse(embedder()), []

    def tokens():
        with torch.no_grad():
            return model(features_of(model))["token_embeddings"].clone()

    def on_another_thread(grad):
        with ThreadPoolExecutor(1) as thread:
            seen.append(thread.submit(tokens).result())

    expected = tokens()
    next(model.parameters()).register_hook(on_another_thread)
    build(halfstep, model, tmp_path, max_steps=1).train()
    assert_close(seen[0], expected)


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


@pytest.mark.parametrize("name", ["MPNetModel", "DebertaV2Model"])
@pytest.mark.parametrize(("loss", "rows"), [(ranking, "real"), (ReadsPadding, "lazy")])
def test_encoders_with_relative_positions(name, loss, rows, tmp_path):
    _, calls = against_stock(functools.partial(embedder, name=name), tmp_path, loss)
    assert rows_in(calls) == {rows}


@pytest.mark.parametrize(("name", "dtype"), [("ranking", bfloat16), ("cached", float16)])
def test_16_bits_follow_fp32_on_every_backend(backend, name, dtype, tmp_path):
    make = functools.partial(embedder, backend.device)
    ours, calls = against_stock(make, tmp_path, *LOSSES[name], dtype=dtype, max_steps=2)
    assert "real" in rows_in(calls) and logged(ours, "skipped_steps") == [0, 0]
    backend.assert_ran("models/take_rows", "optimizers/adam")


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("name", ["cached matryoshka", "2d", "gist", "softmax"])
def test_fp16_follows_fp32(name, level, tmp_path):
    against_stock(embedder, tmp_path, *LOSSES[name], dtype=float16, keywords={"opt_level": level})


@pytest.mark.parametrize("mode", ["mean", "cls"])
def test_a_cached_loss_draws_the_same_dropout_masks_again(backend, mode, tmp_path):
    model = embedder(backend.device, mode, dropout=0.3)
    one_step = {"max_steps": 1, "gradient_accumulation_steps": 1, "fp16": True}
    trainer, seen = build(halfstep, model, tmp_path, cached, PAIRS, NO_SKIPS, **one_step), []
    # A hook on one of torch's modules below the pooling cannot see the padding.
    model.append(stock.sentence_transformer.modules.Dropout(0.0))
    model[-1].dropout_layer.register_forward_hook(lambda *call: seen.append(call[-1].detach()))
    with forwards() as calls:
        trainer.train()
    assert len(seen) == 8 and all(map(torch.equal, seen[:4], seen[4:]))
    assert calls[:4] == calls[4:] and calls[0].rows == {"mean": "real", "cls": "first"}[mode]


@pytest.mark.parametrize(
    ("data", "arguments", "sizes"),
    [
        (PAIRS, {}, {2 * BATCH}),
        (TRIPLETS, {}, {3 * BATCH}),
        (PAIRS, {"prompts": {"first": "ba ce "}}, {BATCH}),
        (PAIRS | {"second": [" ".join([text] * 5) for text in texts(ROWS)]}, {}, {BATCH}),
    ],
)
def test_columns_that_are_alike_share_one_forward(data, arguments, sizes, tmp_path):
    make = functools.partial(embedder, include_prompt=False)
    ours, calls = against_stock(make, tmp_path, ranking, data, max_steps=1, **arguments)
    assert set(calls) == {Forward(size, "real") for size in sizes}
    assert "forward" not in vars(ours.loss)


def hooked(model):
    def add_padding(module, inputs, loss):
        return loss + inputs[0][0]["token_embeddings"][:, -1, 0].mean()

    (loss := ranking(model)).register_forward_hook(add_padding)
    return loss


@pytest.mark.parametrize(
    "loss", [ReadsPadding, hooked, around(losses.MatryoshkaLoss, ReadsPadding, [WIDTH])]
)
def test_any_other_loss_may_read_padding(loss, tmp_path):
    _, calls = against_stock(embedder, tmp_path, loss, eval_strategy="steps", eval_steps=STEPS)
    assert rows_in(calls) == {"lazy", "all"}


def test_a_subclass_may_read_padding(tmp_path):
    class Library:
        class SentenceTransformerTrainer(halfstep.SentenceTransformerTrainer):
            def compute_loss(self, model, inputs, *args, **kwargs):
                features = self.collect_features(inputs)[0][0]
                assert model(features)["token_embeddings"][:, -1].all()
                return super().compute_loss(model, inputs, *args, **kwargs)

    _, calls = against_stock(embedder, tmp_path, kind=Library)
    assert rows_in(calls) == {"lazy"}


def test_several_data_sets_with_an_evaluator(tmp_path):
    loss = {"pairs": ranking, "own": ReadsPadding, "classes": softmax}
    data = {"pairs": PAIRS, "own": PAIRS, "classes": CLASSES}
    ours, calls = against_stock(
        embedder,
        tmp_path,
        loss,
        data,
        keywords={"evaluator": EmbeddingSimilarityEvaluator(*PAIRS.values(), SCORES)},
        multi_dataset_batch_sampler="round_robin",
        eval_strategy="steps",
        eval_steps=2,
        learning_rate_mapping={"classifier": 0.1},
    )
    assert logged(ours, "eval_pearson_cosine") and {"real", "lazy"} <= rows_in(calls)


@pytest.mark.parametrize("name", ["ranking", "cached"])
@pytest.mark.parametrize("adapts", [True, False])
def test_lora_and_gradient_checkpointing(name, adapts, tmp_path):
    def make():
        model = embedder()
        if adapts:
            model.add_adapter(peft.LoraConfig(r=2, init_lora_weights=False))
        return model

    ours, calls = against_stock(make, tmp_path, *LOSSES[name], gradient_checkpointing=True)
    assert ours.model[0].model.is_gradient_checkpointing and "real" in rows_in(calls)


def test_the_stock_trainer_defers_the_padding_of_a_fused_model(tmp_path):
    plain, fused = (build(stock, model, tmp_path) for model in (embedder(), fuse(embedder())))
    start = weights(plain.model)
    with forwards() as calls:
        plain.train()
        fused.train()
    assert rows_in(calls) == {"lazy"}
    assert_moved_alike(weights(fused.model), weights(plain.model), start, float32)


def test_fuse_can_be_turned_off(tmp_path):
    assert not against_stock(embedder, tmp_path, *LOSSES["gist"], keywords={"fuse": False})[1]


RERANKING = {
    "binary": (reranking.BinaryCrossEntropyLoss, SCORED),
    "cached": (functools.partial(reranking.CachedMultipleNegativesRankingLoss), PAIRS),
}


@pytest.mark.parametrize("name", RERANKING)
@pytest.mark.parametrize("dtype", [float32, float16])
def test_a_reranker_follows_the_stock_trainer(name, dtype, tmp_path):
    pairs = [*map(list, zip(*PAIRS.values(), strict=True))]
    keywords = {"evaluator": CrossEncoderCorrelationEvaluator(pairs, SCORES)}
    options = {"eval_strategy": "steps", "eval_steps": STEPS, "keywords": keywords}
    ours, calls = against_stock(reranker, tmp_path, *RERANKING[name], dtype=dtype, **options)
    assert rows_in(calls) == {"first"} and logged(ours, "eval_pearson")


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

"""halfstep's trainers for sentence-transformers, against the stock ones."""

import functools
import inspect
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import sentence_transformers as stock
import torch
from sentence_transformers.cross_encoder.evaluation import CrossEncoderCorrelationEvaluator
from sentence_transformers.sentence_transformer import losses
from sentence_transformers.sentence_transformer.evaluation import EmbeddingSimilarityEvaluator
from torch import bfloat16, float16, float32, nn
from torch.testing import assert_close

from halfstep.integrations import sentence_transformers as halfstep
from halfstep.models import fuse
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
from tests.cross_package.clients.sentence_transformers_training import (
    BATCH,
    CLASSES,
    LOSSES,
    NO_SKIPS,
    PAIRS,
    RERANKING,
    ROWS,
    SCORES,
    STEPS,
    TRIPLETS,
    ReadsPadding,
    against_stock,
    around,
    build,
    cached,
    ranking,
    softmax,
)
from tests.integrations.compare import assert_moved_alike, weights
from tests.integrations.trainer_runs import logged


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


@pytest.mark.parametrize("name", RERANKING)
@pytest.mark.parametrize("dtype", [float32, float16])
def test_a_reranker_follows_the_stock_trainer(name, dtype, tmp_path):
    pairs = [*map(list, zip(*PAIRS.values(), strict=True))]
    keywords = {"evaluator": CrossEncoderCorrelationEvaluator(pairs, SCORES)}
    options = {"eval_strategy": "steps", "eval_steps": STEPS, "keywords": keywords}
    ours, calls = against_stock(reranker, tmp_path, *RERANKING[name], dtype=dtype, **options)
    assert rows_in(calls) == {"first"} and logged(ours, "eval_pearson")

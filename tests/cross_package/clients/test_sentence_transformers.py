"""`fuse` on sentence-transformers' models, with no trainer."""

import copy
import functools
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import sentence_transformers
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from sentence_transformers.sentence_transformer.losses import (
    CachedMultipleNegativesRankingLoss,
    MultipleNegativesRankingLoss,
)
from torch import nn
from torch.testing import assert_close

from halfstep.amp import MixedPrecision
from halfstep.models import fuse, report
from tests.cross_package.clients.sentence_transformers_models import (
    WIDTH,
    embedder,
    features_of,
    forwards,
    reranker,
    rows_in,
    texts,
)

TEXTS = texts(8)
PAIRS = [*zip(TEXTS, texts(8, seed=4), strict=True)]
POOLED, TOKENS = "sentence_embedding", "token_embeddings"


def twins(*args, make=embedder, keep_padding=None, **kwargs):
    stock = make(*args, **kwargs)
    return fuse(copy.deepcopy(stock), keep_padding=keep_padding), stock


def encode(model, **options):
    return model.encode(TEXTS, convert_to_tensor=True, **options)


def assert_encodes_alike(ours, stock, rows, **options):
    with forwards() as calls:
        assert_close(encode(ours, **options), encode(stock, **options))
    assert rows_in(calls) == {rows}


def gradients(model):
    return {name: param.grad for name, param in model.named_parameters()}


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("mode", [*modules.Pooling.POOLING_MODES, ("cls", "max")], ids=str)
def test_encode_skips_padding_in_every_pooling_mode(mode, side):
    ours, stock = twins(mode=mode, side=side)
    rows = "first" if (mode, side) == ("cls", "right") else "real"
    assert_encodes_alike(ours, stock, rows)
    assert_encodes_alike(ours, stock, rows, prompt="ba ce ")
    ours[1].include_prompt = stock[1].include_prompt = False
    assert_encodes_alike(ours, stock, "real", prompt="ba ce ")


@pytest.mark.parametrize("name", ["BertModel", "RobertaModel", "MPNetModel"])
def test_encode_runs_the_kernels_before_any_stock_modules(backend, name):
    after = [modules.Dense(WIDTH, 8), modules.LayerNorm(8), modules.Dropout()]
    ours, stock = twins(backend.device, after=after, name=name)
    assert_encodes_alike(ours, stock, "real")
    backend.assert_ran("models/take_rows", "normalization/forward")
    assert "skips padding in encode" in report(ours).fused[""]
    assert report(ours).fused["0.model"] == "whole layers" and not report(ours).left


@pytest.mark.parametrize("side", ["right", "left"])
def test_an_embedder_on_a_decoder(side):
    ours, stock = twins(mode="lasttoken", side=side, name="Qwen3Model")
    assert_encodes_alike(ours, stock, "real")
    outputs = [model.train()(features_of(model)) for model in (ours, stock)]
    for output in outputs:
        output[POOLED].sin().sum().backward()
    assert_close(gradients(ours), gradients(stock), rtol=1e-4, atol=1e-5)
    assert_close(outputs[0][TOKENS] + 0, outputs[1][TOKENS])


def test_predict_skips_padding(backend):
    ours, stock = twins(backend.device, make=reranker)
    with forwards() as calls:
        assert_close(ours.predict(PAIRS), stock.predict(PAIRS))
    assert rows_in(calls) == {"first"}
    backend.assert_ran("models/take_rows")
    assert "first token only" in report(ours).fused["0.model"] and not report(ours).left


@pytest.mark.parametrize("mode", ["mean", "cls"])
@pytest.mark.parametrize("value", [None, TOKENS])
def test_encode_gives_the_true_token_embeddings(mode, value):
    ours, stock = (model.encode(TEXTS, output_value=value) for model in twins(mode=mode))
    if value is None:
        ours, stock = ([each[TOKENS] for each in rows] for rows in (ours, stock))
    assert_close(ours, stock)


def test_threads_may_encode_different_outputs_at_once():
    ours, stock = twins()
    expected = torch.stack([row[TOKENS] for row in stock.encode(TEXTS, output_value=None)])

    def encode_tokens_meanwhile(*_):
        hook.remove()
        with ThreadPoolExecutor(1) as pool:
            seen.append(pool.submit(ours.encode, TEXTS, output_value=None).result())

    seen, hook = [], ours[0].model.embeddings.register_forward_hook(encode_tokens_meanwhile)
    with forwards() as calls:
        encode(ours)
    assert [call.rows for call in calls] == ["real", "all"]
    assert_close(torch.stack([row[TOKENS] for row in seen[0]]), expected)


@pytest.mark.parametrize("mode", ["mean", "cls"])
@pytest.mark.parametrize("training", [True, False])
def test_a_direct_call_shows_the_true_padding_and_its_gradients(backend, mode, training):
    results = []
    with forwards() as calls:
        for model in twins(backend.device, mode, [modules.Dense(WIDTH, 8)]):
            features = features_of(model)
            outputs = model.train(training)(features)
            outputs[TOKENS].retain_grad()
            (outputs[POOLED][:, 0].sum() + features[TOKENS][..., 1].square().mean()).backward()
            results.append([outputs[POOLED], outputs[TOKENS] + 0, outputs[TOKENS].grad])
            results[-1].append(gradients(model))
    assert_close(*results)
    assert rows_in(calls) == {"lazy" if training else "all"}


def test_unread_padding_is_never_computed_in_training():
    model = fuse(embedder()).train()
    outputs = model(features_of(model))
    outputs[POOLED][:, 0].sum().backward()
    assert not torch.is_tensor(outputs[TOKENS].value.state)


@pytest.mark.parametrize(("keep_padding", "rows"), [(False, "real"), (True, "all")])
def test_keep_padding_decides_a_direct_call(keep_padding, rows):
    ours, stock = twins(mode="cls", keep_padding=keep_padding)
    with forwards() as calls:
        actual, expected = (model.train()(features_of(model)) for model in (ours, stock))
    is_kept = expected["attention_mask"][..., None].bool() | keep_padding
    assert_close(actual[TOKENS], expected[TOKENS] * is_kept)
    assert rows_in(calls) == {rows}
    assert_encodes_alike(ours, stock, "first")


def add_padding(features):
    return features | {POOLED: features[POOLED] + features[TOKENS][:, -1]}


class Unmasked(nn.Module):
    def forward(self, features):
        return add_padding(dict(features))


class OwnPooling(modules.Pooling):
    def forward(self, features):
        return add_padding(dict(super().forward(features)))


def pool_everything(self, tokens, *args, **kwargs):
    return [tokens.mean(1)]


def mix_in_padding(module, inputs, outputs):
    outputs.last_hidden_state = outputs.last_hidden_state + outputs.last_hidden_state[:, -1:]


def hook(module):
    module.register_forward_hook(lambda module, inputs, output: add_padding(dict(output)))


def wrap_forward(module):
    forward = module.forward
    module.forward = functools.wraps(forward)(lambda each: add_padding(dict(forward(each))))


CHANGES = {
    "Unmasked is not code": lambda model: model.append(Unmasked()),
    "OwnPooling is not code": lambda model: model.__setitem__(1, OwnPooling(WIDTH)),
    "Pooling has a hook": lambda model: hook(model[1]),
    "Normalize has a hook": lambda model: hook(model[2]),
    "Pooling's forward has been replaced": lambda model: wrap_forward(model[1]),
    "BertModel: it has a hook": lambda model: model[0].model.register_forward_hook(mix_in_padding),
    "Normalize reads token": lambda model: setattr(model[2], "module_input_name", TOKENS),
}


@pytest.mark.parametrize("reason", CHANGES)
def test_other_code_gets_exact_outputs(reason):
    ours, stock = twins()
    assert_encodes_alike(ours, stock, "real")
    for model in (ours, stock):
        CHANGES[reason](model)
    assert_encodes_alike(ours, stock, "all")
    assert reason in report(ours).left[""]
    assert "computes padding" in report(ours).fused["0.model"]


@pytest.mark.parametrize(("change", "reason"), [(hook, "a hook"), (wrap_forward, "been replaced")])
def test_code_around_the_whole_model_is_a_caller_that_may_read_padding(change, reason):
    ours, stock = twins()
    for model in (ours, stock):
        change(model)
    assert_encodes_alike(ours, stock, "all")
    with forwards() as calls:
        assert_close(*(model.train()(features_of(model))[POOLED] for model in (ours, stock)))
    assert rows_in(calls) == {"lazy"}
    assert f"{reason}; it computes padding" in report(ours).fused[""]


def test_a_pool_of_processes_can_be_given_the_model():
    ours, stock = twins()
    worker, model = pickle.loads(pickle.dumps((type(ours)._multi_process_worker, ours)))
    assert worker == type(stock)._multi_process_worker
    assert_encodes_alike(model, stock, "real")


def test_a_patched_class_is_not_trusted(monkeypatch):
    ours, stock = twins()
    assert_encodes_alike(ours, stock, "real")
    patch = functools.wraps(modules.Pooling._forward_padded)(pool_everything)
    monkeypatch.setattr(modules.Pooling, "_forward_padded", patch)
    assert_encodes_alike(ours, stock, "all")
    assert report(ours).left[""] == "Pooling._forward_padded has been patched"


def test_a_subclass_is_not_trusted():
    class Own(SentenceTransformer):
        def forward(self, features):
            return add_padding(dict(super().forward(features)))

    ours, stock = twins(make=lambda: Own(modules=[*embedder()], device="cpu"))
    assert_encodes_alike(ours, stock, "all")
    assert "subclass" in report(ours).left[""]


def test_an_unknown_release_gets_exact_outputs(monkeypatch):
    monkeypatch.setattr(sentence_transformers, "__version__", "7.0.0")
    ours, stock = twins()
    assert_encodes_alike(ours, stock, "all")
    assert "sentence-transformers 7.0.0" in report(ours).left[""]


def test_the_report_follows_the_model():
    model = embedder(mode="cls")
    assert "" not in report(model).fused
    assert "first token only" in report(fuse(model)).fused[""]
    model[0].model.encoder.layer[0].register_forward_hook(lambda *_: None)
    assert "it has a hook" in report(model).left[""]


def test_a_peft_wrapper_skips_padding():
    stock = embedder()
    config = peft.LoraConfig(task_type="FEATURE_EXTRACTION", r=2, init_lora_weights=False)
    stock[0].model = peft.get_peft_model(stock[0].model, config)
    assert_encodes_alike(fuse(copy.deepcopy(stock)), stock, "real")


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_stay_fused(clone):
    ours, stock = twins()
    encode(ours)
    copied = clone(ours)
    nn.init.zeros_(ours[0].model.embeddings.word_embeddings.weight)
    assert_encodes_alike(copied, stock, "real")
    ours, stock = twins(make=reranker)
    with forwards() as calls:
        assert_close(clone(ours).predict(PAIRS), stock.predict(PAIRS))
    assert rows_in(calls) == {"first"}


_LOAD = """
import sys, torch
sys.modules["halfstep"] = None
from sentence_transformers import CrossEncoder, SentenceTransformer
texts, pairs, vectors, scores = torch.load("expected.pt")
torch.testing.assert_close(SentenceTransformer("a").encode(texts, convert_to_tensor=True), vectors)
torch.testing.assert_close(CrossEncoder("b").predict(pairs, convert_to_tensor=True), scores)
"""


def test_saved_models_load_without_halfstep(tmp_path):
    first, second = fuse(embedder(after=[modules.LayerNorm(WIDTH)])), fuse(reranker())
    first.save_pretrained(str(tmp_path / "a"))
    second.save_pretrained(str(tmp_path / "b"))
    scores = second.predict(PAIRS, convert_to_tensor=True)
    torch.save((TEXTS, PAIRS, encode(first), scores), tmp_path / "expected.pt")
    subprocess.run([sys.executable, "-c", _LOAD], cwd=tmp_path, check=True)


def test_a_cached_loss_keeps_the_loss_scale_in_a_loop_of_ones_own(backend):
    ours, stock = twins(backend.device)
    mp = MixedPrecision(ours, torch.optim.SGD(ours.parameters()), loss_scale=256.0)
    columns = [features_of(stock, 8), features_of(stock, 8)]
    columns[1]["input_ids"] = columns[1]["input_ids"].roll(4, 0)
    loss = CachedMultipleNegativesRankingLoss(ours.train(), mini_batch_size=4)
    mp.backward(loss(copy.deepcopy(columns), None))
    MultipleNegativesRankingLoss(stock.train())(columns, None).backward()
    actual, expected = (
        torch.cat([grad.flatten() for grad in gradients(model).values() if grad is not None])
        for model in (ours, stock)
    )
    assert (actual - expected).norm() < 20 * torch.finfo(torch.float16).eps * expected.norm()

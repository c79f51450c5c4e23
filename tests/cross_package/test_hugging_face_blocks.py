"""fuse_norms on the output blocks of Hugging Face models."""

import copy
import pickle

import pytest
import torch
import transformers

from halfstep.amp import MixedPrecision
from halfstep.normalization import _fuse, fuse_norms
from tests.support.compare import assert_close

TOKENS = torch.arange(3, 23).view(2, 10)


def build(kind="Bert", device="cpu"):
    config = getattr(transformers, f"{kind}Config")(
        vocab_size=30,
        hidden_size=40,
        intermediate_size=72,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=16,
    )
    model = getattr(transformers, f"{kind}Model")(config, add_pooling_layer=False)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return model.to(device)


def output_and_gradients(model):
    model.zero_grad()
    torch.manual_seed(1)
    output = model(TOKENS.to(model.device)).last_hidden_state
    output.sin().sum().backward()
    return [output, torch.cat([parameter.grad.flatten() for parameter in model.parameters()])]


@pytest.fixture
def fused_calls(monkeypatch):
    calls, fused = [], _fuse.dropout_add_layer_norm

    def record(*args, **kwargs):
        calls.append(kwargs)
        return fused(*args, **kwargs)

    monkeypatch.setattr(_fuse, "dropout_add_layer_norm", record)
    return calls


@pytest.mark.parametrize("kind", ["Bert", "Roberta", "XLMRoberta"])
def test_matches_the_unfused_model_in_float64(backend, kind, fused_calls):
    model = build(kind, backend.device).eval()
    keys, expected = list(model.state_dict()), output_and_gradients(copy.deepcopy(model).double())
    for actual, exact in zip(output_and_gradients(fuse_norms(model)), expected, strict=True):
        assert_close(actual, exact)
    assert list(model.state_dict()) == keys
    assert fused_calls == [{"p": 0.1, "training": False}] * 4
    backend.assert_ran("normalization/forward", "normalization/backward")


@pytest.mark.parametrize("way", ["deepcopy", "pickle", "reentrant", "non-reentrant"])
def test_copies_and_checkpointing_draw_the_same_masks(backend, way, fused_calls):
    model = fuse_norms(build(device=backend.device)).train()
    expected = output_and_gradients(model)
    if way in ("deepcopy", "pickle"):
        model = copy.deepcopy(model) if way == "deepcopy" else pickle.loads(pickle.dumps(model))
    else:
        model.gradient_checkpointing_enable({"use_reentrant": way == "reentrant"})
    fused_calls.clear()
    assert all(map(torch.equal, output_and_gradients(model), expected))
    assert fused_calls[:4] == [{"p": 0.1, "training": True}] * 4
    backend.assert_ran("normalization/backward")


@pytest.mark.parametrize("part", ["LayerNorm", "dropout"])
def test_a_hook_inside_a_block_is_still_called(part, fused_calls):
    model, calls = fuse_norms(build()), []
    hooked = getattr(model.encoder.layer[0].output, part)
    with hooked.register_forward_hook(lambda *_: calls.append(1)):
        model(TOKENS)
    assert (len(calls), len(fused_calls)) == (1, 3)


@pytest.mark.parametrize("fuse_first", [True, False])
def test_a_fused_block_stays_in_fp32_if_asked_and_pickles(fuse_first, fused_calls):
    model, dtypes = fuse_norms(build()) if fuse_first else build(), []
    optimizer = torch.optim.SGD(model.parameters())
    MixedPrecision(model, optimizer, "O2", keep_fp32="encoder.layer.1.output")
    model = pickle.loads(pickle.dumps(fuse_norms(model)))
    dense = model.encoder.layer[1].output.dense
    dense.register_forward_hook(lambda _, inputs, output: dtypes.append(output.dtype))
    model(TOKENS)
    assert (dtypes, len(fused_calls)) == ([torch.float32], 4)

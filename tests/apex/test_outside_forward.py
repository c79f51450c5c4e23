"""Layers and methods that a program calls itself, as XLM does when it generates."""

import copy
import inspect
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import float16, float32, nn
from torch.utils.checkpoint import checkpoint

from apex import amp
from halfstep.normalization import FusedLayerNorm, fuse_norms
from tests.apex.models import backward
from tests.apex.reference import exact
from tests.support.compare import assert_close


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.query = nn.Parameter(torch.randn(5, 8)), nn.Linear(8, 8)

    def forward(self, input, memory, cache=None):
        if cache is not None:
            cache["calls"] += 1
            cache["last"].copy_(input)
        return self.query(input) @ memory.T

    def get_scores(self, hidden, temperature=1.0):
        return F.linear(hidden, self.weight) / temperature


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(8, 8), Head()

    def forward(self, mode, input):
        self.kept = self.body(input)
        return self.kept if mode == "fwd" else self.head.get_scores(self.kept)

    def generate_beam(self, input):
        return self.head.get_scores(self.forward("fwd", input).type_as(input))

    def attend_to_kept(self, input):
        rows = torch.zeros_like(input)
        rows[torch.arange(len(input), device=input.device)] = self.kept
        return rows, torch.bmm(input[None], self.kept.T[None])[0]

    def own_error(self, input):
        return input.half() @ self.head.weight


def decoder(backend, level="O1"):
    return amp.initialize(Decoder().to(backend.device), opt_level=level)


def halves(backend, *shape):
    return backend.randn(*shape, dtype=float16)


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.Linear(8, 8),
        lambda: nn.Conv1d(3, 2, 2),
        lambda: nn.LayerNorm(8),
        lambda: nn.PReLU(),
        lambda: nn.RNN(8, 4),
        lambda: nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(3)),
        lambda: nn.TransformerEncoderLayer(8, 2, 16, 0.0),
    ],
)
def test_a_layer_takes_fp16_values(backend, layer):
    model = Decoder()
    model.layer = layer()
    plain, input = copy.deepcopy(model.to(backend.device).layer), halves(backend, 2, 3, 8)
    amp.initialize(model, opt_level="O1")
    torch.testing.assert_close(model.layer(input), plain(input.float()), rtol=0, atol=0)
    assert type(model.body) is nn.Linear and type(model.head) is Head


@pytest.mark.parametrize(("level", "dtype"), [("O1", float16), ("O2", float32), ("O3", float32)])
def test_methods_mix_dtypes(backend, level, dtype):
    model, input = decoder(backend, level), backend.randn(3, 8, dtype=dtype)
    scores = model.generate_beam(input)
    assert_close(scores, exact(model.kept) @ exact(model.head.weight).T, terms=8)
    assert_close(model.head.get_scores(input), exact(input) @ exact(model.head.weight).T, terms=8)
    rows, products = model.attend_to_kept(input.float())
    assert torch.equal(rows, model.kept.float())
    assert_close(products, exact(input) @ exact(model.kept).T, terms=8)


def test_gradients_reach_the_weights_and_the_fp16_input(backend):
    model = Decoder().to(backend.device)
    optimizer, hidden = torch.optim.SGD(model.parameters()), halves(backend, 3, 8).requires_grad_()
    amp.initialize(model, optimizer, opt_level="O1", loss_scale=1.0)
    backward(model.head.get_scores(hidden).sum(), optimizer)
    assert_close(model.head.weight.grad, exact(hidden).sum(0).expand(5, 8))
    assert_close(hidden.grad, exact(model.head.weight).sum(0).expand(3, 8))


def test_a_layer_s_writes_reach_its_caller(backend):
    model, input = decoder(backend), halves(backend, 3, 8)
    cache = {"calls": 0, "last": torch.zeros_like(input)}
    last = cache["last"]
    assert model.head(input, halves(backend, 4, 8), cache=cache).dtype == float32
    assert cache["calls"] == 1 and cache["last"] is last and torch.equal(last, input)


@pytest.mark.parametrize("reentrant", [False, True])
def test_inside_forward_a_region_without_autocast_keeps_its_dtypes(backend, reentrant):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.norm, self.seen = nn.Linear(8, 8), nn.BatchNorm1d(8), []

        def forward(self, input):
            return checkpoint(self.block, input, use_reentrant=reentrant)

        def block(self, input):
            hidden = self.linear(input)
            with torch.autocast(input.device.type, enabled=False):
                hidden = self.norm(hidden)
            self.seen.append(hidden.dtype)
            return hidden.exp()

    model = amp.initialize(Model().to(backend.device), opt_level="O1")
    model(backend.randn(4, 8).requires_grad_()).sum().backward()
    assert model.seen == [float16, float16]


def test_other_errors_and_other_models_are_as_they_were():
    model, other = amp.initialize(Decoder(), opt_level="O1"), Decoder()
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        model.own_error(torch.ones(2, 3))
    assert not torch.overrides.has_torch_function((torch.ones(1),))
    with pytest.raises(RuntimeError, match="dtype"):
        other.head.get_scores(torch.ones(8).half())
    with amp.disable_casts(), pytest.raises(RuntimeError, match="dtype"):
        model.body(torch.ones(2, 8).half())
    assert model.half().body(torch.ones(8).half()).dtype == float16
    assert inspect.signature(model.head.get_scores) == inspect.signature(other.head.get_scores)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_s_methods_run_its_own_weights(duplicate):
    model, input = amp.initialize(Decoder(), opt_level="O1"), torch.randn(2, 8).half()
    twin, expected = duplicate(model), model.head.get_scores(input)
    nn.init.zeros_(model.head.weight)
    assert torch.equal(twin.head.get_scores(input), expected)
    assert twin.body(input).dtype == float32


def test_a_data_parallel_replica_s_methods_run_its_own_weights():
    replica = amp.initialize(Decoder(), opt_level="O1").head._replicate_for_data_parallel()
    replica.weight = torch.zeros(5, 8)
    assert not replica.get_scores(torch.ones(8)).any()


def test_it_compiles_in_one_graph():
    model, input = amp.initialize(Decoder(), opt_level="O1"), torch.randn(2, 8)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(
        compiled("predict", input), model("predict", input), atol=4e-3, rtol=0
    )


def test_norms_can_still_be_fused():
    model = amp.initialize(nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)), opt_level="O1")
    assert isinstance(fuse_norms(model)[1], FusedLayerNorm)

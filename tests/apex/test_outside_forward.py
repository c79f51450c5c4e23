"""Layers and methods that a program calls itself, as XLM does when it generates."""

import copy
import functools
import inspect
import pickle
import weakref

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
        lambda: nn.ConvTranspose1d(3, 2, 2),
        lambda: nn.PReLU(),
        lambda: nn.LSTM(8, 4),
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


@pytest.mark.parametrize("method", ["__call__", "loss"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_region_without_autocast_keeps_its_dtypes(backend, reentrant, method):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.norm, self.seen = nn.Linear(8, 8), nn.BatchNorm1d(8), []

        def forward(self, input):
            return checkpoint(self.block, input, use_reentrant=reentrant)

        def loss(self, input):
            return self(input)

        def block(self, input):
            hidden = self.linear(input)
            with torch.autocast(input.device.type, enabled=False):
                hidden = self.norm(hidden)
            self.seen.append(hidden.dtype)
            return hidden.exp()

    model = amp.initialize(Model().to(backend.device), opt_level="O1")
    getattr(model, method)(backend.randn(4, 8).requires_grad_()).sum().backward()
    assert model.seen == [float16, float16]
    assert model.norm(halves(backend, 4, 8)).dtype == float16


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_script_checkpoints_a_layer(backend, reentrant):
    model, input = decoder(backend), halves(backend, 3, 8).requires_grad_()
    checkpoint(model.body, input, use_reentrant=reentrant).sum().backward()
    assert_close(model.body.weight.grad, exact(input).sum(0).expand(8, 8))


def test_a_loss_with_class_weights(backend):
    model = Decoder()
    model.criterion = nn.CrossEntropyLoss(torch.rand(8))
    amp.initialize(model.to(backend.device), opt_level="O1")
    logits, target = halves(backend, 3, 8), torch.arange(3, device=backend.device)
    expected = F.cross_entropy(exact(logits), target.cpu(), exact(model.criterion.weight))
    assert_close(model.criterion(logits, target).half(), expected, roundings=2)


def test_an_op_that_writes_to_another_operand_is_not_repeated():
    class Model(nn.BatchNorm1d):
        def track(self, input, mean, variance):
            return F.batch_norm(input, mean, variance, training=True)

    model = amp.initialize(Model(4), opt_level="O1")
    with pytest.raises(RuntimeError, match="type"):
        model.track(torch.randn(3, 4), *torch.ones(2, 4).half())


def test_other_errors_and_other_models_are_as_they_were():
    model, other = amp.initialize(Decoder(), opt_level="O1"), Decoder()
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        model.own_error(torch.ones(2, 3))
    assert not torch.overrides.has_torch_function((torch.ones(1),))
    with pytest.raises(RuntimeError, match="dtype"):
        other.head.get_scores(torch.ones(8).half())
    with amp.disable_casts(), pytest.raises(RuntimeError, match="dtype"):
        model.body(torch.ones(2, 8).half())
    rewrapped = functools.wraps(model.head.get_scores)(lambda *args: None)
    for method in (model.head.get_scores, rewrapped):  # transformers counts a method's arguments
        assert list(inspect.signature(method).parameters) == ["hidden", "temperature"]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_s_methods_run_its_own_weights(duplicate):
    model, input = amp.initialize(Decoder(), opt_level="O1"), torch.randn(2, 8).half()
    twin, expected = duplicate(model), model.head.get_scores(input)
    nn.init.zeros_(model.head.weight)
    assert torch.equal(twin.head.get_scores(input), expected)
    assert twin.body(input).dtype == float32


def test_a_shallow_copy_s_methods_run_its_own_weights():
    head = copy.copy(amp.initialize(Decoder(), opt_level="O1").head)
    head._parameters = {"weight": torch.zeros(5, 8)}
    assert not head.get_scores(torch.ones(8).half()).any()


def test_a_model_is_freed_at_once_and_its_layers_pickle_as_torchs():
    model = amp.initialize(Decoder(), opt_level="O1")
    assert b"apex" not in pickle.dumps(model.body)
    head = weakref.ref(model.head)
    del model
    assert head() is None


class Scripted(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, input):
        return self.activate(self.linear(input))

    def activate(self, input, slope: float = 0.2):
        return F.leaky_relu(input, slope)


@pytest.mark.filterwarnings("ignore")  # torch has deprecated several of these
@pytest.mark.parametrize(
    "convert",
    [
        lambda layer, input: torch.jit.script(layer),
        lambda layer, input: torch.jit.trace(layer, input),
        lambda layer, input: torch.fx.symbolic_trace(layer),
        lambda layer, input: torch.export.export(layer, (input,)).module(),
        lambda layer, input: torch.export.export(layer, (input,), strict=True).module(),
        lambda layer, input: torch.compile(layer, fullgraph=True, backend="eager"),
    ],
    ids=["script", "trace", "fx", "export", "strict export", "compile"],
)
def test_layers_and_other_instances_of_their_classes_can_be_converted(convert):
    model, input = amp.initialize(nn.Sequential(Scripted()), opt_level="O1"), torch.randn(2, 8)
    for layer in (model[0], Scripted()):
        assert torch.equal(convert(layer, input)(input), layer(input))


def test_it_compiles_in_one_graph():
    model, input = amp.initialize(Decoder(), opt_level="O1"), torch.randn(2, 8)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(
        compiled("predict", input), model("predict", input), atol=4e-3, rtol=0
    )


def test_norms_can_still_be_fused():
    model = amp.initialize(nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)), opt_level="O1")
    assert isinstance(fuse_norms(model)[1], FusedLayerNorm)


def test_a_second_initialize_wraps_nothing_again():
    amp.initialize(Decoder(), opt_level="O1")
    before = dict(vars(Head)), nn.Linear.__call__
    amp.initialize(Decoder(), opt_level="O1")
    assert (dict(vars(Head)), nn.Linear.__call__) == before


def test_a_framework_s_base_class_is_left_alone():
    framework = type("Base", (nn.Module,), {"__module__": "framework", "on_step": lambda self: 1})
    before = dict(vars(framework))
    amp.initialize(type("Model", (Head, framework), {"__module__": __name__})(), opt_level="O1")
    assert dict(vars(framework)) == before

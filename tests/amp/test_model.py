"""What MixedPrecision does to a model: its parameters, its inputs and its forward."""

import collections
import copy
import dataclasses
import inspect
import math
import pickle

import pytest
import torch
from torch import bfloat16, float16, float32, nn
from torch.utils._python_dispatch import _get_current_dispatch_mode
from torch.utils.checkpoint import checkpoint

from halfstep.amp import MixedPrecision
from halfstep.optimizers import FusedAdam
from tests.amp.models import ADAMS, LEVELS, Net, Run
from tests.optimizers.reference import assert_identical, wide
from tests.support.compare import assert_close


def prepare(model, level="O2", **options):
    return MixedPrecision(model, FusedAdam(model.parameters()), level, **options)


class Calls(nn.Module):
    """Its forward is the function that it is called with."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, function, input=None, labels=None, **others):
        return function(input, labels, **others)


@pytest.mark.parametrize("dtype", [float16, bfloat16])
@pytest.mark.parametrize("level", LEVELS)
def test_dtypes_at_each_level(level, dtype):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.LayerNorm(4), nn.Linear(4, 4))
    params, keys = list(model.parameters()), list(model.state_dict())
    mp = prepare(model, level, dtype=dtype)
    output = model(torch.randn(8, 4))
    mp.backward(output.float().mean())

    weights = dtype if level in ("O2", "O3") else float32
    assert output.dtype == (float32 if level == "O0" else dtype)
    assert [p.dtype for p in params] == [weights] * 2 + [float32] * 2 + [weights] * 4
    assert all(ours is theirs for ours, theirs in zip(model.parameters(), params, strict=True))
    assert list(model.state_dict()) == keys
    assert model.state_dict()["0.weight"].dtype == weights
    assert model[1].running_var.dtype == float32
    assert mp.step().grad_norm.dtype == float32
    assert mp.state_dict()["scaler"]["max_scale"] == (2**24 if output.dtype == float16 else 1)


@pytest.mark.parametrize("kind", ADAMS)
def test_masters_start_from_the_unrounded_weights_and_o3_has_none(kind):
    original = list(Run("cpu", "O0").model.parameters())
    assert_identical(list(Run("cpu", "O2", kind).mp.master_params()), original)
    run = Run("cpu", "O3", kind).train([0])
    assert not any("master" in state for state in run.state()["mp"]["optimizer"]["state"].values())
    for tensor in run.optimizer.param_groups[0]["params"]:
        assert tensor.dtype == float16 or tensor.untyped_storage().nbytes() == 4


def test_o1_widens_a_model_that_was_loaded_in_16_bits():
    model = Net().bfloat16()
    prepare(model, "O1")
    assert {param.dtype for param in model.parameters()} == {float32}


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("angles", torch.arange(2049.0)[:, None] * torch.rand(8))
        self.first, self.norm, self.last = nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 8)
        self.group_norm = nn.GroupNorm(2, 8)
        self.instance_norm = nn.InstanceNorm1d(8, affine=True, track_running_stats=True)

    def forward(self, input):
        turned = self.first(input) * self.angles[-len(input) :].cos()
        hidden = self.last(self.norm(turned) + self.group_norm(turned))
        return hidden + self.instance_norm(hidden.t()[None])[0].t()


@pytest.mark.parametrize("dtype", [float16, bfloat16])
def test_buffers_stay_fp32_and_the_model_still_runs(dtype):
    model, input = Rotary(), torch.randn(16, 8)
    plain = copy.deepcopy(model)
    mp = prepare(model, dtype=dtype, loss_scale=8)
    assert_identical(model.angles, plain.angles)
    output, expected = model(input), plain.double()(input.double())
    # Eight layers deep, with values of a few units.
    assert (output - expected).abs().max() < 16 * torch.finfo(dtype).eps
    mp.backward(output.float().square().mean())
    assert not mp.step().skipped


Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Batch:
    values: torch.Tensor
    labels: torch.Tensor


def test_inputs_are_cast_however_they_are_nested():
    model, x = Calls(), torch.ones(2)
    prepare(model)
    given = [Pair(x, 3), collections.UserDict(a=x, labels=x), Batch(x, x), x.long(), "text"]
    seen, labels, others = model(lambda *args, **kwargs: (*args, kwargs), given, x, mask=(x,))
    assert list(map(type, seen)) == list(map(type, given))
    cast = [seen[0].left, seen[1]["a"], seen[2].values, others["mask"][0]]
    assert [value.dtype for value in cast] == [float16] * 4
    assert all(value is x for value in (labels, seen[1]["labels"], seen[2].labels))
    assert seen[3] is given[3]
    assert given[1]["a"] is given[2].values is x
    assert model(lambda input, labels: labels, labels=x) is x

    cache = []
    model(lambda input, labels: input.append(1), cache)
    assert cache == [1]


def test_large_negative_inputs_saturate_and_large_positive_ones_overflow():
    model = Calls()
    prepare(model)
    input = torch.tensor([-1e9, 1e9, -math.inf, math.nan, 0.5], requires_grad=True)
    seen = model(lambda input, labels: input, input)
    assert_identical(seen, torch.tensor([-65504, math.inf, -math.inf, math.nan, 0.5]).half())
    seen[-1].backward()
    assert input.grad.tolist() == [0, 0, 0, 0, 1]


@pytest.mark.parametrize(("level", "options"), [("O1", {}), ("O2", {"cast_inputs": False})])
def test_inputs_that_are_not_cast(level, options):
    model, input = Calls(), torch.ones(2)
    prepare(model, level, **options)
    assert model(lambda input, labels: input, input) is input


def test_wrapped_model_looks_the_same():
    model = Net()
    before = repr(model), inspect.signature(model.forward)
    prepare(model)
    assert (repr(model), inspect.signature(model.forward)) == before
    assert isinstance(model, Net) and type(model).__module__ == Net.__module__
    assert "forward" not in vars(model) and not model._forward_pre_hooks


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("error", [None, ValueError, KeyboardInterrupt])
def test_nothing_leaks(level, error):
    def fail(*_):
        raise error

    model, input = Calls(), torch.randn(2, 4)
    mp = prepare(model, level)
    output = model(lambda input, labels: model.linear(input), input)
    if error:
        with pytest.raises(error):
            model(fail)
        output.register_hook(fail)
        with pytest.raises(error):
            mp.backward(output.sum())
    assert not torch.is_autocast_enabled("cpu") and _get_current_dispatch_mode() is None
    plain = Calls()
    assert plain(lambda input, labels: plain.linear(input), input).dtype == float32


DUPLICATES = [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))]


@pytest.mark.parametrize("duplicate", DUPLICATES)
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_copy_of_the_model_runs_its_own_weights(duplicate, level):
    model, input = Net(), torch.randn(2, 6)
    prepare(model, level, keep_fp32="norm")
    twin, expected = duplicate(model), model(input)
    model.last.weight.data.zero_()
    assert_identical(twin(input), expected)


@pytest.mark.parametrize("duplicate", DUPLICATES)
@pytest.mark.parametrize("kind", ADAMS)
@pytest.mark.parametrize("level", ["O1", "O2", "O3"])
def test_copy_of_a_whole_run_trains_alike(backend, duplicate, kind, level):
    run = Run(backend.device, level, kind).train([0])
    twin = duplicate(run)
    twin.mp.backward(twin.loss(5))
    twin.optimizer.zero_grad()
    assert_identical(twin.train([1, 2]).state(), run.train([1, 2]).state())


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("dtype", [float16, bfloat16])
@pytest.mark.parametrize(("level", "kept"), [("O1", ()), ("O2", ()), ("O2", "layer.norm1")])
def test_gradient_checkpointing_changes_nothing(reentrant, dtype, level, kept):
    model = Calls()
    model.layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0)
    mp = prepare(model, level, dtype=dtype, loss_scale=4, keep_fp32=kept)
    input = torch.randn(5, 2, 4)

    def gradients(run):
        model.zero_grad()
        output = model(lambda input, labels: run(model.layer, model.linear(input)), input)
        mp.backward(output.float().sin().sum())
        return [param.grad for param in model.parameters()]

    expected = gradients(lambda layer, hidden: layer(hidden))
    assert_identical(gradients(lambda *args: checkpoint(*args, use_reentrant=reentrant)), expected)


class Loud(nn.Module):
    """The values between its two halves are beyond fp16."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 4), nn.Linear(4, 2)
        self.blocks = nn.ModuleList([nn.Linear(4, 4), nn.LayerNorm(4)])
        self.blocks[0].weight.data *= 6e4

    def forward(self, input):
        return self.last(self.blocks[1](self.blocks[0](self.first(input))))


@pytest.mark.parametrize("kind", ADAMS)
@pytest.mark.parametrize("level", ["O1", "O2", "O3"])
@pytest.mark.parametrize("kept", ["blocks", "blocks.*", ["blocks.0", "blocks.1"]])
def test_keep_fp32_cures_a_forward_overflow(backend, kind, level, kept):
    model, input = Loud().to(backend.device), backend.randn(8, 4) * 100
    broken, expected = copy.deepcopy(model), copy.deepcopy(model).double()(input.double())
    prepare(broken, level)
    assert not broken(input).isfinite().all()

    mp = MixedPrecision(model, kind(model.parameters()), level, loss_scale=8, keep_fp32=kept)
    assert {param.dtype for param in model.blocks.parameters()} == {float32}
    assert model.first.weight.dtype == (float32 if level == "O1" else float16)
    calls = []
    model.blocks[0].register_forward_hook(lambda _, args, output: calls.append((*args, output)))
    output = model(input)
    assert output.dtype == float16
    assert (output - expected).abs().max() < 8 * torch.finfo(float16).eps
    weight, bias = map(wide, model.blocks[0].parameters())
    assert_close(calls[0][1], wide(calls[0][0]) @ weight.t() + bias)
    mp.backward(output.float().square().mean())
    assert not mp.step().skipped


def test_keep_fp32_of_a_head_that_is_tied_to_the_embeddings():
    model = nn.Sequential(nn.Embedding(9, 4), nn.LayerNorm(4), nn.Linear(4, 4), nn.Linear(4, 9))
    model[3].weight = model[0].weight
    mp = prepare(model, keep_fp32="3", loss_scale=8)
    output = model(torch.arange(5))
    assert (output.dtype, model[0].weight.dtype) == (float32, float32)
    mp.backward(output.mean())
    assert not mp.step().skipped


class Wrapper(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {})
        self.inner = torch.optim.SGD(self.param_groups[0]["params"][:1])


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"opt_level": "02"}, ValueError, "letter O"),
        ({"dtype": float32}, ValueError, "dtype"),
        ({"loss_scale": "static"}, ValueError, "loss_scale"),
        ({"loss_scale": None}, TypeError, "loss_scale"),
        *(({"loss_scale": scale}, ValueError, "loss_scale") for scale in (0, -1, math.nan)),
        ({"max_grad_norm": 0}, ValueError, "max_grad_norm"),
        ({"keep_fp32": ["norm", "nrom"]}, ValueError, "'nrom'"),
        ({"keep_fp32": [nn.LayerNorm]}, TypeError, "keep_fp32"),
        ({"optimizer": torch.optim.LBFGS}, TypeError, "closure"),
        ({"optimizer": list}, TypeError, "optimizer must be"),
        ({"optimizer": Wrapper}, TypeError, "inner optimizer"),
    ],
)
def test_bad_argument_is_refused_before_the_model_changes(options, error, text):
    model, options = Net(), {"opt_level": "O2", **options}
    optimizer = options.pop("optimizer", FusedAdam)(model.parameters())
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(error, match=text):
        MixedPrecision(model, optimizer, **options)
    assert type(model) is Net
    assert_identical(model.state_dict(), before)


@pytest.mark.parametrize(
    ("change", "text"),
    [
        (lambda model: model.last.bias.data.fill_(1e5), "'last.bias' holds values beyond"),
        (lambda model: setattr(model, "last", nn.LazyLinear(3)), "'last.weight' has no shape"),
    ],
)
def test_model_that_cannot_be_cast_is_left_alone(change, text):
    model = Net()
    change(model)
    with pytest.raises(ValueError, match=text):
        prepare(model)
    assert type(model) is Net and model.first.weight.dtype == float32


@pytest.mark.parametrize("dtype", [float16, bfloat16])
@pytest.mark.parametrize(
    "wrap", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm], ids=["hook", "new"]
)
def test_spectral_and_instance_norm_train_at_o2(wrap, dtype):
    norm = nn.InstanceNorm1d(3, affine=True, track_running_stats=True)
    model = nn.Sequential(norm, wrap(nn.Linear(8, 8)))
    mp = prepare(model, dtype=dtype, loss_scale=8)
    mp.backward(model(torch.randn(2, 3, 8)).float().square().mean())
    assert 0 < mp.step().grad_norm < math.inf


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_members_of_a_container_are_wrapped(level):
    models = nn.ModuleDict({"one": nn.Linear(4, 4), "more": nn.ModuleList([nn.Linear(4, 4)])})
    prepare(models, level)
    assert {model(torch.ones(4)).dtype for model in (models.one, *models.more)} == {float16}


def test_a_data_parallel_replica_takes_its_device_from_keywords():
    model = Calls().to("meta")
    prepare(model, "O1")
    replica, input = model._replicate_for_data_parallel(), torch.ones(4, device="meta")
    replica._modules = {}  # a replica's own members list no parameters either
    assert not replica(lambda *_: torch.is_autocast_enabled("cpu"), input=input)

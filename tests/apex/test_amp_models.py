"""What `amp.initialize` does to models and functions."""

import copy
import inspect
import pickle
import types
from collections import OrderedDict

import pytest
import torch
import torch.nn.functional as F
from torch import bfloat16, float16, float32, nn

from apex import amp
from apex.optimizers import FP16_Optimizer, FusedAdam
from tests.amp.test_instance_forward import INPUT, Doubled, hooked, replaced
from tests.apex.models import backward, network, scale_of

pytestmark = pytest.mark.filterwarnings("error")


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def dtype_inside(model):
    seen = []
    handle = model[0].register_forward_hook(lambda *args: seen.append(args[2].dtype))
    model(torch.randn(8, 12))
    handle.remove()
    return seen[0]


@pytest.mark.parametrize(
    ("level", "overrides", "weights", "products", "batch_norm", "masters", "scale"),
    [
        ("O0", {}, float32, float32, float32, False, 1),
        ("O1", {}, float32, float16, float32, False, 2**16),
        ("O2", {}, float16, float16, float32, True, 2**16),
        ("O3", {}, float16, float16, float16, False, 1),
        ("O1", {"loss_scale": "128.0"}, float32, float16, float32, False, 128),
        ("O1", {"patch_torch_functions": "False"}, float32, float32, float32, False, 2**16),
        ("O1", {"max_loss_scale": 64}, float32, float16, float32, False, 64),
        ("O2", {"cast_model_type": bfloat16}, bfloat16, bfloat16, float32, True, 2**16),
        ("O2", {"master_weights": False}, float16, float16, float32, False, 2**16),
        ("O3", {"keep_batchnorm_fp32": "True"}, float16, float16, float32, False, 1),
        ("O3", {"loss_scale": "dynamic"}, float16, float16, float16, False, 2**16),
    ],
)
def test_levels(level, overrides, weights, products, batch_norm, masters, scale):
    model = network()
    optimizer, keys, start = sgd(model), list(model.state_dict()), model[0].weight.detach().clone()
    assert amp.initialize(model, optimizer, opt_level=level, **overrides) == (model, optimizer)
    assert (model[0].weight.dtype, model[1].weight.dtype) == (weights, batch_norm)
    assert dtype_inside(model) == products
    assert model(torch.randn(8, 12)).dtype == float32
    assert scale_of() == scale
    first = next(amp.master_params(optimizer))
    assert (first is not model[0].weight) == masters
    assert not masters or torch.equal(first, start.to(weights).float())
    assert list(model.state_dict()) == keys
    assert {value.dtype for value in model.state_dict().values()} == {float32, torch.int64}


def test_it_returns_what_it_was_given():
    models = [network(), network()]
    optimizers = [sgd(model) for model in models]
    assert amp.initialize(models[0]) is models[0]
    assert amp.initialize(models) is models
    assert amp.initialize(models, optimizers) == (models, optimizers)


def test_disabled_changes_nothing():
    model = network()
    optimizer = sgd(model)
    assert amp.initialize(model, optimizer, enabled=False, opt_level="O2") == (model, optimizer)
    loss = model(torch.randn(8, 12)).sum()
    with amp.scale_loss(loss, optimizer) as scaled_loss:
        assert scaled_loss is loss
    assert dtype_inside(model) == float32
    assert next(amp.master_params(optimizer)) is model[0].weight


@pytest.mark.parametrize("dtype", [float16, torch.float64])
def test_o0_casts_weights_buffers_and_inputs_to_fp32(dtype):
    model = amp.initialize(network().to(dtype), opt_level="O0")
    assert model[1].running_mean.dtype == float32
    assert model(torch.randn(8, 12, dtype=dtype)).dtype == float32


def test_cast_model_outputs():
    model = amp.initialize(network(), opt_level="O1", cast_model_outputs=float16)
    assert model(torch.randn(8, 12)).dtype == float16


class Output(OrderedDict):
    """As a Hugging Face output is: a mapping with a class of its own."""


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(4, 4), nn.Linear(4, 4)
        self.decoder.weight = self.encoder.weight
        self.register_buffer("table", torch.randn(4))

    def forward(self, input, scale=1):
        return Output(logits=[self.decoder(self.encode(input) + self.table)], count=torch.tensor(3))

    def encode(self, input):
        return self.encoder(input)


def test_o2_keeps_the_outputs_class_the_signature_and_ties():
    model = amp.initialize(Tied(), opt_level="O2")
    output, state = model(torch.randn(2, 4)), model.state_dict()
    assert type(output) is Output
    assert (output["logits"][0].dtype, output["count"].dtype) == (float32, torch.int64)
    assert list(inspect.signature(model.forward).parameters) == ["input", "scale"]
    assert state["encoder.weight"].data_ptr() == state["decoder.weight"].data_ptr()


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_runs_its_own_weights(level, duplicate):
    model, input = amp.initialize(network(), opt_level=level), torch.randn(8, 12)
    twin, expected = duplicate(model), model(input)
    nn.init.zeros_(model[4].weight)
    assert torch.equal(twin(input), expected)
    assert twin.state_dict()["0.weight"].dtype == float32


def test_o1_leaves_the_rest_of_the_process_alone():
    model, input = Tied(), torch.randn(2, 4)
    model, optimizer = amp.initialize(model, sgd(model), opt_level="O1", loss_scale=8)
    with pytest.raises(RuntimeError):
        model(torch.randn(2, 5))
    assert model.encode(input).dtype == (input @ input.T).dtype == float32
    # Neither op takes fp16 with fp32.
    logits = model(input)["logits"][0] @ torch.randn(4, 4)
    backward(F.binary_cross_entropy(logits.sigmoid(), torch.rand(2, 4)), optimizer)
    assert model.encoder.weight.grad.isfinite().all()


def test_the_members_of_a_module_list_are_cast():
    models = amp.initialize(nn.ModuleList([network(), network()]), opt_level="O2")
    assert [model(torch.randn(8, 12)).dtype for model in models] == [float32, float32]


def test_disable_casts_around_and_inside_forward():
    class Model(nn.Linear):
        def forward(self, input):
            with amp.disable_casts():
                inside = super().forward(input).dtype
            return inside, super().forward(input).dtype

    model, input = amp.initialize(Model(4, 4)), torch.randn(4)
    with amp.disable_casts():
        assert model(input) == (float32, float32)
    assert model(input) == (float32, float16)


@pytest.mark.parametrize(
    ("kind", "given", "expected"),
    [
        ("half", (float32, float32), float16),
        ("float", (float16, float16), float32),
        ("promote", (float16, float32), float32),
        ("promote", (float16, float16), float16),
    ],
)
@pytest.mark.parametrize("registers", [False, True])
def test_casting_functions_act_only_under_o1(kind, given, expected, registers):
    def dtypes(first, *, rest):
        return first.dtype, rest[0].dtype, rest[1].dtype

    module = types.SimpleNamespace(dtypes=dtypes)
    if registers:
        getattr(amp, f"register_{kind}_function")(module, "dtypes")
    else:
        module.dtypes = getattr(amp, f"{kind}_function")(dtypes)

    def call():
        first, second = (torch.ones(1, dtype=dtype) for dtype in given)
        return module.dtypes(first, rest=[second, torch.tensor(1)])

    assert call() == (*given, torch.int64)
    amp.initialize(network(), opt_level="O1")
    assert call() == (expected, expected, torch.int64)
    amp.initialize(network(), opt_level="O2")
    assert call() == (*given, torch.int64)


def test_a_cast_function_s_writes_reach_its_caller():
    amp.initialize(network(), opt_level="O1")
    cache = {"given": torch.ones(2)}
    amp.half_function(lambda cache: cache.update(added=cache["given"] * 2))(cache)
    assert (cache["given"].dtype, cache["added"].tolist()) == (float32, [2, 2])


@pytest.mark.parametrize("kind", [torch.optim.SGD, FusedAdam])
def test_an_edit_of_the_masters_reaches_the_model_and_is_kept(kind):
    model = nn.Linear(4, 4)
    model, optimizer = amp.initialize(model, kind(model.parameters(), lr=0), opt_level="O2")
    for master in amp.master_params(optimizer):
        master.data.fill_(0.3)
    assert model.weight.eq(0.3).all()
    with amp.scale_loss(model(torch.ones(4)).sum() * 1e-3, optimizer) as scaled:
        scaled.backward()
    optimizer.step()
    assert all(master.eq(0.3).all() for master in amp.master_params(optimizer))


def test_a_float_function_computes_in_fp32_inside_forward():
    class Model(nn.Linear):
        def forward(self, input):
            return amp.float_function(torch.matmul)(super().forward(input), self.weight).dtype

    assert amp.initialize(Model(4, 4))(torch.randn(4)) == float32


@pytest.mark.parametrize(
    "options",
    [
        {"opt_level": "02"},
        {"loss_scale": "large"},
        {"loss_scale": 0},
        {"min_loss_scale": -1},
        {"keep_batchnorm_fp32": "yes"},
        {"cast_model_type": torch.int8},
        {"cast_model_outputs": "half"},
        {"num_losses": 0},
        {"master_weights": True, "opt_level": "O1"},
        {"keep_batchnorm_fp32": False, "opt_level": "O1"},
    ],
    ids=str,
)
def test_a_bad_option_is_named_and_changes_nothing(options):
    model = network()
    with pytest.raises(ValueError, match=next(iter(options))):
        amp.initialize(model, sgd(model), **{"opt_level": "O2"} | options)
    assert dtype_inside(model) == float32


def test_calls_in_the_wrong_order_are_refused():
    model = network()
    optimizer, loss = sgd(model), torch.ones((), requires_grad=True)
    with pytest.raises(RuntimeError, match=r"amp.initialize\(model, optimizer\) first"):
        backward(loss, optimizer)
    with pytest.raises(RuntimeError, match="already wrapped in DataParallel"):
        amp.initialize(nn.DataParallel(model))
    with pytest.raises(TypeError, match="FP16_Optimizer"):
        amp.initialize(model, FP16_Optimizer(sgd(model)))
    amp.initialize(model, optimizer)
    with pytest.raises(RuntimeError, match="only once"):
        amp.initialize(model, optimizer)
    with pytest.raises(RuntimeError, match="use only one"):
        FP16_Optimizer(optimizer)
    with pytest.raises(RuntimeError, match="not passed to"):
        backward(loss, sgd(model))
    with pytest.raises(ValueError, match="num_losses=1"):
        backward(loss, optimizer, loss_id=1)


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("make", [replaced, hooked])
def test_a_forward_that_is_set_on_the_instance_trains_as_one_in_a_class(make, level):
    results = []
    for model in (make(), Doubled()):
        amp.initialize(model, optimizer := sgd(model), opt_level=level, loss_scale=8)
        backward(model(INPUT).square().mean(), optimizer)
        optimizer.step()
        results.append([model.state_dict(), model(INPUT)])
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert not torch.allclose(model(INPUT), Doubled()(INPUT), atol=0.01)


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_binary_cross_entropy_on_fp32_inputs_inside_forward(backend, level):
    class Scores(nn.Linear):
        def forward(self, input):
            scores = super().forward(input).float().sigmoid()
            return F.binary_cross_entropy(scores, self.target)

    model, input = Scores(4, 3), backend.randn(5, 4)
    model.register_buffer("target", torch.rand(5, 3))
    expected = model.to(backend.device)(input).item()
    model, optimizer = amp.initialize(model, sgd(model), opt_level=level, loss_scale=8.0)
    loss = model(input)
    backward(loss, optimizer)
    assert loss.item() == pytest.approx(expected, rel=2**-9)
    assert all(param.grad.any() for param in amp.master_params(optimizer))


def test_a_second_initialize_adds_no_second_hook():
    model = network()
    for _ in range(2):
        amp.initialize(model, opt_level="O2")
    assert len(model._state_dict_hooks) == 1

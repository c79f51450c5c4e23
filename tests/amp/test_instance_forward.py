"""A forward that is set on the instance runs in the model's precision, and is given back."""

import copy
import inspect
import pickle
import types

import pytest
import torch
from torch import float16, float32, nn

from halfstep.amp import MixedPrecision
from tests.optimizers.reference import assert_identical

INPUT = torch.randn(4, 6, generator=torch.Generator().manual_seed(0))


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList([nn.Linear(6, 8), nn.Linear(8, 3)])

    def forward(self, input, labels=None):
        return self.layers[1](self.layers[0](input).tanh())


class Doubled(Plain):
    def forward(self, input, labels=None):
        assert labels is None or labels.dtype == float32
        return 2 * Plain.forward(self, input)


def replaced():
    """As TRL and Liger do it."""
    model = Plain()
    model.forward = types.MethodType(Doubled.forward, model)
    return model


def hooked():
    """As ``device_map`` does it, to every module."""
    hooks, model = pytest.importorskip("accelerate.hooks"), Doubled()
    for module in model.modules():
        hooks.add_hook_to_module(module, hooks.ModelHook())
    return model


def wrap(model, level, **options):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return MixedPrecision(model, optimizer, level, loss_scale=8, **options)


@pytest.mark.parametrize("kept", [(), "layers"])
@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("make", [replaced, hooked])
def test_it_trains_as_the_same_forward_in_a_class_does(backend, make, level, kept):
    results, input = [], INPUT.to(backend.device)
    for model in (make().to(backend.device), Doubled().to(backend.device)):
        before = [vars(module).get("forward") for module in model.modules()]
        mp = wrap(model, level, keep_fp32=kept)
        assert list(inspect.signature(model.forward).parameters) == ["input", "labels"]
        for call in (model, model.forward):
            output = call(input, input)
            assert output.dtype == (float32 if kept else float16)
            mp.backward(output.float().square().mean())
            assert not mp.step().skipped
            with mp.fp32_model():
                assert model(input).dtype == float32
        mp.release()
        assert [vars(module).get("forward") for module in model.modules()] == before
        results.append([model.state_dict(), model(input)])
    assert_identical(*results)


def test_a_copy_and_a_pickle_run_their_own_weights():
    model = Plain()
    model.forward = model.layers[0].forward
    wrap(model, "O2")
    expected, twins = model(INPUT), [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    nn.init.zeros_(model.layers[0].weight)
    for twin in twins:
        assert_identical(twin(INPUT), expected)


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("make", [replaced, hooked])
def test_it_compiles_whole(make, level):
    torch.compiler.reset()
    wrap(model := make(), level)
    assert_identical(torch.compile(model, fullgraph=True, backend="eager")(INPUT), model(INPUT))


def test_one_that_is_set_later_stays_outside_and_outlasts_release():
    mp, seen = wrap(model := Plain(), "O2"), []
    inner = model.forward
    outer = model.forward = lambda input: seen.append(input.dtype) or inner(input)
    with mp.fp32_model():
        pass
    assert model(INPUT).dtype == float16
    mp.release()
    assert model.forward is outer and model(INPUT).dtype == float32 and seen == [float32] * 2

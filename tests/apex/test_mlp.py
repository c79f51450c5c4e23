import copy

import pytest
import torch
from torch import float16, float32

from apex._autocast_utils import _cast_if_autocast_enabled, _get_current_dtype
from apex.mlp import MLP, MlpFunction
from tests.apex.reference import exact
from tests.support.compare import assert_close

ACTIVATIONS = {"none": lambda x: x, "relu": lambda x: x.clamp(min=0), "sigmoid": torch.sigmoid}


class ThroughItsOwnFunction(torch.autograd.Function):
    """As NVIDIA's DLRM calls it."""

    forward, backward = MlpFunction.forward, MlpFunction.backward


@pytest.mark.parametrize("function", [None, MlpFunction, ThroughItsOwnFunction])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_it_follows_float64(backend, activation, bias, function):
    mlp = copy.deepcopy(MLP([7, 9, 4], bias, activation)).to(backend.device)
    names = [f"{kind}_{i}" for i in range(2) for kind in ("weight", "bias")[: 1 + bias]]
    assert list(mlp.state_dict()) == names
    ours = [backend.randn(5, 7).requires_grad_(), *mlp.weights, *mlp.biases]
    theirs = [exact(tensor).requires_grad_() for tensor in ours]
    output = function.apply(mlp.bias, mlp.activation, *ours) if function else mlp(ours[0])
    expected = theirs[0]
    for layer in (1, 2):
        expected = expected @ theirs[layer].T + (theirs[layer + 2] if bias else 0)
        expected = ACTIVATIONS[activation](expected)
    for result in (output, output, expected, expected):
        result.square().sum().backward(retain_graph=True)
    assert_close(output, expected)
    for actual, wanted in zip(ours, theirs, strict=True):
        assert_close(actual.grad, wanted.grad)


@pytest.mark.parametrize("options", [{"activation": "gelu"}, {"mlp_sizes": [4]}], ids=str)
def test_bad_options_are_named(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        MLP(**{"mlp_sizes": [4, 4]} | options)


def test_autocast_helpers(backend):
    given = backend.randn(2), [backend.randn(2).double(), backend.randn(2).long()], 0.1
    assert _cast_if_autocast_enabled(*given)[0] is given[0] and _get_current_dtype() == float32
    with torch.autocast(backend.device.type, float16):
        cast, others, number = _cast_if_autocast_enabled(*given)
        assert _get_current_dtype() == float16
    assert torch.equal(cast, given[0].half()) and cast.dtype == float16 and number == 0.1
    assert [tensor.dtype for tensor in others] == [torch.float64, torch.int64]

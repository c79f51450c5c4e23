"""torch's parametrizations change a module's class, as wrapping and fusing do."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.nn.utils.parametrizations import weight_norm

from halfstep.amp.forward.policy import Policy
from halfstep.normalization import FusedLayerNorm, fuse_norms


class Double(nn.Module):
    def forward(self, weight):
        return 2 * weight


def doubled(layer):
    return parametrize.register_parametrization(layer, "weight", Double())


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("add", [doubled, weight_norm])
@pytest.mark.parametrize("wraps_first", [False, True])
def test_a_module_stays_wrapped_as_parametrizations_come_and_go(level, add, wraps_first):
    layer, input = nn.Linear(4, 4), torch.randn(3, 4)
    expected = add(copy.deepcopy(layer))(input).half()
    steps = [Policy.of_level(level, torch.float16).apply, add]
    for step in steps if wraps_first else reversed(steps):
        step(layer)
    torch.testing.assert_close(layer(input), expected, atol=4e-3, rtol=0)

    parametrize.remove_parametrizations(layer, "weight")
    assert type(layer).__name__ == "Linear"
    torch.testing.assert_close(layer(input), expected, atol=4e-3, rtol=0)
    if add is doubled:  # weight_norm leaves a hook that cannot be pickled
        assert torch.equal(pickle.loads(pickle.dumps(layer))(input), layer(input))
    Policy.remove(layer, {})
    assert type(layer) is nn.Linear


@pytest.mark.parametrize("wraps_first", [False, True])
def test_a_parametrized_module_can_be_unwrapped(wraps_first):
    layer, input = nn.Linear(4, 4), torch.randn(3, 4)
    expected = doubled(copy.deepcopy(layer))(input)
    steps = [Policy.of_level("O1", torch.float16).apply, doubled]
    for step in steps if wraps_first else reversed(steps):
        step(layer)
    Policy.remove(layer, {})
    assert torch.equal(layer(input), expected)
    assert type(parametrize.remove_parametrizations(layer, "weight")) is nn.Linear


def test_a_copy_that_shares_torch_s_class_is_not_wrapped_too():
    layer, input = doubled(nn.Linear(4, 4)), torch.randn(3, 4)
    other = copy.deepcopy(layer)
    Policy.of_level("O1", torch.float16).apply(layer)
    assert (layer(input).dtype, other(input).dtype) == (torch.float16, torch.float32)
    assert parametrize.type_before_parametrizations(other) is nn.Linear
    assert torch.equal(copy.deepcopy(layer)(input), layer(input))


def test_a_parametrized_norm_is_fused():
    norm, input = doubled(nn.LayerNorm(4)), torch.randn(3, 4)
    expected = norm(input)
    torch.testing.assert_close(fuse_norms(norm)(input), expected)
    assert type(parametrize.remove_parametrizations(norm, "weight")) is FusedLayerNorm

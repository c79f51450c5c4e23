"""A weight that was saved in 16 bits with a master resumes whole where it is now fp32."""

import pytest
import torch
from torch import bfloat16, float16, nn

from apex import optimizers as apex
from halfstep.core.optimizer_state.saved_precision import (
    restore_precision,
    restore_precision_on_load,
)
from tests.amp.models import ADAMS, Run
from tests.optimizers.reference import assert_identical, through_a_file

CHANGES = {"O1": {"level": "O1"}, "O0": {"level": "O0"}, "kept": {"keep_fp32": ["norm", "last"]}}
ORDERS = pytest.mark.parametrize("order", [("model", "mp"), ("mp", "model")], ids="-".join)


@ORDERS
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("dtype", [float16, bfloat16])
@pytest.mark.parametrize("kind", [*ADAMS, apex.FusedAdam])
def test_resumes_with_the_digits_of_the_master(backend, kind, dtype, change, order):
    source = Run(backend.device, "O2", kind, dtype=dtype).train(range(2))
    source.model.last.bias.data[0] = 7.0  # which its master has not seen yet
    saved = through_a_file(source.state())
    resumed = Run(backend.device, optimizer=kind, seed=1, dtype=dtype, **CHANGES[change])
    resumed.load(saved, order)
    assert resumed.model.last.weight.dtype == torch.float32
    assert_identical(resumed.mp.fp32_state_dict(), source.mp.fp32_state_dict())
    state = resumed.train([2]).state()["mp"]["optimizer"]["state"]["5"]
    assert "master" not in state
    assert not torch.equal(
        state["exp_avg"].cpu(), saved["mp"]["optimizer"]["state"]["5"]["exp_avg"]
    )


@ORDERS
@pytest.mark.parametrize("kind", ADAMS)
def test_other_weights_than_the_saved_ones_stay(kind, order):
    source = Run("cpu", "O2", kind).train(range(2))
    other = {key: value + 1e-3 for key, value in source.mp.fp32_state_dict().items()}
    other["last.bias"][0] = source.model.last.bias[0].item()
    resumed = Run("cpu", "O1", kind).load({**source.state(), "model": other}, order)
    assert_identical(resumed.model.state_dict(), other)


def test_a_later_load_of_the_model_is_served_until_the_handle_is_removed():
    model = nn.Linear(4, 3)
    master = torch.randn(3, 4)
    expected, rounded = master.clone(), {"weight": master.half(), "bias": torch.zeros(3)}
    handle = restore_precision_on_load(model, {model.weight: master})
    master.zero_()  # it belongs to the caller
    model.load_state_dict(rounded)
    assert torch.equal(model.weight, expected)
    handle.remove()
    model.load_state_dict(rounded)
    assert torch.equal(model.weight, expected.half().float())


def test_infinite_weights_do_not_hide_the_others():
    master = torch.tensor([-torch.inf, 0.1234567, 1e-9])
    param = nn.Parameter(master.half().float())
    restore_precision({param: master})
    assert torch.equal(param, master)

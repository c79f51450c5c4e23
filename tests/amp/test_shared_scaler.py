"""Steps whose backward did not go through their own MixedPrecision."""

import pytest
import torch

from halfstep.amp import LossScaler, MixedPrecision
from tests.amp.models import ADAMS, Run, Weights


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", ADAMS)
def test_two_optimizers_on_one_loss_divide_by_its_scale(backend, kind):
    model, scaler = Weights(backend.device, (4,), (4,)), LossScaler(16, growth_interval=3)
    first, second = (MixedPrecision(model, kind([p]), "O2", loss_scale=scaler) for p in model)
    for _ in range(4):
        first.backward(model([torch.ones(4, device=backend.device)] * 2))
        assert [mp.step().grad_norm for mp in (first, second)] == [2, 2]
    assert scaler.get_scale() > 16


@pytest.mark.parametrize("steps", [0, 1])
def test_a_loss_that_was_not_scaled_gets_a_warning(steps):
    run = Run("cpu").train(range(steps))
    run.loss(0).backward()
    with pytest.warns(RuntimeWarning, match=r"call mp\.backward"):
        run.mp.step()


@pytest.mark.filterwarnings("error")
def test_the_scaler_s_own_scale_method_will_do():
    scaler = LossScaler(16, growth_interval=1)
    ours, usual = Run("cpu", loss_scale=scaler), Run("cpu", loss_scale=16)
    for step in range(2):
        scaler.scale(ours.loss(step)).backward()
        usual.mp.backward(usual.loss(step))
        assert ours.mp.step().grad_norm == pytest.approx(usual.mp.step().grad_norm, rel=2**-8)

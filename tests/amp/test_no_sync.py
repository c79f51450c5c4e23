"""With FusedAdam on a cuda device, a step reads no value back, even to watch for divergence."""

import contextlib
import math
from unittest import mock

import pytest
import torch
from torch import nn

from halfstep.amp import DivergenceError, LossScaler
from halfstep.amp.step import scale_state
from tests.amp.models import LEVELS, Run
from tests.optimizers.reference import assert_identical
from tests.support.backends import AVAILABLE, ON_CUDA_DEVICE
from tests.support.device_features import CudaFeatures, EmulatedFeatures

pytestmark = pytest.mark.parametrize(
    "backend", [name for name in AVAILABLE if name in ("emulator", *ON_CUDA_DEVICE)], indirect=True
)


class LateReading:
    """Stands for a copy of the count of skips, which arrives at the third step after it began."""

    def __init__(self, counter):
        self.counter, self.copy, self.steps = counter, None, 0

    def after_step(self):
        self.steps += 1
        if self.copy is None or self.steps < 3:
            return None
        bound, self.copy = self.copy.tolist() + self.steps, None
        return bound

    def request(self):
        if self.copy is None:
            self.copy, self.steps = self.counter.clone(), 0


@contextlib.contextmanager
def scale_on_a_gpu(backend, scaler):
    """On the emulator, have the scale take its CUDA branch."""
    if backend.device.type == "cuda":
        yield
        return
    value = scaler._state.value
    with (
        mock.patch.object(torch.Tensor, "is_cuda", property(lambda tensor: tensor is value)),
        mock.patch.object(scale_state, "_Reading", LateReading),
        mock.patch.object(scale_state.ScaleState, "is_capturing", return_value=False),
    ):
        yield


def forbid_syncs(backend):
    return (CudaFeatures() if backend.device.type == "cuda" else EmulatedFeatures()).forbid_syncs()


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("style", ["step", "unscale_ and clip"])
def test_steps_read_nothing_back(backend, level, style):
    def train(guarded):
        scaler = LossScaler(1024.0, growth_interval=2)
        run = Run(backend.device, level, loss_scale=scaler, max_grad_norm=0.5)
        for step, factor in enumerate([1, math.inf, 1, 1, 1]):
            loss = run.loss(step) * factor
            with contextlib.ExitStack() as guards:
                if guarded:
                    guards.enter_context(scale_on_a_gpu(backend, scaler))
                    guards.enter_context(forbid_syncs(backend))
                run.mp.backward(loss)
                if style != "step":
                    run.mp.unscale_()
                    nn.utils.clip_grad_norm_(run.mp.master_params(), 0.1)
                run.mp.step()
        return run.state()

    expected = train(guarded=False)  # takes the first-use checks
    assert expected["mp"]["optimizer"]["state"]["0"]["step"] == 4
    assert_identical(train(guarded=True), expected)
    backend.assert_ran("amp/scaled_norms", "optimizers/adam")


def test_loss_scaler_reads_nothing_back(backend):
    run, scaler = Run(backend.device, "O1").train([0]), LossScaler(1024.0)
    scaler.scale(run.loss(1)).backward()
    with scale_on_a_gpu(backend, scaler), forbid_syncs(backend):
        scaler.step(run.optimizer)
        scaler.update()
    assert run.optimizer.state[run.model.last.bias]["step"] == 2


def test_only_skips_that_come_near_the_limit_make_the_host_wait(backend):
    scaler = LossScaler(1.0, max_skipped_steps=10)
    run = Run(backend.device, loss_scale=scaler).train([0])

    def step(factor):
        run.mp.backward(run.model.last.bias.float().sum() * factor)
        run.mp.step()

    with scale_on_a_gpu(backend, scaler):
        with forbid_syncs(backend):
            for factor in ([math.inf] * 3 + [1]) * 8:
                step(factor)
                wait_for_the_device(backend)
        with pytest.raises(DivergenceError, match=r"last\.bias"):
            for _ in range(20):
                step(math.inf)
    assert run.state()["mp"]["steps"] == 1 + 32 + 10


def wait_for_the_device(backend):
    """So that a busy GPU cannot fall ten steps behind. The sync debug mode lets this through."""
    if backend.device.type == "cuda":
        event = torch.cuda.Event()
        event.record()
        event.synchronize()

"""With FusedAdam on the CUDA path, a step reads no value back; divergence is found by polling."""

import contextlib
import math
from unittest import mock

import pytest
import torch
from torch import nn

from halfstep.amp import DivergenceError, LossScaler
from tests.amp.models import LEVELS, Run
from tests.optimizers.reference import assert_identical
from tests.support.backends import AVAILABLE
from tests.support.device_features import CudaFeatures, EmulatedFeatures

pytestmark = pytest.mark.parametrize(
    "backend", [name for name in AVAILABLE if name in ("emulator", "cuda")], indirect=True
)


class Pinned:
    """Stands for pinned memory and its event: a copy arrives at the third query after it."""

    def __init__(self):
        self.value, self.under_way, self.delay = 0, 0, 0

    def copy_(self, source, non_blocking):
        assert non_blocking
        self.under_way = source.clone()

    def record(self):
        self.delay = 3

    def query(self):
        self.delay -= 1
        return self.delay <= 0

    def __int__(self):
        assert self.delay <= 0, "read before the copy had arrived"
        return int(self.under_way.tolist()) if torch.is_tensor(self.under_way) else 0


@contextlib.contextmanager
def scale_on_a_gpu(backend, scaler, capturing=False):
    """On the emulator, have the scale take its CUDA branch."""
    if backend.name == "cuda":
        yield
        return
    pinned, value = Pinned(), scaler._scale.value
    scaler._scale._reading = pinned, pinned
    with (
        mock.patch.object(torch.Tensor, "is_cuda", property(lambda tensor: tensor is value)),
        mock.patch("torch.cuda.device", lambda device: contextlib.nullcontext()),
        mock.patch("torch.cuda.is_current_stream_capturing", return_value=capturing),
    ):
        yield


def forbid_syncs(backend):
    return (CudaFeatures() if backend.name == "cuda" else EmulatedFeatures()).forbid_syncs()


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
    backend.assert_ran("amp/measure", "optimizers/adam")


def test_loss_scaler_reads_nothing_back(backend):
    run, scaler = Run(backend.device, "O1").train([0]), LossScaler(1024.0)
    scaler.scale(run.loss(1)).backward()
    with scale_on_a_gpu(backend, scaler), forbid_syncs(backend):
        scaler.step(run.optimizer)
        scaler.update()
    assert run.optimizer.state[run.model.last.bias]["step"] == 2


def test_divergence_is_found_a_few_steps_late(backend):
    scaler = LossScaler(1.0, max_skipped_steps=5)
    run = Run(backend.device, loss_scale=scaler)
    with scale_on_a_gpu(backend, scaler), pytest.raises(DivergenceError, match=r"first\.weight"):
        for _ in range(20):
            run.train([0], overflow_at=0)
    assert run.state()["mp"]["steps"] > 5

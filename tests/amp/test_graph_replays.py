"""What the host keeps track of goes on under CUDA graph replays."""

import math

import pytest
import torch

from halfstep.amp import DivergenceError, LossScaler, TensorBoardLogger
from halfstep.optimizers import FusedAdam
from tests.support.backends import AVAILABLE, ON_CUDA_DEVICE
from tests.support.device_features import CudaFeatures
from tests.support.training import Training, make_batches

pytestmark = pytest.mark.parametrize(
    "backend", [name for name in AVAILABLE if name in ON_CUDA_DEVICE], indirect=True
)


class Writer:
    def __init__(self):
        self.scalars = {}

    def add_scalar(self, tag, value, step):
        self.scalars.setdefault(tag, {})[step] = value

    def add_histogram_raw(self, *args, **kwargs):
        pass

    def flush(self):
        pass


def logged_run(device, batches, replays):
    training, writer = Training(device), Writer()
    logger = TensorBoardLogger(training.mp, writer, every=5)
    with CudaFeatures().side_stream():
        training.run(batches[:2] if replays else batches)
    if replays:
        result, replay = CudaFeatures().capture(lambda: training.update()[1])
        for batch in batches[2:]:
            training.feed(batch)
            replay()
            training.mp.after_replay(result)
    logger.close()
    scalars = {tag: values for tag, values in writer.scalars.items() if tag.startswith("amp/")}
    return training.mp.state_dict()["steps"], scalars


def test_the_step_count_and_the_log_are_those_of_an_eager_run(backend):
    batches = make_batches(backend.device)
    steps, scalars = logged_run(backend.device, batches, replays=True)
    assert (steps, scalars["amp/skipped_steps"][8]) == (8, 1)
    assert (steps, scalars) == logged_run(backend.device, batches, replays=False)


def test_divergence_is_raised_on_its_step(backend):
    training = Training(backend.device)
    with CudaFeatures().side_stream():
        training.run(make_batches(backend.device)[:1])
    result, replay = CudaFeatures().capture(lambda: training.update()[1])
    training.input.fill_(math.nan)
    with pytest.raises(DivergenceError, match="'gain'"):
        for _ in range(100):
            replay()
            training.mp.after_replay(result)
    assert training.mp.state_dict()["steps"] == 1 + 10 + 50  # the scale halves ten times first


def test_a_loss_scaler_on_its_own(backend):
    weight = torch.nn.Parameter(backend.randn(5))
    optimizer = FusedAdam([weight], lr=torch.tensor(0.1, device=backend.device))
    scaler, factor = LossScaler(1.0, max_skipped_steps=3), backend.randn()

    def step():
        optimizer.zero_grad()
        scaler.scale((weight * factor).sum()).backward()
        scaler.step(optimizer)
        scaler.update()

    with CudaFeatures().side_stream():
        step()
    with pytest.raises(RuntimeError, match="captured in a CUDA graph"):
        scaler.after_replay()
    _, replay = CudaFeatures().capture(step)
    factor.fill_(math.nan)
    for _ in range(2):
        replay()
        scaler.after_replay()
    replay()
    with pytest.raises(DivergenceError):
        scaler.after_replay()

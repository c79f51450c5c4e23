"""All ranks raise DivergenceError on one step, however far behind their devices are."""

import itertools
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from halfstep.amp import DivergenceError, LossScaler
from tests.amp.models import Run
from tests.support.backends import AVAILABLE
from tests.support.ranks import run_ranks


def steps_that_raise(backend):
    """The second rank's copies to the host arrive late, and only the first rank has NaN losses."""
    queries, raised = itertools.count(1), []
    period = 7 if dist.get_rank() else 1

    class Event(torch.cuda.Event):
        def query(self):
            return next(queries) % period == 0 and super().query()

    run = Run(backend.device, loss_scale=LossScaler(4.0, max_skipped_steps=10))
    with mock.patch.object(torch.cuda, "Event", Event):
        for step in range(1, 25):
            run.mp.backward(run.loss(step) * (1 if dist.get_rank() else math.nan))
            try:
                run.mp.step()
            except DivergenceError:
                raised.append(step)
    backend.assert_ran("amp/scaled_norms", "optimizers/adam")
    return raised


@pytest.mark.extended
@pytest.mark.parametrize("backend", AVAILABLE)
def test_both_ranks_raise_on_the_step_that_reaches_the_limit(backend):
    assert run_ranks(2, backend, steps_that_raise) == [[12, 22]] * 2  # after two halvings

"""The run that each trainer drives, with no trainer."""

import pytest
import torch

from halfstep.amp import LossScaler
from halfstep.amp.hosted import HostedRun, Settings
from tests.amp.models import ADAMS, Run
from tests.optimizers.reference import assert_identical


@pytest.mark.parametrize("kind", ADAMS)
@pytest.mark.parametrize("casts_first", [True, False])
@pytest.mark.parametrize("exact_frozen", [True, False])
def test_it_takes_the_steps_of_mixed_precision(backend, kind, casts_first, exact_frozen):
    expected, ours = Run(backend.device, "O2", kind, max_grad_norm=0.1), Run(backend.device, "O0")
    ours.mp.release()
    scaler = LossScaler(1024.0, growth_interval=3)
    settings = Settings("O2", torch.float16, scaler, True, (), exact_frozen)
    run = HostedRun(ours.model, settings, "") if casts_first else None
    optimizer = kind(ours.model.parameters(), lr=0.01)
    run = run or HostedRun(ours.model, settings, "", optimizer)
    run.use([optimizer])
    for step in range(5):
        factor = torch.inf if step == 1 else 1
        expected.mp.backward(expected.loss(step) * factor)
        with run.backward(ours.loss(step) * factor) as scaled:
            scaled.backward()
        assert run.can_clip_in_step(optimizer, ours.model.parameters()) == (kind is ADAMS[0])
        checked = [run.grad_norm(optimizer), run.step(optimizer, 0.1)]
        result = expected.mp.step()
        assert_identical(checked, [result.grad_norm, result.skipped])
    run.release()
    assert_identical(ours.model.state_dict(), expected.mp.fp32_state_dict())
    assert (settings.skipped_steps(), scaler.get_scale()) == (1, 1024)
    backend.assert_ran("amp/scaled_norms")


def test_gradients_that_were_kept_and_zeroed_may_be_stepped_with_no_new_pass(backend):
    ours = Run(backend.device, "O0")
    ours.mp.release()
    settings = Settings("O1", torch.float16, 128.0, True, (), True)
    run = HostedRun(ours.model, settings, "", ours.optimizer)
    with run.backward(ours.loss(0)) as scaled:
        scaled.backward()
    run.step(ours.optimizer, None, keep_grads=True)
    ours.optimizer.zero_grad(set_to_none=False)
    assert not run.step(ours.optimizer, None, keep_grads=True)

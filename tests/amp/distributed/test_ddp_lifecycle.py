"""DDP with uneven inputs, and with a model that goes back to fp32."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel

from halfstep.amp import MixedPrecision
from halfstep.optimizers import FusedAdam
from tests.amp.distributed.runs import Run, flat_weights
from tests.amp.models import ADAMS, Net
from tests.optimizers.reference import assert_identical
from tests.support.ranks import on_cpu_backends, run_ranks

pytestmark = pytest.mark.extended

CASES = [(kind, level) for kind in ADAMS for level in ("O1", "O2")]
STEPS = [(1, 4), (4, 0), (0, 3), (2, 2)]  # on each rank, in each epoch


def uneven_epochs(backend, joins):
    """Without ``joins``, a rank that has run out takes part with gradients of zero."""
    results, rank = [], dist.get_rank()
    for kind, level in CASES:
        run = Run(kind, level, "ddp", seed=rank)
        for epoch, steps in enumerate(STEPS):
            with Join([run.wrapped]) if epoch % 2 and joins else run.wrapped.join(enable=joins):
                for step in range(steps[rank] if joins else max(steps)):
                    overflows = step == 2 and rank == epoch % 2 ^ 1
                    run.backward(step, torch.inf if overflows else 1.0, step < steps[rank])
                    run.mp.step()
        # After the block, an overflow on one rank stops them all again.
        run.backward(0)
        run.model.layers[0].weight.grad[0] *= torch.inf if rank else 1
        results.append([run.mp.step().skipped, run.train([0]), run.state()])
    return results


@on_cpu_backends
def test_join_ends_with_every_rank_in_the_state_of_the_last(backend):
    first, second = run_ranks(2, backend, uneven_epochs, True)
    assert_identical(first, second)
    assert_identical(first, run_ranks(2, backend, uneven_epochs, False)[0])
    assert all(skipped for skipped, *_ in first)


def back_to_fp32(backend, kind):
    run, undisturbed = (Run(kind, "O2", "ddp", seed=dist.get_rank()) for _ in range(2))
    for each in (run, undisturbed):
        each.train([0])
    if dist.get_rank() == 0:  # as when only one rank evaluates or saves
        with run.mp.fp32_model():
            assert torch.equal(
                torch.cat([p.flatten() for p in run.model.parameters()]), flat_weights(run)
            )
    average = AveragedModel(run.wrapped)
    average.update_parameters(run.wrapped.requires_grad_(False))
    run.model.requires_grad_()
    assert torch.equal(torch.cat([p.flatten() for p in average.parameters()]), flat_weights(run))
    assert_identical(run.train([2, 3]), undisturbed.train([2, 3]))
    assert_identical(run.state(), undisturbed.state())

    held = run.model.layers[2].weight
    with run.mp.fp32_model():
        run.model.layers[1].weight.data.fill_(0.3)
        held.data.fill_(0.25)
    assert run.mp.fp32_state_dict()["layers.2.weight"].eq(0.25).all()
    assert run.mp.fp32_state_dict()["layers.1.weight"].eq(torch.tensor(0.3)).all()

    run.model.requires_grad_(False)
    run.mp.release()
    run.model.requires_grad_()
    with torch.no_grad():
        assert run.wrapped([1]) == run.model([1])
    run.mp = MixedPrecision(run.model, run.optimizer, "O2", loss_scale=64)
    with pytest.raises(RuntimeError, match=r"built before mp\.release\(\)"):
        run.train([4])
    run.wrapped = DistributedDataParallel(run.model)
    run.train([4])
    return flat_weights(run)


@pytest.mark.parametrize("kind", ADAMS)
def test_ranks_stay_in_step_through_fp32_model_and_release(kind):
    assert_identical(*run_ranks(2, "torch", back_to_fp32, kind))


def from_other_weights_on_each_rank(backend, how):
    torch.manual_seed(dist.get_rank())
    model = Net()
    model.first.requires_grad_(False)
    mp = MixedPrecision(
        model, optimizer := FusedAdam(model.parameters()), "O2", dtype=torch.bfloat16
    )
    for _ in range(2):
        ddp = DistributedDataParallel(model)
        mp.backward(ddp(torch.randn(2, 6), torch.randn(2, 3)))
        (mp if how == "mp" else optimizer).step()
        optimizer.zero_grad()
        model.first.requires_grad_()
        del ddp
    return mp.fp32_state_dict()


@pytest.mark.parametrize("how", ["mp", "plain"])
def test_masters_follow_the_first_rank_after_unfreezing_and_under_a_plain_step(how):
    assert_identical(*run_ranks(2, "torch", from_other_weights_on_each_rank, how))

"""A ZeroRedundancyOptimizer under MixedPrecision is saved on one rank, and resumes on all."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist

from apex import optimizers as apex
from halfstep.optimizers import FusedAdam
from tests.amp.distributed.runs import Run, flat_weights
from tests.optimizers.reference import assert_identical
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.extended


def sharded(kind, seed=0, **more):
    def build(params, lr, eps, weight_decay):
        from torch.distributed.optim import ZeroRedundancyOptimizer

        *others, last = params  # some rank has nothing of the second group
        groups = [{"params": others}, {"params": [last], "lr": lr / 2}]
        return ZeroRedundancyOptimizer(groups, kind, lr=lr, weight_decay=weight_decay, **more)

    return Run(build, "O1", "ddp", seed)


def saved_on_rank_0(run, file):
    run.optimizer.consolidate_state_dict()
    dist.barrier()  # the file may still be being read
    if run.rank == 0:
        torch.save(run.state(), file)
    dist.barrier()
    return torch.load(file, weights_only=True)


def on_every_rank(run):
    for rank in range(run.ranks):
        run.optimizer.consolidate_state_dict(to=rank)
        if rank == run.rank:
            state = run.state()
    return state


def load(run, state):
    run.mp.load_state_dict(state["mp"])
    run.model.load_state_dict(state["model"])
    return run


def assert_go_on_alike(first, second):
    assert_identical(first.train(range(3, 5)), second.train(range(3, 5)))
    assert_identical(flat_weights(first), flat_weights(second))
    assert_identical(on_every_rank(first), on_every_rank(second))


def resume(backend, folder):
    import torch.distributed.checkpoint as dcp

    builds = [functools.partial(sharded, k) for k in (torch.optim.AdamW, FusedAdam, apex.FusedAdam)]
    for build in [*builds, functools.partial(sharded, torch.optim.SGD, momentum=0.9)]:
        for steps in (0, 3):
            run, resumed = build(), build(seed=1)
            if steps:
                run.train(range(steps))
                run.optimizer.param_groups[0]["lr"] = 0.03
            else:  # this state must go
                resumed.train([7])
            saved = saved_on_rank_0(run, folder / "run.pt")
            before = copy.deepcopy(saved)
            assert_go_on_alike(load(resumed, saved), run)
            assert_identical(saved, before)

    run, resumed = sharded(torch.optim.AdamW), sharded(torch.optim.AdamW, seed=1)
    run.train(range(3))
    dcp.save(on_every_rank(run), checkpoint_id=folder / "dcp")
    dcp.load(state := on_every_rank(resumed), checkpoint_id=folder / "dcp")
    assert_go_on_alike(load(resumed, state), run)


def change_the_sharding(backend, folder):
    whole = Run(lambda params, **_: unsharded(params), "O1", "ddp", seed=1)
    run = sharded(torch.optim.AdamW)
    run.train(range(3))
    load(whole, saved_on_rank_0(run, folder / "run.pt"))
    again = load(sharded(torch.optim.AdamW, seed=2), whole.state())
    for each in (run, whole, again):
        each.train(range(3, 5))
        assert_identical(flat_weights(each), flat_weights(run))


def unsharded(params):
    *others, last = params
    return torch.optim.AdamW([{"params": others}, {"params": [last]}])


def forget_to_consolidate(backend, folder):
    run = sharded(torch.optim.AdamW)
    refused = functools.partial(pytest.raises, RuntimeError, match="consolidate_state_dict")
    with refused():
        run.mp.state_dict()
    run.train([0])
    saved = saved_on_rank_0(run, folder / "run.pt")
    if run.rank == 1:
        with refused():
            run.mp.state_dict()
    for change in (lambda: run.train([2]), lambda: load(run, saved)):
        run.optimizer.consolidate_state_dict()
        change()
        with refused():
            run.mp.state_dict()


def load_another_kind(backend, folder):
    saved = saved_on_rank_0(sharded(torch.optim.SGD), folder / "run.pt")
    for kind in (torch.optim.AdamW, FusedAdam):
        run = sharded(kind)
        before = copy.deepcopy(on_every_rank(run))
        with pytest.raises(ValueError, match=f"another optimizer than {kind.__name__}"):
            load(run, saved)
        assert_identical(on_every_rank(run), before)


@pytest.mark.parametrize(
    "check", [resume, change_the_sharding, forget_to_consolidate, load_another_kind]
)
def test_on_two_ranks(check, tmp_path):
    run_ranks(2, "torch", check, tmp_path)

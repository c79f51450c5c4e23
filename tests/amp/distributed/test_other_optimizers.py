"""Compact Adam, LAMB and SGD over several ranks."""

import functools
import math

import pytest
import torch
import torch.distributed as dist

import apex.optimizers
from halfstep.optimizers import FusedAdam, FusedLAMB, FusedSGD
from tests.amp.distributed.runs import Model, Run, flat_weights, shard, whole
from tests.optimizers.compact.states import KERNEL
from tests.optimizers.reference import assert_identical
from tests.support.compare import assert_close
from tests.support.ranks import on_cpu_backends, run_ranks

pytestmark = pytest.mark.extended

COMPACT = functools.partial(FusedAdam, compact=True)
# Rows of whole blocks; shards that cut a block; and a shard on the first rank alone.
LARGE = [(67, 64), (4099,), (1, 4100)]


def sgd(params, eps, **options):
    return FusedSGD(params, momentum=0.9, **options)


def train_lamb_and_sgd(backend, mesh_shape):
    spread, results = mesh_shape and "fsdp", []
    for kind in (functools.partial(FusedLAMB, max_grad_norm=0.5), sgd):
        run = Run(kind, "O1", spread, mesh_shape=mesh_shape)
        run.train(range(4))
        results.append(flat_weights(run))
    for kind in (FusedLAMB, apex.optimizers.FusedLAMB):  # alone, they take the gradients' norm too
        torch.manual_seed(0)
        model = Model().bfloat16() if kind is FusedLAMB else Model()
        model = shard(model, mesh_shape, None) if spread else model
        optimizer = kind(model.parameters(), eps=0.1)
        for step in range(3):
            model([step, step + 1]).backward()
            optimizer.step()
            optimizer.zero_grad()
        states = optimizer.state.items()
        results.append(torch.cat([whole(s.get("master", p)).detach().flatten() for p, s in states]))
    if spread:
        backend.assert_ran("optimizers/lamb", "optimizers/momentum_sgd")
    return results


@on_cpu_backends
@pytest.mark.parametrize("mesh_shape", [(3,), (2, 1)], ids=["sharded", "replicated"])
def test_lamb_and_sgd_on_shards_follow_one_process(backend, mesh_shape):
    first, *others = run_ranks(math.prod(mesh_shape), backend, train_lamb_and_sgd, mesh_shape)
    assert_identical(others, [first] * len(others))
    for actual, expected in zip(first, train_lamb_and_sgd(None, None), strict=True):
        assert_close(actual, expected.double())


def train_replicas(backend):
    run = Run(COMPACT, "O2", "ddp", seed=dist.get_rank(), shapes=LARGE)
    run.train(range(4))
    backend.assert_ran(KERNEL)
    return run.state()


@on_cpu_backends
def test_compact_replicas_that_start_apart_are_identical(backend):
    first, second = run_ranks(2, backend, train_replicas)
    assert_identical(second, first)
    assert first["mp"]["optimizer"]["state"]["0"]["remainder"].any()


def save_or_load(backend, folder, saves):
    import torch.distributed.checkpoint as dcp

    run = Run(COMPACT, "O1", "fsdp", seed=int(saves), shapes=LARGE)
    if saves:
        run.train(range(3))
        dcp.save(run.state(), checkpoint_id=folder)
    else:
        dcp.load(state := run.state(), checkpoint_id=folder)
        run.model.load_state_dict(state["model"])
        run.mp.load_state_dict(state["mp"])
    saved, before = whole(run.state()), flat_weights(run)
    run.train(range(3, 5))
    backend.assert_ran(KERNEL)
    return saved, flat_weights(run) - before


@on_cpu_backends
def test_compact_shards_resume_on_as_many_ranks_or_on_others(backend, tmp_path):
    saved, moved = expected = run_ranks(2, backend, save_or_load, tmp_path, True)[0]
    assert_identical(run_ranks(2, backend, save_or_load, tmp_path, False), [expected] * 2)
    resharded, moved_again = run_ranks(3, backend, save_or_load, tmp_path, False)[0]
    assert_identical(*(each["mp"]["optimizer"]["state"]["0"] for each in (resharded, saved)))

    gathered = Run(COMPACT, "O1", shapes=LARGE)
    gathered.model.load_state_dict(saved["model"])
    gathered.mp.load_state_dict(saved["mp"])
    full = Run(FusedAdam, "O1", seed=1, shapes=LARGE)
    full.train(range(3))
    others = [moved_again]
    for run in (gathered, full):
        before = flat_weights(run)
        run.train(range(3, 5))
        others.append(flat_weights(run) - before)
    for other in others:
        assert (other - moved).norm() < 0.02 * moved.norm()


def train_16_bit_shards(backend):
    torch.manual_seed(0)
    model = shard(Model([(128, 64), (8190,)]).bfloat16())
    optimizer, start = COMPACT(model.parameters(), lr=1e-4), whole(model.state_dict())
    for _ in range(2):
        model([1]).backward()
        optimizer.step()
    backend.assert_ran(KERNEL)
    for param, state in optimizer.state.items():
        local = [getattr(t, "_local_tensor", t) for t in (param, param.grad, *state.values())]
        assert sum(tensor.nbytes for tensor in local) < 7.2 * local[0].numel()
    full = FusedAdam(model.parameters())
    full.load_state_dict(optimizer.state_dict())
    masters = [whole(state["master"]) for state in full.state_dict()["state"].values()]
    return [master - old for master, old in zip(masters, start.values(), strict=True)]


@on_cpu_backends
def test_16_bit_shards_take_7_bytes_and_keep_small_steps(backend):
    for moved in run_ranks(2, backend, train_16_bit_shards)[0]:
        signs = (torch.arange(moved.numel()) % 5 - 2).sign()
        mean = moved.flatten() @ signs.float() / signs.abs().sum()
        assert mean == pytest.approx(-2e-4, rel=0.02)

"""Two ranks on loopback compute everything once; the tests compare it with one process."""

import contextlib
import math
import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

from apex import amp
from apex.parallel import (
    DistributedDataParallel,
    Reducer,
    SyncBatchNorm,
    convert_syncbn_model,
    create_syncbn_process_group,
)
from tests.apex.models import Linear, backward, gradient, scale_of
from tests.support.compare import assert_close
from tests.support.ranks import run_ranks

LEVELS = {"O0": 1, "O1": 2**15, "O2": 2**15}  # and the scale after one overflow
REDUCTIONS = [
    {},
    {"message_size": 10},
    {"delay_allreduce": True},
    {"gradient_predivide_factor": 8.0, "allreduce_always_fp32": True},
    {"gradient_average": False},
]


def data():
    """Each rank's gradient, and its share of a batch and of that batch's upstream gradient."""
    torch.manual_seed(0)
    batch, upstream = torch.randn(2, 8, 3, 5)
    return [gradient(), gradient()], (batch + 2).split([3, 5]), upstream.split([3, 5])


def batch_norm():
    torch.manual_seed(1)
    norm = nn.BatchNorm1d(3)
    nn.init.normal_(norm.weight)
    return norm


def run_rank(rank):
    (grad, batch, upstream), results = (values[rank] for values in data()), {}
    for options in REDUCTIONS:
        torch.manual_seed(rank)
        model = Linear()
        model.unused = nn.Parameter(torch.ones(1))
        wrapped = DistributedDataParallel(model, **options)
        for _ in range(2):
            wrapped.zero_grad()
            wrapped(grad).backward()
        results[str(options)] = model.weight.grad

    for level in LEVELS:
        torch.manual_seed(rank)  # the wrapper brings all ranks to the weights of the first
        model = Linear()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.125)
        amp.initialize(model, optimizer, opt_level=level, verbosity=0)
        wrapped = DistributedDataParallel(model)
        for factor, syncs in ((math.inf if rank else 1, False), (1, False), (1, True)):
            with contextlib.nullcontext() if syncs else wrapped.no_sync():
                backward(
                    wrapped(grad * factor), optimizer, delay_unscale=level != "O0" and not syncs
                )
            backward(wrapped(grad), optimizer)
            optimizer.step()
            optimizer.zero_grad()
        results[level] = model.weight.detach(), scale_of()

    model = Linear()
    wrapped, results["switched"] = DistributedDataParallel(model), []
    for switch in (wrapped.disable_allreduce, wrapped.enable_allreduce):
        loss = wrapped(grad)
        switch()
        loss.backward()
        results["switched"].append(model.weight.grad.clone())

    torch.manual_seed(rank)
    model = Linear()
    reducer = Reducer(model)
    model(grad).backward()
    reducer.reduce()
    results["reducer"] = model.weight.detach(), model.weight.grad
    groups = [create_syncbn_process_group(size) for size in (1, 2)]
    results["groups"] = list(map(dist.get_process_group_ranks, groups))

    norm = convert_syncbn_model(batch_norm())
    wrapped = DistributedDataParallel(norm, gradient_average=False)
    output = wrapped(batch.requires_grad_())
    output.backward(upstream)
    results["norm"] = output, batch.grad, norm.weight.grad, norm.running_mean, norm.running_var
    return results


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.apex.test_parallel", str(rank), str(folder)],
            cwd=Path(__file__).resolve().parents[2],
            env=os.environ | loopback,
        )
        for rank in range(2)
    ]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


def check_reductions(ranks):
    for options in REDUCTIONS:
        expected = sum(data()[0]) / (2 if options.get("gradient_average", True) else 1)
        assert all(torch.equal(results[str(options)], expected) for results in ranks), options


def check_amp(ranks):
    """An overflow on one rank skips the step on both, and both then take the same two steps."""
    torch.manual_seed(0)
    start, change = Linear().weight, 2 * sum(data()[0]) / 8
    for level, scale in LEVELS.items():
        (first, first_scale), (second, second_scale) = (results[level] for results in ranks)
        assert torch.equal(first, second)
        assert first_scale == second_scale == scale
        assert_close(first, start.to(first.dtype).double() - change)


def check_batch_norm(ranks):
    _, batches, upstreams = data()
    norm, batch = batch_norm().double(), torch.cat(batches).double().requires_grad_()
    output = norm(batch)
    output.backward(torch.cat(upstreams).double())
    shared = norm.weight.grad, norm.running_mean, norm.running_var
    for results, rows in zip(ranks, (slice(3), slice(3, 8)), strict=True):
        for pair in zip(results["norm"], (output[rows], batch.grad[rows], *shared), strict=True):
            assert_close(*pair)


def check_reducing_by_hand(ranks):
    grads = data()[0]
    torch.manual_seed(0)
    first_weight = Linear().weight
    for rank, results in enumerate(ranks):
        assert all(map(torch.equal, results["switched"], (grads[rank], sum(grads))))
        assert all(map(torch.equal, results["reducer"], (first_weight, sum(grads) / 2)))
        assert results["groups"] == [[rank], [0, 1]]


@pytest.mark.extended
def test_two_ranks_agree_with_one_process(ranks):
    """One test, so that parallel workers do not each start the ranks."""
    check_reductions(ranks)
    check_amp(ranks)
    check_batch_norm(ranks)
    check_reducing_by_hand(ranks)


def one_rank_on_a_device(backend):
    model, grad = Linear().to(backend.device), gradient(backend.device)
    model.unused = nn.Parameter(grad.clone())
    optimizer = amp.initialize(model, torch.optim.SGD(model.parameters()), opt_level="O2")[1]
    wrapped = DistributedDataParallel(model)
    for switch in (wrapped.disable_allreduce, wrapped.enable_allreduce):
        switch()
        backward(wrapped(grad), optimizer)
    return next(amp.master_params(optimizer)).grad.cpu(), 2 * grad.cpu()


def test_it_runs_on_each_backend(backend):
    assert torch.equal(*run_ranks(1, backend.name, one_rank_on_a_device)[0])


def test_sync_batch_norm_alone_with_channels_last_a_residual_and_relu():
    input, z = torch.randn(2, 4, 5, 3)
    output = SyncBatchNorm(3, channel_last=True, fuse_relu=True)(input, z)
    expected = nn.BatchNorm1d(3).double()(input.double().mT).mT + z
    assert_close(output, expected.relu())


def test_conversion_keeps_parameters_and_keys():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.InstanceNorm1d(3))
    params, keys = list(model.parameters()), list(model.state_dict())
    model = convert_syncbn_model(model)
    assert [type(layer) for layer in model] == [nn.Linear, SyncBatchNorm, nn.InstanceNorm1d]
    assert list(map(id, model.parameters())) == list(map(id, params))
    assert list(model.state_dict()) == keys


@pytest.mark.parametrize("options", [{"retain_allreduce_buffers": True}, {"message_size": 0}])
def test_an_option_that_cannot_be_honoured_is_named(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        DistributedDataParallel(Linear(), **options)


if __name__ == "__main__":
    rank, folder = int(sys.argv[1]), Path(sys.argv[2])
    store = (folder / "store").as_uri()
    dist.init_process_group("gloo", store, timedelta(minutes=2), world_size=2, rank=rank)
    torch.save(run_rank(rank), folder / f"{rank}.pt")
    dist.destroy_process_group()

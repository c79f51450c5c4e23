"""Runs a function in several real processes, joined by gloo on loopback."""

import datetime
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests.support.backends import AVAILABLE, ON_CUDA_DEVICE, use_backend

# Gloo carries these tests, so they run where tensors are on the CPU. `backend` is then a name.
on_cpu_backends = pytest.mark.parametrize(
    "backend", [name for name in AVAILABLE if name not in ON_CUDA_DEVICE]
)

# Ranks are forked from one server that has done these imports, which take seconds.
_PRELOAD = ["torch._dynamo", "torch.distributed.checkpoint", "torch.distributed.fsdp", "pytest"]


def run_ranks(count, backend, function, *args):
    """Return what ``function(backend, *args)`` gives on each rank. One failure ends them all."""
    multiprocessing.get_context("forkserver").set_forkserver_preload(_PRELOAD)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        arguments = (count, folder, backend, function, args)
        torch.multiprocessing.start_processes(_rank, arguments, count, start_method="forkserver")
        return [torch.load(folder / f"{rank}.pt") for rank in range(count)]


def _rank(rank, count, folder, backend, function, args):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo",
        store=dist.FileStore(str(folder / "store"), count),
        rank=rank,
        world_size=count,
        timeout=datetime.timedelta(minutes=3),
    )
    with use_backend(backend) as chosen:
        torch.save(function(chosen, *args), folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()

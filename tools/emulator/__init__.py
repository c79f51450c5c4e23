"""Runs the CUDA kernels, and all the host code that launches them, on CPU tensors.

    with emulate():
        output = halfstep.normalization.layer_norm(input, input.shape[-1:])

docs/testing.md says how it works and what it cannot see.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from unittest import mock

import torch

from halfstep.core.cuda import _gpu as shipped
from tools.emulator._gpu import EmulatedGpu, KernelFaultError, pointer_names
from tools.emulator._recording import Recording

__all__ = ["EmulatedGpu", "KernelFaultError", "Recording", "emulate", "plug_in", "pointer_names"]

# Loaded variants and first-use verdicts outlive one `emulate`, as a real GPU's do.
_shared_gpu = functools.cache(EmulatedGpu)


@contextlib.contextmanager
def emulate(
    *, check: bool = True, seed: int = 0, capability: int = 90, multiprocessors: int = 3
) -> Iterator[EmulatedGpu]:
    """Send CPU tensors down the CUDA path, in every thread.

    ``check`` tests every memory access. ``seed`` decides the order of blocks and threads.
    A bad kernel raises ``KernelFaultError``.
    """
    gpu = _shared_gpu(check=check, capability=capability, multiprocessors=multiprocessors)
    gpu.reseed(seed)
    with plug_in(lambda: gpu):
        yield gpu


@contextlib.contextmanager
def plug_in(open_gpu: Callable[[], shipped.Gpu]) -> Iterator[None]:
    """Make ``open_gpu()`` the GPU behind CPU tensors. Other devices stay as they were."""
    others = shipped.gpus

    def open_device(device: torch.device) -> shipped.Gpu | None:
        return open_gpu() if device.type == "cpu" else others.find(device)

    with mock.patch.object(shipped, "gpus", shipped.Gpus(open_device)):
        yield

"""Runs a test's ops on one backend, and proves that they ran there."""

import contextlib
import dataclasses
import fcntl
from collections import Counter
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import torch

import halfstep
from halfstep.core.simd import Library
from tools.launches import count_launches

ON_CUDA_DEVICE = ["cuda", "cuda-torch"]
AVAILABLE = [
    "torch",
    "emulator",
    *(["simd"] if find_spec("ninja") and find_spec("pybind11") else []),
    # On a GPU or the simulated device: the kernels, and the PyTorch path.
    *(ON_CUDA_DEVICE if torch.cuda.is_available() else []),
]


@dataclasses.dataclass
class Backend:
    name: str
    device: torch.device
    launches: Counter

    @property
    def has_kernels(self):
        return self.name not in ("torch", "cuda-torch")

    @property
    def is_cuda(self):
        """Whether the CUDA kernels run, on hardware or emulated."""
        return self.name in ("cuda", "emulator")

    def assert_ran(self, *kernels):
        """Require launches of these, such as "xentropy/forward"; on PyTorch, none at all."""
        ran = {path.rpartition(".")[0] for path in +self.launches}
        if self.has_kernels:
            assert ran >= set(kernels), f"only {sorted(ran)} ran"
        else:
            assert not ran

    def randn(self, *shape, dtype=torch.float32):
        """The same values on every backend."""
        return torch.randn(shape).to(self.device, dtype)


def _build_in_turn(library, find_or_build=Library._find_or_build):
    """Workers and ranks wait for one build, where each would otherwise make its own."""
    with Path(__file__).open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        return find_or_build(library)


@contextlib.contextmanager
def use_backend(name):
    with contextlib.ExitStack() as stack:
        if name == "emulator":
            from tools.emulator import emulate

            stack.enter_context(emulate())
        elif name == "simd":
            stack.enter_context(mock.patch.object(Library, "_find_or_build", _build_in_turn))
        device = torch.device("cuda:0" if name in ON_CUDA_DEVICE else "cpu")
        backend = Backend(name, device, stack.enter_context(count_launches()))
        # Native mode turns every fallback into an error.
        previous = halfstep.set_backend("native" if backend.has_kernels else "torch")
        stack.callback(halfstep.set_backend, previous)
        yield backend

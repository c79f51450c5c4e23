"""The choice between an op's backends, and the first-use check that guards its CUDA kernels."""

from collections.abc import Callable, Hashable, Sequence
from typing import Generic, TypeVar

import torch
from torch import Tensor

from halfstep.core._backend_mode import KERNEL_DTYPES, Backend, backend_for, fall_back
from halfstep.core._errors import KernelsUnavailableError, PassingFailureError
from halfstep.core.amp_modes import is_avoidable
from halfstep.core.cuda._gpu import gpu_of
from halfstep.core.tensors import is_plain, without_autocast
from halfstep.core.torch_private import (
    count_dispatch_modes,
    current_dispatch_mode,
    disable_dispatch_modes,
    pop_dispatch_mode,
)

__all__ = ["Backends", "probe_values"]

Module = TypeVar("Module")
Result = TypeVar("Result")
# Runs a backend's functions on a small input from `probe_values`, and returns every result.
Probe = Callable[[Module], Sequence[Tensor | None]]

_READABLE_DTYPES = (*KERNEL_DTYPES, torch.int64)


class Backends(Generic[Module]):
    """One module, or any other object, for each backend. All have the same functions.

    Only ``torch`` is required: it also serves the calls of a backend that is left out.
    """

    def __init__(self, name: str, **modules: Module) -> None:
        self.name = name
        self.modules = modules

    def choose(
        self, tensors: Sequence[Tensor | None], probe: Probe[Module], options: Hashable = ()
    ) -> Backend:
        """Pick the backend for a call on tensors of one device. The first may not be None.

        The first time that a GPU meets these dtypes and ``options``, ``probe`` is run on the CUDA
        module and on the PyTorch one. If the results differ, PyTorch takes all such calls.
        """
        first: Tensor = tensors[0]  # type: ignore[assignment]
        backend = backend_for(first)
        if backend == "torch" or backend not in self.modules:
            return "torch"
        dtypes = []
        for tensor in tensors:
            dtypes.append(dtype := None if tensor is None else tensor.dtype)
            if tensor is not None and not (dtype in _READABLE_DTYPES and is_plain(tensor)):
                return "torch"
        if backend == "cuda":
            faults, use = gpu_of(first).faults, (self.name, options, *dtypes)
            if fault := faults[use] if use in faults else self._find_fault(first, use, probe):
                fall_back(KernelsUnavailableError(fault))
                return "torch"
        return backend

    def run(self, backend: Backend, call: Callable[[Module], Result]) -> Result:
        """Call into a backend, or into PyTorch if a kernel that it needs will not load."""
        if count_dispatch_modes() and is_avoidable(current_dispatch_mode()):
            with pop_dispatch_mode():
                return self.run(backend, call)
        try:
            return call(self.modules[backend])
        except KernelsUnavailableError as error:
            fall_back(error)
        return call(self.modules["torch"])

    def _find_fault(self, tensor: Tensor, use: Hashable, probe: Probe[Module]) -> str | None:
        gpu, device = gpu_of(tensor), tensor.device
        if gpu.is_capturing():  # reading the results back would end the capture
            return None
        try:
            with gpu.allow_sync():
                gpu.faults[use] = self._self_check(device, use, probe)
        except PassingFailureError as error:
            return str(error)
        return gpu.faults[use]

    def _self_check(self, device: torch.device, use: Hashable, probe: Probe[Module]) -> str | None:
        with disable_dispatch_modes(), torch.no_grad(), without_autocast(device):
            try:
                results = probe(self.modules["cuda"])
            except PassingFailureError:
                raise
            except KernelsUnavailableError as error:
                return str(error)
            expected = probe(self.modules["torch"])
            if all(_agree(*pair) for pair in zip(results, expected, strict=True)):
                return None
        return (
            f"the {self.name} kernels disagree with PyTorch for {use} on {device}; "
            "please report this with the output of python tools/gpu_check.py"
        )


def _agree(result: Tensor | None, expected: Tensor | None) -> bool:
    if result is None or expected is None:
        return result is expected
    if not expected.is_floating_point():
        return torch.equal(result, expected)
    tolerance = max(4 * torch.finfo(expected.dtype).eps, 1e-4)
    floor = tolerance * expected.abs().max().item()
    return torch.allclose(result.float(), expected.float(), rtol=tolerance, atol=floor)


def probe_values(*shape: int, seed: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Normal values that leave the program's random state alone."""
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(shape, generator=generator, device="cpu", dtype=torch.float32)
    return values.to(device, dtype)

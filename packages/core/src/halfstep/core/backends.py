"""An op's backends, and the first-use check that guards its CUDA kernels."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import (
    _disable_current_modes,
    _get_current_dispatch_mode,
    _pop_mode_temporarily,
)

from halfstep.core._backend_mode import Backend, backend_for, fall_back, kernels_can_read
from halfstep.core._errors import KernelsUnavailableError, PassingFailureError
from halfstep.core.amp_modes import is_avoidable
from halfstep.core.cuda._gpu import gpu_of

Module = TypeVar("Module")
Result = TypeVar("Result")


class Backends(Generic[Module]):
    """One module per backend, all with the same functions.

    ``probe(module, device, use)`` runs those functions on a tiny input from ``probe_values`` and
    returns every result. It is how the CUDA module is compared with the PyTorch one, once for each
    ``use`` that ``choose`` is given: the op and its dtypes, in a form that the probe understands.
    """

    def __init__(
        self,
        name: str,
        modules: dict[Backend, Module],
        probe: Callable[[Module, torch.device, Any], Sequence[Tensor | None]],
    ) -> None:
        self.name = name
        self.modules = modules
        self.probe = probe

    def choose(self, tensor: Tensor, *others: Tensor | None, use: Hashable = None) -> Backend:
        """Pick the backend for a call on these floating-point tensors of one device.

        By default, ``use`` is the first tensor's dtype.
        """
        backend = backend_for(tensor)
        if backend == "torch":
            return backend
        for other in others:
            if other is not None and not kernels_can_read(other):
                return "torch"
        if backend == "cuda" and (fault := self._fault(tensor, use or tensor.dtype)) is not None:
            fall_back(KernelsUnavailableError(fault))
            return "torch"
        return backend

    def run(self, backend: Backend, call: Callable[[Module], Result]) -> Result:
        """Call into a backend, or into PyTorch if a kernel that it needs will not load."""
        if torch._C._len_torch_dispatch_stack() and is_avoidable(_get_current_dispatch_mode()):
            with _pop_mode_temporarily():
                return self.run(backend, call)
        try:
            return call(self.modules[backend])
        except KernelsUnavailableError as error:
            fall_back(error)
        return call(self.modules["torch"])

    def _fault(self, tensor: Tensor, use: Hashable) -> str | None:
        gpu = gpu_of(tensor)
        key = (self.name, use)
        if key not in gpu.faults:
            if gpu.is_capturing():  # reading the results back would end the capture
                return None
            try:
                with gpu.allow_sync():
                    gpu.faults[key] = self._self_check(tensor.device, use)
            except PassingFailureError as error:
                return str(error)
        return gpu.faults[key]

    def _self_check(self, device: torch.device, use: Hashable) -> str | None:
        with _disable_current_modes(), torch.no_grad(), torch.autocast(device.type, enabled=False):
            try:
                results = self.probe(self.modules["cuda"], device, use)
            except PassingFailureError:
                raise
            except KernelsUnavailableError as error:
                return str(error)
            expected = self.probe(self.modules["torch"], device, use)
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

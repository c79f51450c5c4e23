"""Checks and conversions of what a step is given, for full and for compact state."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from halfstep.core.backends import Backend, Backends, Probe
from halfstep.core.checks import check_float
from halfstep.core.tensors import in_memory, local_shard, moved
from halfstep.optimizers import _cuda, _simd, _torch
from halfstep.optimizers.formula import Settings

# Each has `update`, `measure` and `update_compact`.
BACKENDS = Backends("optimizer", torch=_torch, cuda=_cuda, simd=_simd)

_FP32 = torch.float32


def choose_backend(like: Sequence[Tensor | None], probe: Probe, options: Hashable) -> Backend:
    """Also builds the SIMD kernels, so that a failed build refuses the step before it writes."""
    backend = BACKENDS.choose(like, probe, options)
    if backend == "simd":
        BACKENDS.run(backend, lambda simd: simd.LIBRARY.load())
    return backend


def check_operand(
    weight: Tensor, name: str, tensor: Tensor | None, shape: Any, dtype: torch.dtype | None = None
) -> None:
    if tensor is None:
        return
    name = f"{name} of a parameter of shape {tuple(weight.shape)}"
    check_float(name, tensor, shape=shape)
    if tensor.device != weight.device:
        raise ValueError(f"{name} is on {tensor.device}, but must be on {weight.device}")
    if dtype is not None and tensor.dtype != dtype:
        raise TypeError(f"{name} must be {dtype}, got {tensor.dtype}")


def on_device(settings: Settings, device: torch.device) -> Settings:
    def scalar(value: Tensor) -> Tensor:
        is_usual = type(value) is Tensor and value.dtype is _FP32 and value.device == device
        if is_usual and not (value.dim() or value.requires_grad or value.is_neg()):
            return value  # as amp hands them over, and the calls below are not free
        value = moved(local_shard(value).detach(), device).float()
        return in_memory(value.reshape(()) if value.dim() else value)

    def number(value: float | Tensor) -> float | Tensor:
        if not isinstance(value, Tensor):
            return float(value)
        return value.item() if value.is_cpu and device.type != "cpu" else scalar(value)

    return settings._replace(
        lr=number(settings.lr),
        grad_scale=number(settings.grad_scale),
        found_inf=None if settings.found_inf is None else scalar(settings.found_inf),
    )

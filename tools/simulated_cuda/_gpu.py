"""Puts the emulator behind the device, for halfstep's kernels."""

import os

import torch

from halfstep.core.cuda import _gpu as shipped
from tools.simulated_cuda import UNCHECKED_VARIABLE


def install() -> None:
    shipped.gpus = shipped.Gpus(_open_gpu)


def _open_gpu(device: torch.device) -> shipped.Gpu | None:
    if device.type != "cuda" or torch.version.cuda is None:
        return None
    from tools.emulator import EmulatedGpu  # not above: this module loads while halfstep does

    class SimulatedGpu(EmulatedGpu):
        # These ask torch.cuda, as they do on hardware.
        allow_sync = shipped.Gpu.allow_sync
        is_capturing = shipped.Gpu.is_capturing

    return SimulatedGpu(check=not os.environ.get(UNCHECKED_VARIABLE))

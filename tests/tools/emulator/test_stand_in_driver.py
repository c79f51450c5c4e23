"""The stand-in refuses the launches that the real driver would."""

from ctypes import c_char_p
from unittest import mock

import pytest
import torch

from halfstep.core._errors import KernelsUnavailableError
from halfstep.core.cuda._driver import DriverError
from tests.support.kernels import ADD, inline_kernel
from tools.emulator import EmulatedGpu, KernelFaultError


def launch_add(gpu):
    gpu.launch(ADD, 1, (torch.ones(64), torch.empty(64)), (1.0,))


@pytest.fixture
def gpu():
    gpu = EmulatedGpu()
    gpu.load(ADD)
    return gpu


def test_a_launch_in_another_devices_context(gpu):
    gpu._context = EmulatedGpu()._context
    with pytest.raises(KernelFaultError, match="wrong context"):
        launch_add(gpu)


def test_a_launch_with_no_context(gpu):
    with (
        mock.patch.object(gpu.driver, "call"),  # drops the push and the pop
        pytest.raises(KernelFaultError, match="INVALID_CONTEXT"),
    ):
        launch_add(gpu)


@pytest.mark.parametrize("wrong", ["cut to 32 bits", "another device's"])
def test_a_wrong_stream(gpu, wrong):
    cut = gpu.current_stream() & 0xFFFFFFFF
    stream = cut if wrong == "cut to 32 bits" else EmulatedGpu().current_stream()
    gpu.current_stream = lambda: stream
    with pytest.raises(KernelFaultError, match="stream"):
        launch_add(gpu)


@pytest.mark.parametrize(("blocks", "threads"), [(0, 64), (2**31, 64), (1, 0), (1, 65)])
def test_a_grid_or_block_out_of_range(gpu, blocks, threads):
    function, params = gpu.load(ADD).function, c_char_p(bytes(ADD.kernel.layout.size))
    with gpu._loading_context(), pytest.raises(DriverError, match="INVALID_VALUE"):
        gpu.driver.call("cuLaunchKernel", function, blocks, 1, 1, threads, 1, 1, 0, 0, params, None)


def test_a_load_outside_relaxed_capture_mode(gpu):
    gpu.driver.call("cuCtxPushCurrent_v2", gpu._context)
    try:
        with pytest.raises(DriverError, match="STREAM_CAPTURE_UNSUPPORTED"):
            gpu.driver.handle("cuModuleLoadData", gpu.compile(ADD))
    finally:
        gpu.driver.handle("cuCtxPopCurrent_v2")


def test_more_than_48_kb_of_shared_memory(gpu):
    body = "__shared__ float tile[kFloats]; tile[thread] = 1;"
    gpu.load(inline_kernel(body, "float* output", kFloats=12 * 1024))
    with pytest.raises(KernelsUnavailableError, match="INVALID_IMAGE"):
        gpu.load(inline_kernel(body, "float* output", kFloats=12 * 1024 + 32))

"""Loading and launching, against the stand-in driver."""

from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_int
from unittest import mock

import pytest
import torch

from halfstep.core._errors import KernelsUnavailableError
from halfstep.core.cuda._gpu import is_aligned
from tests.support.kernels import ADD
from tools.emulator import EmulatedGpu, KernelFaultError


def adds_one(gpu):
    output = torch.zeros(64)
    gpu.launch(ADD, 1, (torch.ones(64), output), (1.0,))
    return bool(output.eq(2).all())


def in_new_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def test_device_attributes_and_occupancy():
    gpu = EmulatedGpu(capability=86, multiprocessors=7)
    assert (gpu.capability, gpu.multiprocessors) == (86, 7)
    assert gpu.load(ADD).resident_blocks == 2 * 7


@pytest.mark.parametrize("context", ["none", "own", "foreign"])
def test_a_thread_keeps_the_context_it_had(context):
    gpu = EmulatedGpu()
    handle = {"none": 0, "own": gpu._context, "foreign": EmulatedGpu()._context}[context]

    def work():
        if handle:
            gpu.driver.call("cuCtxPushCurrent_v2", handle)
        assert adds_one(gpu)
        with pytest.raises(KernelFaultError):
            gpu.launch(ADD, 1, (None, None), (1.0,))
        return gpu.driver.handle("cuCtxGetCurrent")

    assert in_new_thread(work) == handle


def test_each_device_loads_its_own_function():
    first, second = EmulatedGpu(), EmulatedGpu()
    assert all(adds_one(gpu) for gpu in (first, second, first))
    assert first.load(ADD).function != second.load(ADD).function


def test_the_stream_is_read_at_every_launch_and_keeps_64_bits():
    gpu = EmulatedGpu()
    assert gpu.current_stream() >> 32  # the stand-in refuses any other handle but 0
    gpu.current_stream = mock.Mock(side_effect=[gpu.current_stream(), 0])
    assert adds_one(gpu)
    assert adds_one(gpu)
    assert gpu.current_stream.call_count == 2


@pytest.mark.parametrize("accepted", [True, False])
def test_a_load_restores_the_capture_mode_and_the_context(accepted):
    gpu, thread_local_mode = EmulatedGpu(), 1

    def exchange(value):
        mode = c_int(value)
        gpu.driver.call("cuThreadExchangeStreamCaptureMode", byref(mode))
        return mode.value

    def work():
        exchange(thread_local_mode)
        if accepted:
            gpu.load(ADD)
        else:
            gpu.compile = lambda variant: b"/nonexistent/image"
            with pytest.raises(KernelsUnavailableError, match=r"refuses code for sm_90.*newer"):
                gpu.load(ADD)
        return exchange(0), gpu.driver.handle("cuCtxGetCurrent")

    assert in_new_thread(work) == (thread_local_mode, 0)


def test_threads_that_need_one_variant_compile_it_once():
    gpu = EmulatedGpu()
    gpu.compile = mock.Mock(wraps=gpu.compile)
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(adds_one, [gpu] * 8))
    assert gpu.compile.call_count == 1


def test_no_blocks_is_no_work_and_too_many_is_refused_before_the_driver():
    gpu = EmulatedGpu()
    gpu.compile = mock.Mock(side_effect=AssertionError)
    gpu.launch(ADD, 0, (None, None), (1.0,))
    with pytest.raises(KernelsUnavailableError, match="grid of 2147483648 blocks"):
        gpu.launch(ADD, 2**31, (None, None), (1.0,))


def test_is_aligned():
    data = torch.zeros(32, dtype=torch.float16)
    assert is_aligned(data, None, data[8:])
    assert not is_aligned(data, data[4:])

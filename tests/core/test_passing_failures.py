"""Memory that is full for a moment does not turn the kernels off for the process."""

import errno
from unittest import mock

import pytest
import torch

import halfstep
from halfstep.core._errors import KernelsUnavailableError, TransientError
from halfstep.core.cuda._nvrtc import load_nvrtc
from halfstep.normalization import layer_norm
from tests.support.compare import assert_close
from tests.support.kernels import ADD
from tools.emulator import EmulatedGpu, plug_in
from tools.launches import count_launches

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

OUT_OF_MEMORY = 2  # from cuda.h


class Memory:
    """Makes one call of the driver fail while memory is full."""

    def __init__(self, monkeypatch):
        self.is_full, self.cache_holds_it, self.times_emptied = False, False, 0
        self._monkeypatch = monkeypatch
        monkeypatch.setattr(torch.cuda, "empty_cache", self._empty_cache)

    def limit(self, gpu, name):
        call = getattr(gpu.driver.library, name)
        self._monkeypatch.setattr(
            gpu.driver.library, name, lambda *args: OUT_OF_MEMORY if self.is_full else call(*args)
        )

    def _empty_cache(self):
        self.times_emptied += 1
        self.is_full &= not self.cache_holds_it


@pytest.fixture
def memory(monkeypatch):
    return Memory(monkeypatch)


def ran_on_kernels(width=40):
    input = torch.randn(3, width)
    with count_launches() as launches:
        output = layer_norm(input, width)
    assert_close(output, torch.nn.functional.layer_norm(input.double(), (width,)))
    return bool(launches)


@pytest.mark.parametrize("call", ["cuModuleLoadData", "cuModuleGetFunction"])
def test_torch_s_cache_is_freed_and_the_load_is_tried_again(memory, call):
    gpu = EmulatedGpu()
    memory.limit(gpu, call)
    memory.is_full = memory.cache_holds_it = True
    with plug_in(lambda: gpu):
        assert ran_on_kernels()
    assert memory.times_emptied == 1


@pytest.mark.parametrize("during", ["the first-use check", "a later variant"])
def test_memory_that_stays_full_costs_only_those_calls(memory, during):
    gpu = EmulatedGpu()
    memory.limit(gpu, "cuModuleLoadData")
    gpu.compile = mock.Mock(wraps=gpu.compile)
    with plug_in(lambda: gpu):
        assert during == "the first-use check" or ran_on_kernels(width=72)
        memory.is_full = True
        with pytest.warns(RuntimeWarning, match="memory is too full.*free some") as warned:
            assert not ran_on_kernels()
        assert "driver" not in str(warned[0].message)
        assert not ran_on_kernels()  # with no second warning
        halfstep.set_backend("native")
        with pytest.raises(KernelsUnavailableError, match="memory is too full"):
            ran_on_kernels()
        memory.is_full = False
        assert ran_on_kernels()
    compiled = [call.args[0] for call in gpu.compile.call_args_list]
    assert len(compiled) == len(set(compiled))


def test_the_cache_is_left_alone_during_graph_capture(memory, monkeypatch):
    gpu = EmulatedGpu()
    memory.limit(gpu, "cuModuleLoadData")
    memory.is_full = True
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(TransientError):
        gpu.load(ADD)
    assert memory.times_emptied == 0


def test_a_device_that_had_no_room_for_a_context_opens_later(memory):
    gpu = EmulatedGpu()
    memory.limit(gpu, "cuDevicePrimaryCtxRetain")

    def open_gpu():
        gpu.driver.handle("cuDevicePrimaryCtxRetain", gpu.index)
        return gpu

    memory.is_full = True
    with plug_in(open_gpu):
        with pytest.warns(RuntimeWarning, match="memory is too full"):
            assert not ran_on_kernels()
        memory.is_full = False
        assert ran_on_kernels()


def test_the_compiler_s_lack_of_memory_or_of_files_passes_too(monkeypatch):
    nvrtc = load_nvrtc(13)
    with monkeypatch.context() as patch, pytest.raises(TransientError):
        patch.setattr(nvrtc._library, "nvrtcCompileProgram", lambda *args: 1)
        nvrtc.compile(ADD, "sm_80")
    busy = OSError(errno.EMFILE, "Too many open files")
    with mock.patch.object(ADD, "includes", side_effect=busy), pytest.raises(TransientError):
        nvrtc.compile(ADD, "sm_80")

"""Which backend a tensor gets in each mode, and what is said when kernels cannot run."""

import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

import halfstep
from halfstep.core import _backend_mode
from halfstep.core._errors import KernelsUnavailableError
from halfstep.core.cuda import _gpu, _nvrtc
from halfstep.core.cuda._driver import Driver
from tools.emulator import EmulatedGpu, emulate, plug_in

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def test_set_backend_returns_the_previous_mode_and_refuses_unknown_ones():
    assert halfstep.set_backend("torch") == "auto"
    with pytest.raises(ValueError, match="mode must be one of"):
        halfstep.set_backend("cuda")
    assert halfstep.set_backend("native") == "torch"


@pytest.mark.extended
def test_the_environment_gives_the_first_mode():
    script = "import halfstep; print(halfstep.set_backend('auto'))"
    environment = os.environ | {"HALFSTEP_BACKEND": " Native "}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment) == b"native\n"


def test_a_bad_mode_from_the_environment_is_named_at_first_use(monkeypatch):
    monkeypatch.setattr(_backend_mode, "mode", "fast")
    with pytest.raises(ValueError, match=r"HALFSTEP_BACKEND .* 'fast'"):
        halfstep.backend_for(torch.ones(1))


def test_backend_for_refuses_what_is_not_a_tensor():
    with pytest.raises(TypeError, match="got list"):
        halfstep.backend_for([1.0])


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_other_devices_take_pytorch_silently(device):
    assert halfstep.backend_for(torch.ones(1, device=device)) == "torch"


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("mode", ["auto", "native", "torch"])
def test_a_gpu_tensor_takes_the_kernels_unless_the_mode_is_torch(mode, dtype):
    halfstep.set_backend(mode)
    parameter = torch.nn.Parameter(torch.ones(1, dtype=dtype))
    with emulate():
        assert halfstep.backend_for(parameter) == ("torch" if mode == "torch" else "cuda")


@pytest.mark.parametrize("mode", ["auto", "native"])
def test_float64_and_wrapper_subclasses_take_pytorch_on_a_gpu(mode):
    halfstep.set_backend(mode)
    with emulate():
        assert halfstep.backend_for(torch.ones(1, dtype=torch.float64)) == "torch"
        assert halfstep.backend_for(TwoTensor(torch.ones(1), torch.ones(1))) == "torch"


def test_a_rocm_device_is_not_opened(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(_gpu, "Driver", mock.Mock(side_effect=AssertionError))
    assert _gpu._open_nvidia_gpu(torch.device("cuda", 0)) is None


def without_driver():
    return _gpu.Gpu(0, Driver("/nonexistent/driver.so"))


def with_a_driver_that_lacks_calls():
    return _gpu.Gpu(0, Driver("libm.so.6"))


def without_that_device():
    return _gpu.Gpu(10**6, EmulatedGpu().driver)


def without_nvrtc():
    emulated = EmulatedGpu()
    with (
        mock.patch.object(torch.version, "cuda", "99.1"),
        mock.patch.object(_gpu, "torch_nvrtc", _nvrtc.torch_nvrtc.__wrapped__),
    ):
        return _gpu.Gpu(emulated.index, emulated.driver)


BROKEN = [
    (without_driver, "driver cannot be loaded.*install or update it"),
    (with_a_driver_that_lacks_calls, "driver cannot be loaded.*cuInit"),
    (without_that_device, "cuDeviceGet failed with CUDA_ERROR_INVALID_DEVICE"),
    (without_nvrtc, r'NVRTC cannot be loaded.*pip install "nvidia-cuda-nvrtc==99\.\*"'),
]


@pytest.mark.parametrize(("open_gpu", "cause"), BROKEN)
def test_a_gpu_that_will_not_open_is_tried_and_reported_once(open_gpu, cause):
    opener = mock.Mock(side_effect=open_gpu)
    with plug_in(opener):
        with pytest.warns(RuntimeWarning, match=cause):
            assert halfstep.backend_for(torch.ones(1)) == "torch"
        assert halfstep.backend_for(torch.ones(1)) == "torch"
    assert opener.call_count == 1


@pytest.mark.parametrize(("open_gpu", "cause"), BROKEN)
def test_native_mode_names_the_cause_and_the_cure_every_time(open_gpu, cause):
    halfstep.set_backend("native")
    with plug_in(open_gpu):
        for _ in range(2):
            with pytest.raises(KernelsUnavailableError, match=f"{cause}.*set_backend"):
                halfstep.backend_for(torch.ones(1))


def test_torch_mode_opens_nothing():
    halfstep.set_backend("torch")
    with plug_in(mock.Mock(side_effect=AssertionError)):
        assert halfstep.backend_for(torch.ones(1)) == "torch"

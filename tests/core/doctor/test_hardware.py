"""Drivers, NVRTC and GPUs, with torch dressed as a GPU build over the stand-in driver."""

from unittest import mock

import pytest
import torch

from halfstep.core import _backend_mode
from halfstep.core.cuda import _gpu, _nvrtc
from halfstep.core.cuda._driver import Driver
from halfstep.core.doctor import _hardware, _ops
from halfstep.core.doctor._examine import check_torch
from tools.emulator import EmulatedGpu

GPU = torch.device("cuda", 0)


@pytest.fixture
def machine(monkeypatch):
    """Sets up one GPU, and returns the findings for the driver, NVRTC and that GPU."""

    def examine(*, cuda="13.0", hip=None, capability=90, driver_cuda=13000, init_status=0):
        emulated = EmulatedGpu(capability=capability)
        driver = Driver(str(emulated.driver.path))

        def driver_version(pointer):
            pointer._obj.value = driver_cuda

        driver.library.cuDriverGetVersion = driver_version
        driver.library.cuInit = lambda flags: init_status
        monkeypatch.setattr(_hardware, "Driver", lambda: driver)
        if not hip:
            monkeypatch.setattr(_gpu, "gpus", _gpu.Gpus(lambda _: _gpu.Gpu(emulated.index, driver)))
        for module in (_gpu, _hardware):
            monkeypatch.setattr(module, "torch_nvrtc", _nvrtc.torch_nvrtc.__wrapped__)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: init_status == 0)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Stand-in")
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: divmod(capability, 10))
        return [*_hardware.check_driver(), *_hardware.check_nvrtc(), *_hardware.check_device(GPU)]

    return examine


def test_a_healthy_gpu(machine):
    driver, nvrtc, gpu = machine(driver_cuda=13010)
    assert [driver.status, nvrtc.status, gpu.status] == ["ok"] * 3
    assert driver.facts == {"cuda": "13.1"}
    assert {75, 80, 90} <= set(nvrtc.facts["architectures"])
    assert gpu.facts == {"name": "Stand-in", "capability": 90, "target": "sm_90"}


@pytest.mark.parametrize(("mode", "status"), [("auto", "problem"), ("torch", "note")])
def test_missing_nvrtc(machine, mode, status):
    _backend_mode.set_backend(mode)
    _, nvrtc, gpu = machine(cuda="99.0", driver_cuda=99000)
    assert nvrtc.status == status
    assert "libnvrtc.so.99" in nvrtc.detail
    assert nvrtc.fix.endswith("'nvidia-cuda-nvrtc==99.*'")
    assert (gpu.status, gpu.detail) == ("note", "Stand-in, sm_90; its kernels need NVRTC")


def test_missing_nvrtc_is_no_problem_without_a_gpu(machine):
    driver, nvrtc, _ = machine(cuda="99.0", init_status=100)
    assert (driver.status, nvrtc.status) == ("note", "note")
    assert "sees no GPU" in driver.detail


def test_an_old_driver(machine):
    driver, *_ = machine(driver_cuda=12040)
    assert driver.status == "problem"
    assert "supports CUDA 12.4, too old for torch's CUDA 13.0" in driver.detail
    assert "--torch-backend=auto" in driver.fix


def test_a_driver_of_the_same_major_release_will_do(machine):
    assert machine(cuda="12.8", driver_cuda=12020)[0].status == "ok"


def test_a_driver_that_will_not_start(machine):
    driver, _, gpu = machine(init_status=801)
    assert (driver.status, gpu.status) == ("problem", "problem")
    assert "cuInit failed with CUDA_ERROR_NOT_SUPPORTED" in driver.detail
    assert "nvidia-smi" in driver.fix


@pytest.mark.parametrize(
    ("library", "cuda", "status"),
    [("absent.so", None, "ok"), ("absent.so", "13.0", "note"), ("libm.so.6", "13.0", "problem")],
)
def test_a_driver_that_will_not_load(monkeypatch, library, cuda, status):
    monkeypatch.setattr(_hardware, "Driver", lambda: Driver(library))
    monkeypatch.setattr(torch.version, "cuda", cuda)
    (finding,) = _hardware.check_driver()
    assert finding.status == status


def test_a_cpu_build_beside_a_gpu(machine):
    driver, *_ = machine(cuda=None)
    assert driver.status == "note"
    assert "CPU build" in driver.detail
    assert "--torch-backend=auto" in driver.fix


def test_a_gpu_newer_than_nvrtc_gets_ptx(machine):
    *_, gpu = machine(capability=250)
    assert gpu.status == "note"
    assert gpu.facts["target"].startswith("compute_")


def test_a_gpu_older_than_nvrtc(machine):
    *_, gpu = machine(capability=61)
    assert gpu.status == "problem"
    assert "(sm_61) is older than any" in gpu.detail
    assert "--torch-backend=cu126" in gpu.fix


def test_a_rocm_build_is_healthy_and_takes_pytorch(machine, monkeypatch):
    monkeypatch.setattr(_gpu, "Driver", mock.Mock(side_effect=AssertionError))
    monkeypatch.setattr(_gpu, "gpus", _gpu.Gpus(_gpu._open_nvidia_gpu))
    assert [finding.status for finding in machine(cuda=None, hip="7.1")] == ["ok"] * 3
    assert check_torch().detail.endswith("ROCm 7.1 build")
    assert _ops._choose(GPU) == ("torch", "not an NVIDIA GPU")


def test_every_device_is_listed(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)
    assert list(map(str, _hardware.find_devices())) == ["cpu", "cuda:0", "cuda:1"]


def test_no_compiler_is_only_a_note(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    (finding,) = _hardware.check_simd()
    assert finding.status == "note"
    assert finding.detail.endswith("'no-such-compiler', which is not a program")
    assert finding.fix.startswith("install GCC")

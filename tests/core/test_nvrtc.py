"""Choosing a target, and compiling with the real NVRTC."""

import pytest

from halfstep.core._errors import KernelsUnavailableError
from halfstep.core.cuda import _kernel
from halfstep.core.cuda._nvrtc import choose_target, load_nvrtc
from tests.support.kernels import ADD, inline_kernel

ARCHITECTURES = [70, 75, 80, 86, 90, 100, 120]


@pytest.mark.parametrize(
    ("capability", "target"),
    [(75, "sm_75"), (89, "sm_86"), (103, "sm_100"), (110, "compute_100"), (130, "compute_120")],
)
def test_choose_target(capability, target):
    assert choose_target(capability, ARCHITECTURES) == target


@pytest.mark.parametrize(
    ("capability", "known", "target"),
    [
        (103, [90, 100, 101, 120], "sm_100"),
        (89, [80, 86, 87], "sm_86"),
        (75, [70, 72], "sm_70"),
        (70, [60, 62], "compute_60"),
        (60, [52, 53], "compute_52"),
        (110, [100, 101, 120], "compute_100"),
        (87, [80, 86, 87], "sm_87"),
        (87, [80, 86], "compute_86"),
        (101, [100, 120], "compute_100"),
    ],
)
def test_tegra_gpus_share_machine_code_with_no_other(capability, known, target):
    assert choose_target(capability, known) == target


def test_a_gpu_older_than_nvrtc_names_the_cure():
    with pytest.raises(KernelsUnavailableError, match=r"sm_61.*earlier CUDA"):
        choose_target(61, ARCHITECTURES)


@pytest.mark.parametrize("major", [12, 13])
def test_cubin_and_ptx(major):
    nvrtc = load_nvrtc(major)
    assert nvrtc.version[0] == major
    assert {75, 80, 90} <= set(nvrtc.architectures)
    assert nvrtc.compile(ADD, "sm_80").startswith(b"\x7fELF")
    ptx = nvrtc.compile(ADD, "compute_80")
    assert b".entry inline_kernel" in ptx
    assert ptx.endswith(b"\0")  # the driver reads PTX as a C string


def test_a_compile_error_carries_the_log():
    with pytest.raises(KernelsUnavailableError, match=r"sm_80.*inline\.cu\(6\).*missing"):
        load_nvrtc(13).compile(inline_kernel("missing();", "float* output"), "sm_80")


def test_missing_sources_name_the_cure(monkeypatch, tmp_path):
    monkeypatch.setattr(_kernel, "SOURCE_ROOT", tmp_path)
    with pytest.raises(KernelsUnavailableError, match="reinstall halfstep"):
        load_nvrtc(13).compile(ADD, "sm_80")

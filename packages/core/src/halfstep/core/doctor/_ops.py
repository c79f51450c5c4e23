"""The backend that each op takes on each device, why, and whether it computes the right values."""

import dataclasses
import importlib
from collections.abc import Iterator
from importlib.util import find_spec

import torch

from halfstep.core import _backend_mode
from halfstep.core._errors import KernelsUnavailableError
from halfstep.core.cuda import _gpu
from halfstep.core.doctor import _commands
from halfstep.core.doctor._hardware import split_fix
from halfstep.core.doctor._report import Finding, describe
from halfstep.core.doctor.self_testing import in_float64

TOLERANCE = 4 * torch.finfo(torch.float16).eps  # relative to a tensor's largest element


def check_mode() -> Iterator[Finding]:
    mode = _backend_mode.mode
    if mode in _backend_mode.MODES:
        yield Finding("mode", "ok", f"{mode} (HALFSTEP_BACKEND)", facts={"mode": mode})
        return
    _backend_mode.set_backend("auto")
    detail = (
        f"HALFSTEP_BACKEND is {mode!r}, not one of {', '.join(_backend_mode.MODES)}, "
        "so every op fails; the checks below assume auto"
    )
    yield Finding("mode", "problem", detail, _commands.set_mode("auto"), {"mode": mode})


def topic_of(package: str, device: torch.device) -> str:
    return f"{package.partition('.')[2]} on {device}"


def fix_for_fault(device: torch.device) -> str:
    """After a crash or a wrong result: turn the kernels off if they ran, else reinstall torch."""
    if _choose(device)[0] != "torch":
        return _commands.set_mode("torch")
    return _commands.torch_for()


def check_op(package: str, device: torch.device) -> Iterator[Finding]:
    # This imports the package. If that raises, the caller blames the install and not the device.
    if find_spec(f"{package}.self_test") is None:
        yield Finding(topic_of(package, device), "note", "imports, but has no self-test")
        return
    try:
        yield _test(package, device, *_choose(device))
        return
    except KernelsUnavailableError as refusal:
        why, fix = split_fix(refusal.__cause__ or refusal)
    if _backend_mode.mode == "native":
        detail = f"fails, as native mode allows no fallback: {why}"
        fix = fix or _commands.set_mode("auto")
        yield Finding(topic_of(package, device), "problem", detail, fix, {"backend": None})
    else:
        fallback = _test(package, device, "torch", why)
        yield dataclasses.replace(fallback, status="problem", fix=fix or fix_for_fault(device))


def _choose(device: torch.device) -> tuple[_backend_mode.Backend, str]:
    """The backend that ops will try on this device, and why."""
    if _backend_mode.mode == "torch":
        return "torch", "the mode is torch"
    try:
        is_nvidia = _gpu.gpus.find(device) is not None
    except KernelsUnavailableError:
        is_nvidia = True
    if is_nvidia:
        return "cuda", "an NVIDIA GPU"
    if device.type != "cpu":
        return "torch", "not an NVIDIA GPU"
    if _backend_mode.mode == "native":
        return "simd", "the mode is native"
    return "torch", "CPU kernels need native mode"


def _test(package: str, device: torch.device, backend: _backend_mode.Backend, why: str) -> Finding:
    # Native mode raises an error whenever the kernels cannot run. Auto mode would only warn, once.
    previous = _backend_mode.set_backend("torch" if backend == "torch" else "native")
    try:
        pairs = importlib.import_module(f"{package}.self_test").run(device)
        errors = [(in_float64(got) - exact).abs().max() / exact.abs().max() for got, exact in pairs]
        error = torch.stack(errors).nan_to_num(torch.inf, torch.inf).max().item()
        passed, outcome = error <= TOLERANCE, f"error {error:.0e}"
    except KernelsUnavailableError:
        raise
    except Exception as failure:
        passed, outcome = False, describe(failure)
    finally:
        _backend_mode.set_backend(previous)
    return Finding(
        topic_of(package, device),
        "ok" if passed else "problem",
        f"{backend} ({why}); self-test {'passed' if passed else 'failed'}, {outcome}",
        None if passed else fix_for_fault(device),
        {"backend": backend, "passed": passed},
    )

"""The checks that need torch, in order. They run in the doctor's child process."""

import dataclasses
import functools
import json
import re
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from halfstep.core.doctor import _commands
from halfstep.core.doctor._install import installed_packages
from halfstep.core.doctor._report import Finding, Starting, describe, guarded

OLDEST_TORCH = "2.11"


def write_journal(path: str) -> None:
    """Write a line of JSON as each check starts, one for each finding, and null at the end."""
    with Path(path).open("w", buffering=1, encoding="utf-8") as journal:
        for entry in examine():
            print(json.dumps(dataclasses.asdict(entry)), file=journal)
        print("null", file=journal)


def examine() -> Iterator[Finding | Starting]:
    yield Starting("torch", _reinstall_torch())
    finding = check_torch()
    yield finding
    if finding.status == "problem":
        return

    yield Starting("halfstep", _commands.reinstall_halfstep())
    from halfstep.core.doctor import _hardware, _ops  # these import torch

    yield from guarded("mode", _ops.check_mode)
    yield Starting("driver", _hardware.REINSTALL_DRIVER)
    yield from guarded("driver", _hardware.check_driver)
    devices = _hardware.find_devices()
    yield Starting("nvrtc", _reinstall_torch())
    yield from guarded("nvrtc", _hardware.check_nvrtc)
    for device in devices:
        yield Starting(str(device), _hardware.REINSTALL_DRIVER)
        yield from guarded(str(device), functools.partial(_hardware.check_device, device))
    yield from guarded("simd", _hardware.check_simd)
    for device in devices:
        for package in installed_packages():
            topic = _ops.topic_of(package, device)
            yield Starting(topic, _ops.fix_for_fault(device))
            yield from guarded(topic, functools.partial(_ops.check_op, package, device))


def check_torch() -> Finding:
    spec = find_spec("torch")
    if spec is None or spec.origin is None:
        fix = _commands.pip("install", f"torch>={OLDEST_TORCH}")
        return Finding("torch", "problem", "not installed", fix)
    if (origin := Path(spec.origin)).name == "torch.py":
        return Finding("torch", "problem", f"{origin} hides torch", _commands.move_aside(origin))
    try:
        import torch

        version, cuda, hip = str(torch.__version__), torch.version.cuda, torch.version.hip
    except Exception as error:
        detail = f"{origin} does not import: {describe(error)}"
        return Finding("torch", "problem", detail, _reinstall_torch())

    build = f"CUDA {cuda}" if cuda else f"ROCm {hip}" if hip else "CPU"
    facts = {"version": version, "cuda": cuda, "rocm": hip}
    if _release(version) < _release(OLDEST_TORCH):
        fix = _commands.pip("install", "--upgrade", f"torch>={OLDEST_TORCH}")
        return Finding("torch", "problem", f"{version} is older than {OLDEST_TORCH}", fix, facts)
    return Finding("torch", "ok", f"{version}, {build} build", facts=facts)


def _reinstall_torch() -> str:
    return _commands.pip("install", "--force-reinstall", f"torch>={OLDEST_TORCH}")


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]

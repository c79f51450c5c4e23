"""The sections that gather facts instead of running tests. Arguments: NAME BACKEND FILE."""

import contextlib
import json
import platform
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import halfstep
from halfstep.core.cuda._gpu import gpu_of
from halfstep.core.cuda._nvrtc import torch_nvrtc
from tools.emulator import emulate


def environment(device: torch.device) -> Iterator[tuple[str, Any]]:
    yield "python", platform.python_version()
    yield "platform", platform.platform()
    yield "halfstep", halfstep.__version__
    yield "torch", str(torch.__version__)
    yield "torch_cuda", torch.version.cuda
    if device.type == "cuda":
        is_nvidia = torch.version.cuda is not None and torch.cuda.is_available()
        yield "gpu", torch.cuda.get_device_name(device) if is_nvidia else None
        if not is_nvidia:
            raise SystemExit("torch sees no NVIDIA GPU")
        yield "gpus", torch.cuda.device_count()
        yield "memory_bytes", torch.cuda.get_device_properties(device).total_memory
        yield "nvrtc", torch_nvrtc().version
    gpu = gpu_of(torch.empty(1, device=device))
    yield "driver", gpu.driver.integer("cuDriverGetVersion")
    yield "capability", gpu.capability
    yield "multiprocessors", gpu.multiprocessors
    yield "target", gpu.target


def bandwidth(device: torch.device) -> Iterator[tuple[str, Any]]:
    from tools.benchmarking import bandwidth_report  # if it is broken, only this section is

    rows = bandwidth_report(device, quick=device.type != "cuda")
    yield "rows", rows
    if failures := [row["name"] for row in rows if "error" in row]:
        raise SystemExit(f"could not measure {failures}")


def main(name: str, backend: str, file: str) -> None:
    measure = {"environment": environment, "bandwidth": bandwidth}[name]
    emulated = backend == "emulator"
    halfstep.set_backend("native")
    facts = {}
    with emulate(check=False) if emulated else contextlib.nullcontext():
        # Saved one by one, to keep those from before a failure.
        for key, value in measure(torch.device("cpu" if emulated else "cuda:0")):
            facts[key] = value
            Path(f"{file}.new").write_text(json.dumps(facts, default=str))
            Path(f"{file}.new").replace(file)


if __name__ == "__main__":
    main(*sys.argv[1:])

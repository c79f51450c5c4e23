"""The sections that gather facts instead of running tests.

The GPU check runs each as ``python -m tools.gpu_runner.measurements NAME BACKEND OUTPUT_FILE``.
"""

import contextlib
import json
import platform
import subprocess
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

import halfstep
from halfstep.core.cuda._gpu import gpu_of
from halfstep.core.cuda._nvrtc import torch_nvrtc
from tools.emulator import emulate
from tools.simulated_cuda import is_simulated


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


def doctor(device: torch.device) -> Iterator[tuple[str, Any]]:
    command = [sys.executable, "-m", "halfstep", "doctor", "--json"]
    findings = json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)["findings"]
    yield "findings", findings
    if problems := [item["topic"] for item in findings if item["status"] == "problem"]:
        raise SystemExit(f"the doctor finds problems with {problems}")
    passed = [item for item in findings if item["status"] == "ok"]  # "note" means no self-test
    on_device = [item["facts"] for item in passed if item["topic"].endswith(f" on {device}")]
    if device.type == "cuda" and {facts["backend"] for facts in on_device} != {"cuda"}:
        raise SystemExit(f"the doctor did not test each op's kernels on {device}")


def bandwidth(device: torch.device) -> Iterator[tuple[str, Any]]:
    # Imported here, so that a broken benchmark does not fail the sections that do not use it.
    from tools.benchmark import bandwidth_rows

    return _row_by_row(bandwidth_rows(device, _is_stand_in(device)))


def steps(device: torch.device) -> Iterator[tuple[str, Any]]:
    from tools.benchmark import step_rows

    return _row_by_row(step_rows(device, _is_stand_in(device)))


def scaling(device: torch.device) -> Iterator[tuple[str, Any]]:
    from tools.benchmark import scaling_rows

    return _row_by_row(scaling_rows(device, _is_stand_in(device)))


def compiled_step(device: torch.device) -> Iterator[tuple[str, Any]]:
    from tools.benchmark import compiled_step_rows

    return _row_by_row(compiled_step_rows(device, _is_stand_in(device)))


def embedder_steps(device: torch.device) -> Iterator[tuple[str, Any]]:
    from tools.benchmark import embedder_rows

    return _row_by_row(embedder_rows(device, _is_stand_in(device)))


def fairseq_steps(device: torch.device) -> Iterator[tuple[str, Any]]:
    from tools.benchmark import fairseq_rows

    return _row_by_row(fairseq_rows(device, _is_stand_in(device)))


def _is_stand_in(device: torch.device) -> bool:
    return device.type != "cuda" or is_simulated()


def _row_by_row(measured: Iterable[dict[str, Any]]) -> Iterator[tuple[str, Any]]:
    rows = []
    for row in measured:
        rows.append(row)
        yield "rows", rows
    if failures := [row["name"] for row in rows if "error" in row]:
        raise SystemExit(f"could not measure {failures}")


def main(name: str, backend: str, file: str) -> None:
    sections = (
        environment, doctor, bandwidth, steps, scaling, compiled_step, embedder_steps, fairseq_steps
    )  # fmt: skip
    measure = next(section for section in sections if section.__name__ == name)
    emulated = backend == "emulator"
    halfstep.set_backend("native")
    facts = {}
    with emulate(check=False) if emulated else contextlib.nullcontext():
        # Save after each fact, so that a failure or the deadline loses none of the earlier ones.
        for key, value in measure(torch.device("cpu" if emulated else "cuda:0")):
            facts[key] = value
            Path(f"{file}.new").write_text(json.dumps(facts, default=str))
            Path(f"{file}.new").replace(file)


if __name__ == "__main__":
    main(*sys.argv[1:])

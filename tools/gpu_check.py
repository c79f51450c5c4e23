"""Checks the kernels on a GPU, in under 10 minutes, and writes the results to one JSON file.

    python tools/gpu_check.py [--output FILE] [SECTION ...]

It runs from a bare checkout and needs only torch and pytest, and transformers for the `bert`
section. Each section has its own process and a deadline, so the rest go on after a failure, a crash
or a hang.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tools.gpu_check_parts.processes import Result, Runner
from tools.packaging.link_tree import ROOT
from tools.simulated_cuda import DEVICE_NAME


class Section(NamedTuple):
    name: str
    tests: str | None = None  # a path for pytest; without one, a function in measurements.py
    slow: bool = False
    gap: str | None = None  # what a run with no GPU leaves unchecked
    kernels: bool = True  # otherwise the tests take the PyTorch path
    needs_cuda: bool = False  # so --emulator leaves it out


class Phase(NamedTuple):
    """Sections that may share the GPU, and when they must end, in seconds from the start."""

    deadline: int
    sections: list[Section]


def _hardware(name: str, gap: str, slow: bool = False, needs_cuda: bool = False) -> Section:
    return Section(name, f"tests/hardware/test_{name}.py", slow, gap, needs_cuda=needs_cuda)


_PACKAGES = sorted(folder.name for folder in (ROOT / "packages").iterdir() if folder.name != "core")
_TESTS = [
    _hardware("conversions", "C++ stood in for the inline PTX"),
    _hardware("threads", "the contexts were the stand-in driver's"),
    _hardware("streams", "launches ran at once, so no stream order could go wrong"),
    _hardware("graphs", "a recording of ops and launches stood in for a CUDA graph"),
    _hardware("host_syncs", "a model of torch's sync debug mode stood in for it"),
    _hardware("device_rules", "the simulated device was checked against itself", needs_cuda=True),
    _hardware("nccl", "gloo stood in for NCCL"),
    Section("compile", "tests/integration/test_compile.py", gap="Inductor made no GPU code"),
    Section("doctor", gap="there was no driver to examine"),
    *(Section(package, f"tests/{package}") for package in _PACKAGES),
    *(Section(f"{package}_on_pytorch", f"tests/{package}", kernels=False) for package in _PACKAGES),
]
_NO_TIMINGS = "the timings say nothing about any GPU"
PHASES = [
    Phase(60, [Section("environment", gap="there was no device or driver")]),
    Phase(260, _TESTS),
    Phase(320, [_hardware("large", "only small sizes ran, not 2^31 elements", slow=True)]),
    Phase(420, [Section("bandwidth", gap=_NO_TIMINGS)]),
    Phase(570, [Section("bert", gap=_NO_TIMINGS)]),
]


def main() -> int:
    arguments = _parse_arguments()
    start = time.monotonic()
    results: dict[str, Result] = {}
    report: dict[str, Any] = {
        "backend": "emulator" if arguments.emulator else "cuda",
        "simulated": arguments.simulated,
        "finished": False,
        "passed": False,
        "sections": results,
    }

    def save() -> None:
        report["seconds"] = round(time.monotonic() - start, 1)
        arguments.output.write_text(json.dumps(report, indent=2) + "\n")

    save()  # a bad path should fail now, not after the work
    with tempfile.TemporaryDirectory() as folder:
        runner = Runner(report["backend"], Path(folder), arguments.simulated)

        def run(section: Section, deadline: float) -> Result:
            if section.tests is None:
                return runner.measure(section.name, deadline)
            return runner.test(section.name, section.tests, section.slow, deadline, section.kernels)

        for seconds, sections in PHASES:
            wanted = [s for s in sections if s.name in arguments.sections or not arguments.sections]
            wanted = [s for s in wanted if not (s.needs_cuda and arguments.emulator)]
            deadline = start + seconds * arguments.patience
            with ThreadPoolExecutor(min(os.cpu_count() or 1, len(sections))) as pool:
                running = {pool.submit(run, section, deadline): section for section in wanted}
                for future in as_completed(running):
                    section = running[future]
                    results[section.name] = result = future.result()
                    if (arguments.emulator or arguments.simulated) and section.gap:
                        result["not_exercised"] = section.gap
                    print(_summary(section.name, result), flush=True)
                    save()
            if results.get("environment", {}).get("data", {}).get("gpu", "unknown") is None:
                print("torch sees no NVIDIA GPU. To exercise this script, add --simulated.")
                return 2

    report["finished"] = True
    report["passed"] = all(result["status"] in ("passed", "skipped") for result in results.values())
    save()
    where = DEVICE_NAME if arguments.simulated else report["backend"]
    print(f"{'Passed' if report['passed'] else 'FAILED'} on {where}: {arguments.output}")
    return 0 if report["passed"] else 1


def _parse_arguments() -> argparse.Namespace:
    names = [section.name for phase in PHASES for section in phase.sections]
    parser = argparse.ArgumentParser(description="Check halfstep's kernels on a GPU.")
    parser.add_argument("sections", nargs="*", help=f"all by default: {' '.join(names)}")
    parser.add_argument("--output", type=Path, default=Path("gpu_check.json"))
    stand_in = parser.add_mutually_exclusive_group().add_argument
    stand_in("--simulated", action="store_true", help="exercise the script on a simulated device")
    stand_in("--emulator", action="store_true", help="exercise the script on CPU tensors")
    parser.add_argument("--patience", type=float, default=1.0, help="multiplies every deadline")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(names):
        parser.error(f"no section {sorted(unknown)}; choose from {names}")
    return arguments


def _summary(name: str, result: Result) -> str:
    counts = ", ".join(f"{count} {outcome}" for outcome, count in result.get("counts", {}).items())
    return f"{name:<26}{result['status']:<10}{result['seconds']:>6.1f} s  {counts}".rstrip()


if __name__ == "__main__":
    sys.exit(main())

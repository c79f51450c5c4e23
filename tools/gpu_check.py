"""Checks the kernels on a GPU, in under 8 minutes, and writes the results to one JSON file.

    python tools/gpu_check.py [--output FILE] [SECTION ...]

It runs from a bare checkout and needs only torch and pytest. Each section has its own process and
a deadline, so the rest go on after a failure, a crash or a hang.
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


class Section(NamedTuple):
    name: str
    tests: str | None = None  # a path for pytest; without one, a function in measurements.py
    slow: bool = False
    emulator_gap: str | None = None


class Phase(NamedTuple):
    """Sections that may share the GPU, and when they must end, in seconds from the start."""

    deadline: int
    sections: list[Section]


def _hardware(name: str, emulator_gap: str, slow: bool = False) -> Section:
    return Section(name, f"tests/hardware/test_{name}.py", slow, emulator_gap)


_OP_PACKAGES = sorted(
    folder.name for folder in (ROOT / "csrc").iterdir() if (ROOT / "tests" / folder.name).is_dir()
)
_TESTS = [
    _hardware("conversions", "C++ stood in for the inline PTX"),
    _hardware("threads", "the contexts were the stand-in driver's"),
    _hardware("streams", "launches ran at once, so no stream order could go wrong"),
    _hardware("graphs", "a recording of ops and launches stood in for a CUDA graph"),
    _hardware("host_syncs", "a dispatch mode stood in for torch's sync debug mode"),
    *(Section(package, f"tests/{package}") for package in _OP_PACKAGES),
]
PHASES = [
    Phase(60, [Section("environment", emulator_gap="there was no device, driver or NVRTC")]),
    Phase(280, _TESTS),
    Phase(350, [_hardware("large", "only small sizes ran, not 2^31 elements", slow=True)]),
    Phase(465, [Section("bandwidth", emulator_gap="the timings say nothing about any GPU")]),
]


def main() -> int:
    arguments = _parse_arguments()
    start = time.monotonic()
    results: dict[str, Result] = {}
    report: dict[str, Any] = {
        "backend": "emulator" if arguments.emulator else "cuda",
        "finished": False,
        "passed": False,
        "sections": results,
    }

    def save() -> None:
        report["seconds"] = round(time.monotonic() - start, 1)
        arguments.output.write_text(json.dumps(report, indent=2) + "\n")

    save()  # a bad path should fail now, not after the work
    with tempfile.TemporaryDirectory() as folder:
        runner = Runner(report["backend"], Path(folder))

        def run(section: Section, deadline: float) -> Result:
            if section.tests is None:
                return runner.measure(section.name, deadline)
            return runner.test(section.name, section.tests, section.slow, deadline)

        for seconds, sections in PHASES:
            wanted = [s for s in sections if s.name in arguments.sections or not arguments.sections]
            deadline = start + seconds * arguments.patience
            with ThreadPoolExecutor(min(os.cpu_count() or 1, len(sections))) as pool:
                running = {pool.submit(run, section, deadline): section for section in wanted}
                for future in as_completed(running):
                    section = running[future]
                    results[section.name] = result = future.result()
                    if arguments.emulator and section.emulator_gap:
                        result["not_exercised"] = section.emulator_gap
                    print(_summary(section.name, result), flush=True)
                    save()
            if results.get("environment", {}).get("data", {}).get("gpu", "unknown") is None:
                print("torch sees no NVIDIA GPU. To exercise this script, add --emulator.")
                return 2

    report["finished"] = True
    report["passed"] = all(result["status"] == "passed" for result in results.values())
    save()
    print(
        f"{'Passed' if report['passed'] else 'FAILED'} on {report['backend']}: {arguments.output}"
    )
    return 0 if report["passed"] else 1


def _parse_arguments() -> argparse.Namespace:
    names = [section.name for phase in PHASES for section in phase.sections]
    parser = argparse.ArgumentParser(description="Check halfstep's kernels on a GPU.")
    parser.add_argument("sections", nargs="*", help=f"all by default: {' '.join(names)}")
    parser.add_argument("--output", type=Path, default=Path("gpu_check.json"))
    parser.add_argument("--emulator", action="store_true", help="exercise the script with no GPU")
    parser.add_argument("--patience", type=float, default=1.0, help="multiplies every deadline")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(names):
        parser.error(f"no section {sorted(unknown)}; choose from {names}")
    return arguments


def _summary(name: str, result: Result) -> str:
    counts = ", ".join(f"{count} {outcome}" for outcome, count in result.get("counts", {}).items())
    return f"{name:<14}{result['status']:<10}{result['seconds']:>6.1f} s  {counts}".rstrip()


if __name__ == "__main__":
    sys.exit(main())

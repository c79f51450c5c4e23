"""Checks the kernels on a GPU, in under 10 minutes, and writes the results to one JSON file.

    python tools/gpu_check.py [--output FILE] [SECTION ...]

It runs from a checkout in which halfstep is not installed. It needs only torch and pytest; the
sections on models also need transformers, sentence-transformers or fairseq. Each section has its
own process and a deadline, so the other sections still run after one fails, crashes or hangs.
"""

import argparse
import importlib.util
import json
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))

from tools.gpu_runner.processes import Result, Runner
from tools.gpu_runner.sections import PHASES, Section, phases_of
from tools.simulated_cuda import DEVICE_NAME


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
            needs = {"transformers": section.needs_transformers, "fairseq": section.needs_fairseq}
            needs |= dict.fromkeys(("sentence_transformers", "datasets"), section.needs_embedders)
            for name in filter(needs.get, needs):
                if not importlib.util.find_spec(name):
                    return {"status": "skipped", "seconds": 0, "output": f"{name} is not installed"}
            if section.tests is None:
                return runner.measure(section.name, deadline)
            choice = section.kernels, section.keywords
            return runner.test(section.name, section.tests, section.slow, deadline, *choice)

        for seconds, wanted in phases_of(arguments.sections, has_cuda=not arguments.emulator):
            deadline = start + seconds * arguments.patience
            with ThreadPoolExecutor(min(os.cpu_count() or 1, len(wanted))) as pool:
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
    parser = argparse.ArgumentParser(
        "python tools/gpu_check.py", description="Check halfstep's kernels on a GPU."
    )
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
    note = result["output"] if result["status"] == "skipped" else counts
    return f"{name:<26}{result['status']:<10}{result['seconds']:>6.1f} s  {note}".rstrip()


if __name__ == "__main__":
    sys.exit(main())

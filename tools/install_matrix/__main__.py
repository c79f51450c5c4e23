"""Installs the last commit in every supported way, and trains a few steps in each install.

    make test-install ARGS="[--quick] [ROW ...]"

Run it from an environment with the dev extra, on Linux or macOS. Most rows borrow that
environment's torch; the rest download their own with uv, about 15 GB in all.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tools.install_matrix.rows import QUICK, ROWS
from tools.install_matrix.workshop import NotAvailableError, RowError, Workshop


def run_row(name: str, workshop: Workshop) -> str:
    """Print the row's line, and return its outcome."""
    start = time.monotonic()
    try:
        outcome, remark = "passed", ROWS[name](workshop)
    except NotAvailableError as error:
        outcome, remark = "not run", str(error)
    except (RowError, OSError, subprocess.TimeoutExpired) as error:
        outcome, remark = "FAILED", str(error)
    finally:
        workshop.clear_row()
    print(f"{outcome:<8}{name:<16}{time.monotonic() - start:4.0f} s  {remark}", flush=True)
    return outcome


def main() -> int:
    parser = argparse.ArgumentParser(
        "python -m tools.install_matrix",
        description="Install the last commit in every supported way.",
    )
    parser.add_argument("--quick", action="store_true", help=f"run only: {', '.join(QUICK)}")
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join(ROWS))
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.rows if name not in ROWS]:
        parser.error(f"no row is called {unknown[0]}; choose from {', '.join(ROWS)}")
    names = [*(QUICK if arguments.quick else ()), *arguments.rows] or list(ROWS)

    with tempfile.TemporaryDirectory(prefix="halfstep-matrix-") as scratch:
        workshop = Workshop(Path(scratch).resolve())
        outcomes = [run_row(name, workshop) for name in dict.fromkeys(names)]
    print(", ".join(f"{outcomes.count(outcome)} {outcome}" for outcome in dict.fromkeys(outcomes)))
    return 1 if "FAILED" in outcomes or "passed" not in outcomes else 0


if __name__ == "__main__":
    sys.exit(main())

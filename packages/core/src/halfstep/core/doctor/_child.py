"""Runs the checks in a child process, and reports on one that crashes or hangs."""

import json
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from halfstep.core.doctor import _commands
from halfstep.core.doctor._report import Finding, Starting

DEADLINE_SECONDS = 600  # in native mode, each package may first have to build its SIMD kernels

# With the parent's search path, the child finds the same halfstep and the same torch.
_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from halfstep.core.doctor._examine import write_journal; write_journal(sys.argv[1])"
)


def examine_in_child() -> Iterator[Finding]:
    # The findings get their own file, because native code may print to stdout. The output goes
    # to a file too, because a pipe could stay open after a hung child is killed.
    with tempfile.TemporaryDirectory(prefix="halfstep-doctor-") as folder:
        journal, output = Path(folder, "journal"), Path(folder, "output")
        journal.touch()
        ending = _run(journal, output)
        lines = journal.read_text(encoding="utf-8").split("\n")[:-1]
        said = output.read_text(errors="replace").strip().splitlines()

    check = Starting("halfstep", _commands.reinstall_halfstep())
    for entry in map(json.loads, lines):
        if entry is None:
            return
        if "starting" in entry:
            check = Starting(**entry)
        else:
            yield Finding(**entry)
    last_output = f' after saying "{said[-1].strip()[:300]}"' if said else ""
    detail = f"the process {ending} during this check{last_output}; later checks did not run"
    yield Finding(check.starting, "problem", detail, check.fix)


def _run(journal: Path, output: Path) -> str:
    """Run the child, and say in words how it ended."""
    command = [sys.executable, "-W", "ignore", "-c", _PROGRAM, str(journal), *sys.path]
    with output.open("wb") as log:
        try:
            status = subprocess.call(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, timeout=DEADLINE_SECONDS
            )
        except subprocess.TimeoutExpired:
            return f"was stopped after {DEADLINE_SECONDS} s"
    if status < 0:
        return f"crashed ({signal.strsignal(-status)})"
    return f"exited with status {status}"

"""Runs the examination in a child process, and reports on one that crashes or hangs."""

import dataclasses
import json
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from halfstep.core.doctor import _commands
from halfstep.core.doctor._report import Finding

DEADLINE_SECONDS = 600  # native mode may have four SIMD modules to build

# With the parent's search path, the child finds the same halfstep and the same torch.
_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from halfstep.core.doctor._child import write_journal; write_journal(sys.argv[1])"
)


def write_journal(path: str) -> None:
    """In the child: one line as each check starts, and one for each finding."""
    from halfstep.core.doctor._examine import examine

    with Path(path).open("w", buffering=1, encoding="utf-8") as journal:
        for entry in examine():
            print(json.dumps(dataclasses.asdict(entry)), file=journal)
        print("null", file=journal)


@dataclasses.dataclass
class Starting:
    """Announces a check, with the cure to offer should it never end."""

    starting: str
    cure: str


def examine_in_child() -> Iterator[Finding]:
    # Files, because native code prints where it likes, and a pipe may outlive a hung child.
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
    last_words = f' after saying "{said[-1].strip()[:300]}"' if said else ""
    detail = f"the process {ending} during this check{last_words}; later checks did not run"
    yield Finding(check.starting, "problem", detail, check.cure)


def _run(journal: Path, output: Path) -> str:
    """Say how the child ended."""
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

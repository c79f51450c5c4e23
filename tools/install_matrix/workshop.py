"""The scratch folder, and what rows draw from it: clones, built files, uv and other Pythons."""

import functools
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from tools.packaging.link_tree import ROOT

_COMMAND_SECONDS = 1800  # enough to download torch


class RowError(Exception):
    """A row found something wrong."""


class NotAvailableError(Exception):
    """This machine lacks what a row needs."""


def run(
    *command: str | Path, cwd: Path, env: Mapping[str, str] | None = None, status: int = 0
) -> str:
    """Return the command's standard output, if it exits with ``status``."""
    result = subprocess.run(
        command,
        cwd=cwd,
        env=env,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
        timeout=_COMMAND_SECONDS,
    )
    if result.returncode != status:
        raise RowError(
            f"{shlex.join(map(str, command))} exited with {result.returncode}\n"
            f"{result.stdout[-3000:]}{result.stderr[-3000:]}"
        )
    return result.stdout


class Workshop:
    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._row = scratch / "row"
        self._commit: str | None = None

    def folder(self) -> Path:
        """An empty folder that lasts until the row ends."""
        self._row.mkdir(exist_ok=True)
        return Path(tempfile.mkdtemp(dir=self._row))

    def clear_row(self) -> None:
        shutil.rmtree(self._row, ignore_errors=True)

    def clone(self) -> Path:
        """Clone the commit that was HEAD at the first call. The space in the path tests quoting."""
        self._commit = self._commit or run("git", "rev-parse", "HEAD", cwd=ROOT).strip()
        clone = self.folder() / "a clone"
        run("git", "clone", "--no-checkout", ROOT, clone, cwd=self._scratch)
        run("git", "checkout", "-B", "matrix", self._commit, cwd=clone)
        return clone

    def dist(self, pattern: str) -> Path:
        """A folder with the files of `make dist` that match. Their checkout is deleted."""
        clone, dist = self.clone(), self.folder()
        run(sys.executable, "tools/packaging/build_dist.py", cwd=clone)
        for file in (clone / "dist").glob(pattern):
            shutil.copy(file, dist)
        shutil.rmtree(clone)
        return dist

    @functools.cached_property
    def uv(self) -> Path:
        if found := shutil.which("uv"):
            return Path(found).absolute()
        target = self._scratch / "uv"
        run(sys.executable, "-m", "pip", "install", "--target", target, "uv", cwd=self._scratch)
        return target / "bin/uv"

    def python(self, version: str) -> Path:
        """Find this Python on PATH, or else in pyenv's folder: a pyenv shim may refuse to run."""
        pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
        on_path = shutil.which(f"python{version}")
        candidates = [Path(on_path)] if on_path else []
        for candidate in [*candidates, *sorted(pyenv.glob(f"versions/{version}.*/bin/python"))]:
            try:
                script = "import ensurepip, sys; print(sys.executable)"
                return Path(run(candidate, "-c", script, cwd=self._scratch).strip())
            except RowError:
                continue
        raise NotAvailableError(f"no Python {version} with venv is on PATH or in pyenv")

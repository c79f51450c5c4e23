"""A fresh virtual environment, used from outside the checkout and with no compiler on PATH."""

import json
import os
import shutil
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

from packaging.requirements import Requirement

from tools.install_matrix.packages import has_kernels
from tools.install_matrix.workshop import NotAvailableError, RowError, Workshop, run

Installer = Literal["pip", "uv"]

_HIDDEN = ("PYTHON", "HALFSTEP_", "VIRTUAL_ENV", "CONDA_", "CXX", "CC")
# Parts of git are shell scripts, which call these programs.
_GIT_NEEDS = ("git", "basename", "sed", "uname", "grep", "wc", "expr")


class Environment:
    """Borrows the calling environment's torch, unless ``torch`` names a version to install."""

    def __init__(
        self,
        workshop: Workshop,
        installer: Installer = "pip",
        *,
        python: str | None = None,
        torch: str | None = None,
    ) -> None:
        self._workshop = workshop
        self._installer = installer
        self._home = workshop.folder()
        self.bin = self._home / "venv/bin"
        self._borrows_torch = torch is None
        self.variables = {
            **{name: value for name, value in os.environ.items() if not name.startswith(_HIDDEN)},
            "PATH": str(self.bin),
            "HALFSTEP_CACHE_DIR": str(self._home / "cache"),
            "CUDA_VISIBLE_DEVICES": "",
        }

        base = workshop.python(python) if python else sys.executable
        options = [] if installer == "pip" else ["--without-pip"]
        self.run(base, "-m", "venv", *options, self.bin.parent)
        (self._site,) = self.bin.parent.glob("lib/python*/site-packages")
        for program in filter(None, map(shutil.which, _GIT_NEEDS)):
            (self.bin / Path(program).name).symlink_to(program)
        shutil.copy(Path(__file__).with_name("train.py"), self._home)
        if torch is None:
            self._borrow_torch()
        else:
            self.install_torch(torch)

    def run(self, *command: str | Path, cwd: Path | None = None, status: int = 0) -> str:
        return run(*command, cwd=cwd or self._home, env=self.variables, status=status)

    def python(self, *arguments: str | Path, cwd: Path | None = None) -> str:
        return self.run(self.bin / "python", *arguments, cwd=cwd)

    def pip(self, *arguments: str | Path, cwd: Path | None = None) -> None:
        if self._installer == "uv":
            self._uv_pip(*arguments, cwd=cwd)
        else:
            self.python("-m", "pip", *arguments, cwd=cwd)
        if self._borrows_torch and (self._site / "torch").exists():
            raise RowError("installing halfstep replaced torch")

    def uninstall(self, name: str) -> None:
        self.pip("uninstall", name, *(["--yes"] if self._installer == "pip" else []))

    def install_torch(self, version: str) -> None:
        """Always uses uv, whose cache lets all rows share one download of each torch."""
        self._uv_pip("install", f"torch=={version}")

    def doctor(self, status: int = 0) -> dict[str, dict[str, Any]]:
        report = json.loads(self.run(self.bin / "halfstep", "doctor", "--json", status=status))
        return {finding["topic"]: finding for finding in report["findings"]}

    def train(self, *packages: str) -> str:
        """Check that these packages and no others are installed, and train with them."""
        kernels = filter(has_kernels, packages)
        return self.python("train.py", " ".join(packages), " ".join(kernels)).strip()

    def _uv_pip(self, *arguments: str | Path, cwd: Path | None = None) -> None:
        self.run(self._workshop.uv, "pip", *arguments, "--python", self.bin / "python", cwd=cwd)

    def _borrow_torch(self) -> None:
        """Link torch and what it needs, and nothing else, and record them as installed.

        The records list no files, so no installer can delete the originals through the links.
        """
        if any(self._site.glob("setuptools-*")):  # venv's own copy may be too old for torch
            self.uninstall("setuptools")
        links = self._home / "borrowed"
        links.mkdir()
        (self._site / "borrowed.pth").write_text(f"{links}\n")
        for distribution in {found.name: found for found in _needed_by("torch")}.values():
            name = f"{distribution.name.replace('-', '_')}-{distribution.version}.dist-info"
            (self._site / name).mkdir()
            for file, text in [
                ("METADATA", distribution.read_text("METADATA")),
                ("WHEEL", distribution.read_text("WHEEL")),
                ("RECORD", ""),
            ]:
                (self._site / name / file).write_text(text or "", encoding="utf-8")
            for top in {file.parts[0] for file in distribution.files or ()} - {"..", "__pycache__"}:
                if not top.endswith("-info") and not (links / top).is_symlink():
                    (links / top).symlink_to(str(distribution.locate_file(top)))


def _needed_by(name: str, extras: frozenset[str] = frozenset()) -> Iterator[metadata.Distribution]:
    try:
        distribution = metadata.distribution(name)
    except metadata.PackageNotFoundError:
        raise NotAvailableError(f"{sys.executable} has no {name} to lend") from None
    yield distribution
    for need in map(Requirement, distribution.requires or ()):
        if not need.marker or any(need.marker.evaluate({"extra": e}) for e in ("", *extras)):
            yield from _needed_by(need.name, frozenset(need.extras))

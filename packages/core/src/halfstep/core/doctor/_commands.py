"""Builds the commands that the doctor suggests, for this environment and install source."""

import json
import shlex
import subprocess
import sys
from collections.abc import Iterable
from importlib import metadata
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

from halfstep._packages import EXTRAS


def pip(verb: str, *arguments: str) -> str:
    # uv's environments have no pip. Ask only PathFinder: when setuptools' finder is asked for pip,
    # it withdraws its copy of distutils, which breaks torch.compile in this process.
    if PathFinder.find_spec("pip") is None:
        return uv_pip(verb, *arguments)
    confirm = ["--yes"] if verb == "uninstall" else []
    return _join([sys.executable, "-m", "pip", verb, *confirm, *arguments])


def uv_pip(verb: str, *arguments: str) -> str:
    return _join(["uv", "pip", verb, "--python", sys.executable, *arguments])


def torch_for(backend: str = "auto") -> str:
    """Reinstall torch with uv, which knows where each build is and which suits the driver."""
    return uv_pip("install", "--reinstall-package", "torch", f"--torch-backend={backend}", "torch")


def set_mode(mode: str) -> str:
    return f"{'set' if sys.platform == 'win32' else 'export'} HALFSTEP_BACKEND={mode}"


def move_aside(path: Path) -> str:
    program = "move" if sys.platform == "win32" else "mv"
    return _join([program, str(path), str(path.with_name(f"other_{path.name}"))])


def install_extras(extras: Iterable[str]) -> str:
    suffix = f"[{names}]" if (names := ",".join(extras)) else ""
    source = source_of("halfstep")
    if "vcs_info" in source:
        url = f"git+{source['url']}@{source['vcs_info']['commit_id']}"
        return pip("install", f"halfstep{suffix} @ {url}")
    path = Path(url2pathname(urlsplit(source.get("url", "")).path))
    if "dir_info" in source and path.is_dir():
        return pip("install", *(["--editable"] if is_editable() else []), f"{path}{suffix}")
    if "archive_info" in source and path.is_file():
        return pip("install", "--find-links", str(path.parent), f"{path}{suffix}")
    return pip("install", f".{suffix}") + "  # in the halfstep checkout"


def reinstall_halfstep() -> str:
    """Uninstall first: pip skips a version it has, and --force-reinstall would replace torch."""
    extras = {name: extra for name, extra in EXTRAS.items() if version_of(name) is not None}
    names = ["halfstep", "halfstep-core", *(name.replace(".", "-") for name in extras)]
    return f"{pip('uninstall', *names)} && {install_extras(extras.values())}"


def version_of(distribution: str) -> str | None:
    try:
        return metadata.distribution(distribution).metadata["Version"] or "unknown"
    except metadata.PackageNotFoundError:
        return None
    except (KeyError, OSError, TypeError, ValueError):  # an install that was cut short
        return "unknown"


def source_of(distribution: str) -> dict[str, Any]:
    """The installer's record of where a distribution came from, if it kept one."""
    try:
        record = metadata.distribution(distribution).read_text("direct_url.json")
        return dict(json.loads(record or ""))
    except (metadata.PackageNotFoundError, OSError, ValueError):
        return {}


def is_editable() -> bool:
    return bool(source_of("halfstep").get("dir_info", {}).get("editable"))


def _join(words: list[str]) -> str:
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)

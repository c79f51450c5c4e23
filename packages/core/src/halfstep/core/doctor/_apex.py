"""Finds out whose code ``import apex`` would run, without importing it."""

import sys
from collections.abc import Iterator
from importlib.machinery import EXTENSION_SUFFIXES, PathFinder
from importlib.util import find_spec
from pathlib import Path

from halfstep.core.doctor import _commands
from halfstep.core.doctor._report import Finding, Status

_DESCRIPTIONS = {
    "halfstep": "halfstep's Apex names",
    "nvidia": "NVIDIA's Apex",
    "unrelated": "an unrelated package (PyPI's apex is a toolkit for Pyramid)",
}
# Python imports NVIDIA's compiled extensions of these names in preference to our modules.
_EXTENSIONS = ("amp_C", "apex_C", "fused_adam_cuda", "fused_layer_norm_cuda", "xentropy_cuda")


def check_apex() -> Iterator[Finding]:
    spec = find_spec("apex")
    if spec is None or spec.origin is None:  # a bare folder, such as a clone, holds no code
        yield Finding("apex", "ok", "not installed", facts={"provider": None})
        return
    origin = Path(spec.origin)
    provider = _provider(origin)
    detail = f"import apex gives {_DESCRIPTIONS[provider]}, {origin}"
    status: Status = "problem"
    fix = None
    if provider == "halfstep":
        if leftovers := _compiled_extensions():
            detail += f", but compiled extensions hide ours: {', '.join(leftovers)}"
            fix = " && ".join(_commands.move_aside(Path(file)) for file in leftovers)
        else:
            status = "ok"
    elif ours := _hidden_install():
        detail += f", which hides halfstep's in {ours}"
        fix = _removal(origin)
    elif provider == "nvidia":
        status = "note"
        detail += "; halfstep works beside it, or can take its place"
        fix = f"{_removal(origin)} && {_commands.install_extras(['apex'])}"
    else:
        detail += "; programs that look for NVIDIA's Apex will fail on it"
        fix = _removal(origin)
    yield Finding("apex", status, detail, fix, {"provider": provider, "origin": str(origin)})


def _provider(origin: Path) -> str:
    if origin.name != "__init__.py":
        return "unrelated"
    if b"halfstep" in origin.read_bytes():
        return "halfstep"
    marks = ("amp", "fp16_utils", "multi_tensor_apply", "normalization")
    return "nvidia" if any((origin.parent / mark).is_dir() for mark in marks) else "unrelated"


def _has_record(folder: Path, version: str = "") -> bool:
    """Whether an installer put a distribution called apex into this folder."""
    return any(folder.glob(f"apex-{version}*-info"))


def _hidden_install() -> str | None:
    """The folder that halfstep's own apex was installed into, if there is one."""
    return next((entry for entry in sys.path if _has_record(Path(entry), "*+halfstep")), None)


def _removal(origin: Path) -> str:
    """The command that removes this apex: uninstall it if it was installed, else move it aside."""
    stray = origin.parent if origin.name == "__init__.py" else origin
    if _has_record(stray.parent) and not _has_record(stray.parent, "*+halfstep"):
        return _commands.pip("uninstall", "apex")
    return _commands.move_aside(stray)


def _compiled_extensions() -> list[str]:
    origins = (getattr(PathFinder.find_spec(name), "origin", None) for name in _EXTENSIONS)
    return [origin for origin in origins if origin and origin.endswith(tuple(EXTENSION_SUFFIXES))]

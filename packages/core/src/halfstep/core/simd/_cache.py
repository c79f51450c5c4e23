"""Keeps built modules on disk, with no lock.

A file appears by an atomic rename, and its name ends in the hash of its bytes. A file that does
not match its name is ignored, because loading a truncated library would crash the process.
"""

import hashlib
import os
import tempfile
from pathlib import Path


def find(stem: str) -> Path | None:
    try:
        candidates = sorted(_folder().glob(f"{stem}-*.so"))
    except OSError:
        return None
    return next((path for path in candidates if _is_intact(stem, path)), None)


def publish(stem: str, module: Path) -> None:
    """Copy a module into the cache, or raise OSError."""
    folder, contents = _folder(), module.read_bytes()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as staging:
        copy = Path(staging, module.name)
        copy.write_bytes(contents)
        copy.replace(folder / _name(stem, contents))


def _folder() -> Path:
    if chosen := os.environ.get("HALFSTEP_CACHE_DIR"):
        return _absolute(chosen)
    return _absolute(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "halfstep"


def _absolute(path: str) -> Path:
    try:
        return Path(path).expanduser().absolute()
    except RuntimeError:  # as in many containers
        raise OSError(f"{path} does not exist, as this user has no home folder") from None


def _is_intact(stem: str, path: Path) -> bool:
    try:
        return path.is_file() and path.name == _name(stem, path.read_bytes())
    except OSError:
        return False


def _name(stem: str, contents: bytes) -> str:
    return f"{stem}-{hashlib.sha256(contents).hexdigest()[:20]}.so"

"""Gives every package core's version, and sibling URLs that outlive `pip install git+...`."""

import re
import runpy
import subprocess
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from hatchling.metadata.plugin.interface import MetadataHookInterface

ROOT = Path(__file__).resolve().parents[2]


def _git(*arguments: str) -> str:
    return subprocess.check_output(["git", *arguments], cwd=ROOT, text=True).strip()


def version_of(name: str) -> str:
    version = runpy.run_path(str(ROOT / "packages/core/src/halfstep/_version.py"))["__version__"]
    # No public index takes a local version, so a pin can never reach another "apex".
    return f"0.1+halfstep.{version}" if name == "apex" else str(version)


def requirement_url(origin: str) -> str:
    """A git remote as pip wants it, without the credentials that must not reach the metadata."""
    if "://" not in origin:  # git's short form for ssh: user@host:path
        origin = "ssh://" + origin.replace(":", "/", 1)
    url = urlsplit(origin.replace(" ", "%20"))
    host = url.netloc.rpartition("@")[2] or "localhost"  # pip 23 insists on a host
    if url.scheme == "ssh" and url.username:
        host = f"{url.username}@{host}"
    return f"git+{url.scheme}://{host}{url.path}"


class HalfstepMetadata(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        metadata["version"] = version_of(metadata["name"])

        # pip deletes its clone but keeps the metadata, in site-packages and in its wheel cache.
        in_pip_clone = re.search(r"pip-(install|req-build|wheel|download)-", str(ROOT))
        if in_pip_clone and (ROOT / ".git").exists():
            origin = requirement_url(_git("config", "remote.origin.url"))
            url = f"{origin}@{_git('rev-parse', 'HEAD')}#subdirectory=packages/"
            extras = metadata.get("optional-dependencies", {})
            for requirements in [metadata["dependencies"], *extras.values()]:
                requirements[:] = [re.sub(r"\{root.*/", lambda _: url, r) for r in requirements]

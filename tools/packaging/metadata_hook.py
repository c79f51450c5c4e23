"""Fills in the metadata that no pyproject.toml spells out.

Every package gets core's version, and the root project gets an extra for each package. Under
`pip install git+...`, the packages refer to each other by git URL instead of by path.
"""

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
    # No public index accepts a version with a "+", so a pin on it can never match another "apex".
    return f"0.1+halfstep.{version}" if name == "apex" else str(version)


def package_extras() -> dict[str, list[str]]:
    """The extras that follow from the list of packages: each package's own, and `all`."""
    packages = runpy.run_path(str(ROOT / "packages/core/src/halfstep/_packages.py"))["PACKAGES"]
    paths = {name: f"halfstep-{name} @ {{root:uri}}/packages/{name}" for name in packages}
    extras = {extra: [paths[name]] for name in packages for extra in packages[name].extras}
    return extras | {"all": list(paths.values())}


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
        if "optional-dependencies" in metadata["dynamic"]:
            metadata["optional-dependencies"] = package_extras() | self.config["extras"]

        # pip deletes its clone, but keeps the metadata in site-packages and in its wheel cache.
        # A path into the clone would then lead nowhere.
        in_pip_clone = re.search(r"pip-(install|req-build|wheel|download)-", str(ROOT))
        if in_pip_clone and (ROOT / ".git").exists():
            origin = requirement_url(_git("config", "remote.origin.url"))
            url = f"{origin}@{_git('rev-parse', 'HEAD')}#subdirectory=packages/"
            extras = metadata.get("optional-dependencies", {})
            for requirements in [metadata["dependencies"], *extras.values()]:
                requirements[:] = [re.sub(r"\{root.*/", lambda _: url, r) for r in requirements]

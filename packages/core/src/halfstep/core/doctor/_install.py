"""Which packages are installed, and whether they belong together. Nothing here imports them."""

import platform
import sys
from collections.abc import Iterator
from pathlib import Path

import halfstep
from halfstep._packages import EXTRAS
from halfstep.core.doctor import _commands
from halfstep.core.doctor._report import Finding


def check_python() -> Iterator[Finding]:
    version, system = platform.python_version(), f"{platform.system()} {platform.machine()}"
    facts = {"version": version, "system": system, "executable": sys.executable}
    yield Finding("python", "ok", f"{version} on {system}, {sys.executable}", facts=facts)


def installed_packages() -> list[str]:
    return [name for name in EXTRAS if Path(_folder(), name.split(".")[1], "__init__.py").exists()]


def check_install() -> Iterator[Finding]:
    version = halfstep.__version__
    facts = {"version": version, "folder": str(_folder())}
    if _commands.is_editable() and _commands.version_of("halfstep-core") is not None:
        detail = f"a plain install in {_folder()} hides the editable one, so edits have no effect"
        yield Finding("halfstep", "problem", detail, _commands.reinstall_halfstep(), facts)
    else:
        yield Finding("halfstep", "ok", f"{version}, {_folder()}", facts=facts)
    for name in EXTRAS:
        yield _check_package(name, version)


def _check_package(name: str, core_version: str) -> Finding:
    version = _commands.version_of(name)
    if name in installed_packages():
        version = version or core_version  # an editable install has one distribution for all
        if version.partition("+")[0] == core_version:
            return Finding(name, "ok", version, facts={"version": version})
        detail = f"version {version} does not match core's {core_version}"
    elif version is None:
        fix = _commands.install_extras([EXTRAS[name]])
        return Finding(name, "note", "not installed", fix, {"version": None})
    else:
        detail = f"version {version} is installed, but its files are not with core's in {_folder()}"
    return Finding(name, "problem", detail, _commands.reinstall_halfstep(), {"version": version})


def _folder() -> Path:
    return Path(halfstep.__file__).parent

"""The rows of the matrix. Each ends by training, and returns what to print."""

import os
import shutil
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from tools.install_matrix.environment import Environment, Installer
from tools.install_matrix.packages import PACKAGES, with_dependencies
from tools.install_matrix.workshop import RowError, Workshop

OLDEST_TORCH, NEWEST_TORCH = "2.11.0", "2.14.1"
INSTALL_TARGET_SECONDS, IMPORT_TARGET_MS = 30, 50

_TIME_IMPORT = f"""
import time, torch
start, cpu_start = time.perf_counter(), time.process_time()
import {", ".join(f"halfstep.{name}" for name in PACKAGES)}
print(1000 * (time.perf_counter() - start), 1000 * (time.process_time() - cpu_start))
"""
# This runs in a clone only to import tools/. halfstep and its kernels are the installed ones.
_COMPILE_KERNELS = """
import torch
from halfstep.core.cuda._nvrtc import torch_nvrtc
from tools.planned_variants import sweep
kernels = {variant.kernel.path: variant for variant in sweep()} if torch.version.cuda else {}
print(sum(torch_nvrtc().compile(variant, "sm_80")[1:4] == b"ELF" for variant in kernels.values()))
"""


def from_clone(workshop: Workshop, requirement: str, packages: Iterable[str]) -> str:
    environment = Environment(workshop)
    _install_and_delete_clone(workshop, environment, requirement)
    return environment.train(*packages)


def timed(workshop: Workshop, installer: Installer) -> str:
    environment, clone = Environment(workshop, installer), workshop.clone()
    start, cpu_start = time.monotonic(), sum(os.times()[2:4])
    environment.pip("install", ".[all]", cwd=clone)
    install = [time.monotonic() - start, sum(os.times()[2:4]) - cpu_start]
    shutil.rmtree(clone)
    environment.doctor()
    imports = [list(map(float, environment.python("-c", _TIME_IMPORT).split())) for _ in range(3)]
    return (
        f"{environment.train(*PACKAGES)}\n"
        f"    install: {_against(install, INSTALL_TARGET_SECONDS, 's')}\n"
        f"    import, after torch: {_against(min(imports), IMPORT_TARGET_MS, 'ms')}"
    )


def add_and_remove(workshop: Workshop, installer: Installer) -> str:
    environment, clone = Environment(workshop, installer), workshop.clone()
    environment.pip("install", ".[norm,adam]", cwd=clone)
    environment.train("normalization", "optimizers")
    environment.pip("install", ".[amp]", cwd=clone)
    environment.train("normalization", "optimizers", "amp")
    environment.uninstall("halfstep-normalization")
    environment.train("optimizers", "amp")
    environment.uninstall("halfstep-optimizers")
    environment.pip("install", ".[normalization,optimizers]", cwd=clone)  # the extras' long names
    return environment.train("normalization", "optimizers", "amp")


def from_git(workshop: Workshop, installer: Installer, newest_pip: bool = False) -> str:
    environment = Environment(workshop, installer)
    if newest_pip:
        environment.pip("install", "--upgrade", "pip")
    url = workshop.clone().as_uri().replace("file://", "git+file://localhost")
    environment.pip("install", f"halfstep[norm,adam] @ {url}")
    # The installer's own clone is gone by now, so nothing installed may point into it.
    environment.pip("install", f"halfstep[all] @ {url}")
    environment.pip("check")
    return environment.train(*PACKAGES)


def from_wheels(workshop: Workshop, installer: Installer) -> str:
    environment, dist = Environment(workshop, installer), workshop.dist("*.whl")
    environment.pip("install", "--no-index", "--find-links", dist, "halfstep[apex]")
    shutil.rmtree(dist)
    return environment.train(*with_dependencies("apex"))


def from_sdists(workshop: Workshop, installer: Installer) -> str:
    environment, dist = Environment(workshop, installer), workshop.dist("*.tar.gz")
    Environment(workshop).pip("download", "--dest", dist, "hatchling")
    environment.pip("install", "--no-index", "--find-links", dist, "halfstep[apex]")
    shutil.rmtree(dist)
    return environment.train(*with_dependencies("apex"))


def editable(workshop: Workshop) -> str:
    environment, clone = Environment(workshop), workshop.clone()
    environment.pip("install", "--editable", ".", cwd=clone)
    _bump_version(clone)
    if "99.0" not in environment.run(environment.bin / "halfstep", "--version"):
        raise RowError("an edit in the checkout did not reach the editable install")
    return environment.train(*PACKAGES, "apex")


def upgrade(workshop: Workshop, installer: Installer) -> str:
    """Upgrade one package of two, then paste the doctor's fix for the other."""
    environment, clone = Environment(workshop, installer), workshop.clone()
    environment.pip("install", ".[norm,adam]", cwd=clone)
    _bump_version(clone)
    environment.pip("install", ".[norm]", cwd=clone)
    if installer == "uv":
        (environment.bin / "uv").symlink_to(workshop.uv)
    environment.run("/bin/sh", "-c", environment.doctor(status=1)["halfstep.optimizers"]["cure"])
    environment.doctor()
    return environment.train("normalization", "optimizers")


def own_torch(workshop: Workshop, torch: str, python: str | None = None) -> str:
    """Install beside PyPI's torch, which on Linux is a CUDA build, with no GPU visible."""
    environment = Environment(workshop, python=python, torch=torch)
    _install_and_delete_clone(workshop, environment, ".[all,apex]")
    environment.doctor()
    compiled = environment.python("-c", _COMPILE_KERNELS, cwd=workshop.clone()).strip()
    return f"{environment.train(*PACKAGES, 'apex')}; its NVRTC compiled {compiled} kernels"


def swap_torch(workshop: Workshop) -> str:
    """Build the SIMD kernels under one torch, and require them to run under another."""
    environment = Environment(workshop, torch=OLDEST_TORCH)
    _install_and_delete_clone(workshop, environment, ".[all,simd]")
    environment.variables |= {"PATH": os.environ["PATH"], "HALFSTEP_BACKEND": "native"}
    cache = Path(environment.variables["HALFSTEP_CACHE_DIR"])
    before = environment.train(*PACKAGES)
    built = {file: file.stat().st_mtime_ns for file in cache.iterdir()}
    environment.install_torch(NEWEST_TORCH)
    environment.doctor()
    after = environment.train(*PACKAGES)
    if OLDEST_TORCH not in before or NEWEST_TORCH not in after:
        raise RowError(f"torch was not swapped: {before}, then {after}")
    if built != {file: file.stat().st_mtime_ns for file in cache.iterdir()}:
        raise RowError("the SIMD kernels were built again")
    return f"{before}\n    then {after}, on the same {len(built)} binaries"


def _install_and_delete_clone(workshop: Workshop, environment: Environment, what: str) -> None:
    clone = workshop.clone()
    environment.pip("install", what, cwd=clone)
    shutil.rmtree(clone)


def _bump_version(clone: Path) -> None:
    (clone / "packages/core/src/halfstep/_version.py").write_text('__version__ = "99.0"\n')


def _against(times: list[float], target: int, unit: str) -> str:
    """Describe a time against its target. A miss fails no row, as a busy machine can cause one."""
    wall, cpu = times
    verdict = "within" if wall < target else "MISSES"
    return f"{wall:.1f} {unit}, {verdict} {target} {unit} (CPU time {cpu:.1f} {unit})"


ROWS: dict[str, Callable[[Workshop], str]] = {
    "all": partial(timed, installer="pip"),
    "all-uv": partial(timed, installer="uv"),
    "core": partial(from_clone, requirement=".", packages=()),
    **{
        extra: partial(from_clone, requirement=f".[{extra}]", packages=with_dependencies(name))
        for name, package in PACKAGES.items()
        for extra in package.extras
    },
    "apex": partial(from_clone, requirement=".[apex]", packages=with_dependencies("apex")),
    "subfolder": partial(from_clone, requirement="./packages/amp", packages=("amp",)),
    "editable": editable,
    "add-remove": partial(add_and_remove, installer="pip"),
    "add-remove-uv": partial(add_and_remove, installer="uv"),
    "upgrade": partial(upgrade, installer="pip"),
    "upgrade-uv": partial(upgrade, installer="uv"),
    "git": partial(from_git, installer="pip"),
    "git-newest-pip": partial(from_git, installer="pip", newest_pip=True),
    "git-uv": partial(from_git, installer="uv"),
    "wheels": partial(from_wheels, installer="pip"),
    "wheels-uv": partial(from_wheels, installer="uv"),
    "sdists": partial(from_sdists, installer="pip"),
    "sdists-uv": partial(from_sdists, installer="uv"),
    "cuda-torch": partial(own_torch, torch=NEWEST_TORCH),
    "oldest": partial(own_torch, torch=OLDEST_TORCH, python="3.10"),
    "python-3.12": partial(own_torch, torch=NEWEST_TORCH, python="3.12"),
    "python-3.13": partial(own_torch, torch=NEWEST_TORCH, python="3.13"),
    "torch-swap": swap_torch,
}
QUICK = ("all", "add-remove-uv", "wheels")

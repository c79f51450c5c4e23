"""Compiles one package's kernels into a Python module, with ninja."""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from halfstep.core._errors import KernelsUnavailableError
from halfstep.core.cuda._kernel import SOURCE_ROOT
from halfstep.core.simd._toolchain import WIDTH_FLAGS, Compiler

BINDING = "module.cpp"  # the one file that includes pybind11

# Without contraction, a multiply and an add are fused only where the source says so.
COMMON_FLAGS = ("-std=c++17", "-pthread", "-fno-math-errno", "-ffp-contract=off", "-I.")
KERNEL_OPTIMISATION = "-O2"
_MODULE_FLAGS = ("-fPIC", "-fvisibility=hidden", "-DNDEBUG")
_BINDING_OPTIMISATION = "-O1"  # pybind11 is most of the build time
_LINK_FLAGS = ("-shared", *(("-undefined", "dynamic_lookup") if sys.platform == "darwin" else ()))
_BUILD_SECONDS = 600
_INSTALL = 'add the simd extra: run pip install ".[simd]" in the halfstep checkout'


class Recipe(NamedTuple):
    """Everything that determines a built module. It does not depend on torch or install paths."""

    package: str
    sources: dict[str, bytes]  # by path under csrc/
    compiler: Compiler
    width: str

    def key(self) -> str:
        python = (sysconfig.get_config_var("EXT_SUFFIX"), platform.libc_ver())
        parts = (self.sources, self.compiler.macros, _ninja_file(self, []), python)
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]


def read_sources(package: str) -> dict[str, bytes]:
    try:
        folders = ["common", "common/simd", package]
        folders += [f"{package}/simd"] if (SOURCE_ROOT / package / "simd").exists() else []
        return {
            f"{folder}/{file.name}": file.read_bytes()
            for folder in folders
            for file in sorted((SOURCE_ROOT / folder).iterdir())
            if file.suffix in (".cpp", ".h") and not file.name.startswith(".")
        }
    except OSError as error:
        raise KernelsUnavailableError(
            f"the kernels' sources cannot be read ({error}); reinstall halfstep"
        ) from error


def build(recipe: Recipe, folder: Path) -> Path:
    """Build in an empty folder, from the same bytes of source that the cache key was made from."""
    command = [_find_ninja(), "-j", str(min(4, os.cpu_count() or 1))]
    (folder / "build.ninja").write_bytes(os.fsencode(_ninja_file(recipe, _include_folders())))
    for path, text in recipe.sources.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(text)

    log = folder / "build.log"
    compiler = shlex.join(recipe.compiler.command)
    fix = "set CXX to another GCC or clang"
    try:
        failed = _run(command, folder, log)
    except subprocess.TimeoutExpired:
        raise KernelsUnavailableError(
            f"building with {compiler} did not end within {_BUILD_SECONDS} s; {fix}"
        ) from None
    if failed or not (folder / "module.so").is_file():
        output = log.read_text(errors="replace").strip()
        excerpt = output[max(0, output.find("FAILED")) :][:3000]
        raise KernelsUnavailableError(
            f"building with {compiler} failed:\n{excerpt}\nRemove that cause, or {fix}"
        )
    return folder / "module.so"


def _run(command: list[str], folder: Path, log: Path) -> int:
    # A file, because reading a pipe would block on any compiler that outlives ninja.
    with log.open("wb") as output:
        ninja = subprocess.Popen(
            command, cwd=folder, stdin=subprocess.DEVNULL, stdout=output, stderr=output
        )
    try:
        return ninja.wait(_BUILD_SECONDS)
    finally:
        ninja.terminate()  # which ninja passes on to the compilers; nothing, if it has ended
        try:
            ninja.wait(5)
        except subprocess.TimeoutExpired:
            ninja.kill()
            ninja.wait()


def _ninja_file(recipe: Recipe, include_folders: list[str]) -> str:
    """The text of build.ninja. User-supplied strings appear only in quoted variables."""
    name = f"-DHALFSTEP_MODULE=halfstep_{recipe.package}"
    binding = [_BINDING_OPTIMISATION, name, *(f"-I{folder}" for folder in include_folders)]
    lines = [
        f"compiler = {_words([*recipe.compiler.command, *COMMON_FLAGS, *_MODULE_FLAGS])}",
        f"kernel = {_words([KERNEL_OPTIMISATION, *WIDTH_FLAGS[recipe.width]])}",
        f"binding = {_words(binding)}",
        "rule kernel\n  command = $compiler $kernel -c $in -o $out",
        "rule binding\n  command = $compiler $binding -c $in -o $out",
        f"rule link\n  command = $compiler {_words(_LINK_FLAGS)} $in -o $out",
    ]
    units = [path for path in recipe.sources if path.endswith(".cpp")]
    units.sort(key=lambda path: not path.endswith(BINDING))  # the slowest starts first
    for path in units:
        lines.append(f"build {path}.o: {'binding' if path.endswith(BINDING) else 'kernel'} {path}")
    lines.append(f"build module.so: link {' '.join(f'{path}.o' for path in units)}")
    return "\n".join(lines) + "\n"


def _words(words: Iterable[str]) -> str:
    """Quote for the shell, and then for ninja, in whose variables only ``$`` is special."""
    text = shlex.join(words)
    if "\n" in text or "\r" in text:
        raise KernelsUnavailableError(
            f"ninja cannot take the line break in {text!r}; move that to a path without one"
        )
    return text.replace("$", "$$")


def _find_ninja() -> str:
    try:
        import ninja

        folder = ninja.BIN_DIR  # not on PATH unless the environment is activated
    except ImportError:
        folder = ""
    if path := shutil.which("ninja", path=folder) or shutil.which("ninja"):
        return str(Path(path).absolute())
    raise KernelsUnavailableError(f"ninja is not installed; {_INSTALL}")


def _include_folders() -> list[str]:
    try:
        import pybind11
    except ImportError:
        raise KernelsUnavailableError(f"pybind11 is not installed; {_INSTALL}") from None
    python = Path(sysconfig.get_path("include"))
    if not (python / "Python.h").is_file():
        raise KernelsUnavailableError(
            f"Python.h is not in {python}; install Python's headers (apt install python3-dev)"
        )
    folders = (pybind11.get_include(), python, sysconfig.get_path("platinclude"))
    return [str(Path(folder).absolute()) for folder in folders]

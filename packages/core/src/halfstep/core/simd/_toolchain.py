"""Finds the compiler, and the flags that suit this CPU."""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import torch

from halfstep.core._errors import KernelsUnavailableError

WIDTH_FLAGS = {
    "avx512": ("-DHALFSTEP_LANES=16", "-mavx512f", "-mfma", "-mf16c"),
    "avx2": ("-DHALFSTEP_LANES=8", "-mavx2", "-mfma", "-mf16c"),
    "neon": ("-DHALFSTEP_LANES=4",),
    "scalar": ("-DHALFSTEP_LANES=1",),
}

_OLDEST = {"GCC": 9, "clang": 10}
_ANSWER_SECONDS = 60
_FIX = (
    f"install GCC {_OLDEST['GCC']} or clang {_OLDEST['clang']} or newer (apt install g++; on "
    "macOS, xcode-select --install), or set CXX to one"
)


class Compiler(NamedTuple):
    command: tuple[str, ...]
    macros: str  # all that it predefines, which tells its version and target


def vector_width() -> str:
    """The widest vectors that both this CPU and its operating system support."""
    if platform.machine() in ("aarch64", "arm64"):
        return "neon"
    capability = torch.backends.cpu.get_cpu_capability().lower()
    return capability if capability in WIDTH_FLAGS else "scalar"


def find_compiler() -> Compiler:
    if sys.platform == "win32":
        raise KernelsUnavailableError("the SIMD kernels need Linux or macOS; on Windows, use WSL")
    command = _command()
    name = shlex.join(command)
    try:
        answer = subprocess.run(
            [*command, "-dM", "-E", "-x", "c++", os.devnull],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_ANSWER_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise KernelsUnavailableError(
            f"the compiler {name} does not run ({error}); {_FIX}"
        ) from error

    macros = dict(re.findall(r"^#define (\w+) (\d+)$", answer.stdout, re.MULTILINE))
    family, macro = ("clang", "__clang_major__") if "__clang__" in macros else ("GCC", "__GNUC__")
    if answer.returncode or macro not in macros:
        said = answer.stderr.strip()[-500:] or "it gave no version"
        raise KernelsUnavailableError(f"{name} is not a working GCC or clang ({said}); {_FIX}")
    if int(macros[macro]) < _OLDEST[family]:
        raise KernelsUnavailableError(
            f"{name} is {family} {macros[macro]}, which is too old; {_FIX}"
        )
    return Compiler(command, "\n".join(sorted(answer.stdout.splitlines())))


def _command() -> tuple[str, ...]:
    chosen = os.environ.get("CXX", "").strip()
    candidates = [[chosen], _words(chosen)] if chosen else [["c++"], ["g++"], ["clang++"]]
    for program, *arguments in candidates:
        if path := shutil.which(program):
            # Absolute, as the build runs elsewhere; not resolved, as clang goes by its link's name.
            return str(Path(path).absolute()), *arguments
    missing = (
        f"CXX is {chosen!r}, which is not a program" if chosen else "no C++ compiler was found"
    )
    raise KernelsUnavailableError(f"{missing}; {_FIX}")


def _words(command: str) -> list[str]:
    """Split CXX, which may be a command such as ``ccache g++``."""
    try:
        return shlex.split(command)
    except ValueError:
        return [command]

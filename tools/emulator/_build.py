"""Builds the stand-in driver and kernel variants with g++, into a cache on disk."""

import functools
import hashlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from halfstep.core._errors import KernelsUnavailableError
from halfstep.core.cuda._kernel import Variant

_HERE = Path(__file__).resolve().parent
_CHECKOUT = _HERE.parents[1]

# Fortified longjmp and shadow stacks both refuse a jump between fibers.
_COMMON_FLAGS = (
    *("-std=c++17", "-shared", "-fPIC", "-pipe", "-fvisibility=hidden", "-fno-gnu-unique"),
    *("-U_FORTIFY_SOURCE", "-fcf-protection=none", "-fno-stack-protector", "-Idevice"),
)
# -march=native lets g++ fuse multiplies and adds, as NVRTC does. With no start files, all of
# .bss is the kernel's shared memory.
_KERNEL_FLAGS = (
    *("-O1", "-march=native", "-ffp-contract=fast", "-fexpensive-optimizations"),
    *("-gdwarf-4", "-g1"),  # addr2line misnames files in DWARF 5
    *("-fno-math-errno", "-fno-strict-aliasing", "-fno-exceptions", "-fno-plt", "-nostdlib"),
    *("-Icsrc", "-Werror=return-type", "-Wl,--no-undefined"),
)
_CHECK_FLAGS = ("-fsanitize=thread,bounds-strict", "-fno-sanitize-recover=bounds-strict")

_ENTRY = """
__attribute__((no_sanitize_thread)) static void emulator_run_thread(const void* params) {{
  {name}(*static_cast<const Params*>(params));
}}
extern "C" EMULATOR_EXPORT const emulator::Entry emulated_{name} =
    {{emulator_run_thread, kThreads}};
"""


@functools.cache
def build_driver(portable_fibers: bool = False) -> Path:
    """The stand-in driver. As one unit, the checker is inlined into its hooks."""
    files = {**_read("device"), **_read("driver")}
    files["unit.cpp"] = b'#include "driver/driver.cpp"\n#include "driver/hooks.cpp"\n'
    flags = ["-O2", "-Wall", "-pthread", "-isystem", str(find_cuda_header().parent), "-ldl"]
    if portable_fibers:
        flags.append("-DEMULATOR_PORTABLE_FIBERS")
    return _build("stand_in_driver", files, flags)


def build_variant(variant: Variant, driver: Path, check: bool) -> Path:
    """The variant's source, unchanged, with an entry point for the driver after it."""
    files = {f"csrc/{name}": text for name, text in variant.includes().items()} | _read("device")
    files["unit.cpp"] = (variant.source() + _ENTRY.format(name=variant.kernel.name)).encode()
    flags = [*_KERNEL_FLAGS, *(_CHECK_FLAGS if check else ()), str(driver), "-lm", "-lc", "-lgcc"]
    return _build(variant.kernel.name, files, flags)


def source_lines(library: Path, offset: int) -> list[str]:
    """The lines under csrc/ that an instruction came from, innermost first."""
    command = ["addr2line", "--inlines", "--exe", str(library), hex(offset)]
    lines = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    return [
        line.rpartition("csrc/")[2].split()[0] for line in lines.splitlines() if "csrc/" in line
    ]


def find_cuda_header() -> Path:
    wheels = ("nvidia/cu13", "nvidia/cuda_runtime", "triton/backends/nvidia")
    folders = [Path(entry, wheel) for wheel in wheels for entry in sys.path]
    for folder in [*folders, Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))]:
        if (header := folder / "include/cuda.h").is_file():
            return header.absolute()
    raise KernelsUnavailableError("the emulator needs cuda.h; pip install nvidia-cuda-runtime")


def _read(folder: str) -> dict[str, bytes]:
    files = filter(Path.is_file, (_HERE / folder).rglob("*"))
    return {str(file.relative_to(_HERE)): file.read_bytes() for file in files}


def _build(name: str, files: Mapping[str, bytes], flags: Sequence[str]) -> Path:
    arguments = [*_COMMON_FLAGS, "unit.cpp", *flags, "-o", "unit.so"]
    recipe = repr((_compiler_identity(), arguments, sorted(files.items())))
    library = _cache() / f"{name}-{hashlib.sha256(recipe.encode()).hexdigest()[:24]}.so"
    if not library.exists():
        # Built aside and renamed, so that no other process sees half a file.
        with tempfile.TemporaryDirectory(dir=_cache()) as folder:
            for path, text in files.items():
                Path(folder, path).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, path).write_bytes(text)
            _run_compiler(arguments, folder)
            Path(folder, "unit.so").replace(library)
    return library


@functools.cache
def _compiler_identity() -> str:
    """Its predefined macros, which name its version and this CPU's features."""
    return _run_compiler(["-march=native", "-dM", "-E", "-x", "c++", os.devnull])


def _run_compiler(arguments: Sequence[str], folder: str | None = None) -> str:
    try:
        result = subprocess.run(
            ["g++", *arguments], cwd=folder, capture_output=True, text=True, check=False
        )
    except FileNotFoundError as error:
        raise KernelsUnavailableError("the emulator needs g++; install it") from error
    if result.returncode:
        raise KernelsUnavailableError(f"g++ failed:\n{result.stderr}")
    return result.stdout


@functools.cache
def _cache() -> Path:
    folder = Path(os.environ.get("HALFSTEP_EMULATOR_CACHE", _CHECKOUT / "build/emulator"))
    folder.mkdir(parents=True, exist_ok=True)
    return folder.absolute()

"""NVRTC: finding the copy that torch ships, and compiling a variant with it."""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Iterable
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path

import torch

from halfstep.core._errors import KernelsUnavailableError, TransientError
from halfstep.core.cuda._kernel import Variant

# No fast-math: overflow detection depends on inf and NaN behaving.
_OPTIONS = ("--std=c++17", "--device-as-default-execution-space")
# Tegra GPUs share machine code with no other GPU, in either direction.
_INTEGRATED = (53, 62, 72, 87, 101)
_OUT_OF_MEMORY = 1  # from nvrtc.h


class Nvrtc:
    """One loaded NVRTC library."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        library.nvrtcGetErrorString.restype = c_char_p
        major, minor, count = c_int(), c_int(), c_int()
        self._call("nvrtcVersion", byref(major), byref(minor))
        self.version = (major.value, minor.value)
        self._call("nvrtcGetNumSupportedArchs", byref(count))
        architectures = (c_int * count.value)()
        self._call("nvrtcGetSupportedArchs", architectures)
        self.architectures: list[int] = list(architectures)

    def compile(self, variant: Variant, target: str) -> bytes:
        """Return a cubin for ``sm_NN``, or PTX for ``compute_NN``."""
        try:
            includes = variant.includes()
        except (FileNotFoundError, PermissionError) as error:
            raise KernelsUnavailableError(
                f"the kernel sources cannot be read ({error}); reinstall halfstep"
            ) from error
        except OSError as error:  # such as too many open files
            raise TransientError(f"the kernel sources cannot be read now ({error})") from error
        program, source = c_void_p(), variant.source().encode()
        headers = len(includes), _strings(includes.values()), _strings(map(str.encode, includes))
        self._call("nvrtcCreateProgram", byref(program), source, b"variant.cu", *headers)
        try:
            options = _strings(o.encode() for o in (*_OPTIONS, f"--gpu-architecture={target}"))
            if status := self._library.nvrtcCompileProgram(program, len(options), options):
                log = self._read(program, "ProgramLog").decode(errors="replace").strip("\0\n")
                raise _error(status, f"NVRTC cannot build {variant} for {target}: {log}")
            return self._read(program, "CUBIN" if target.startswith("sm_") else "PTX")
        finally:
            self._call("nvrtcDestroyProgram", byref(program))

    def _read(self, program: c_void_p, product: str) -> bytes:
        size = c_size_t()
        self._call(f"nvrtcGet{product}Size", program, byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        self._call(f"nvrtcGet{product}", program, buffer)
        return buffer.raw

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._library, name)(*arguments):
            reason = self._library.nvrtcGetErrorString(status).decode()
            raise _error(status, f"{name} failed with {reason}")


def _error(status: int, message: str) -> KernelsUnavailableError:
    return (TransientError if status == _OUT_OF_MEMORY else KernelsUnavailableError)(message)


def _strings(items: Iterable[bytes]) -> "ctypes.Array[c_char_p]":
    strings = list(items)
    return (c_char_p * len(strings))(*strings)


def choose_target(capability: int, architectures: Iterable[int]) -> str:
    """Machine code of the GPU's own generation if NVRTC can make it, else PTX for the driver."""
    usable = (
        known
        for known in architectures
        if known == capability or (known < capability and known not in _INTEGRATED)
    )
    best = max(usable, default=None)
    if best is None:
        raise KernelsUnavailableError(
            f"this GPU (sm_{capability}) is older than any that torch's NVRTC compiles for; "
            "install a torch built for an earlier CUDA"
        )
    runs_there = best == capability or (
        best // 10 == capability // 10 and capability not in _INTEGRATED
    )
    return f"sm_{best}" if runs_there else f"compute_{best}"


@functools.cache
def torch_nvrtc() -> Nvrtc:
    """The NVRTC of the CUDA release that torch was built for."""
    return load_nvrtc(int(str(torch.version.cuda).partition(".")[0]))


def load_nvrtc(major: int) -> Nvrtc:
    """Load NVRTC: first the copy that torch has loaded, then one from the wheels' folders."""
    name = f"nvrtc64_{major}0_0.dll" if sys.platform == "win32" else f"libnvrtc.so.{major}"
    wheels = (f"nvidia/cu{major}/lib", "nvidia/cuda_nvrtc/lib", "torch/lib")
    paths = [Path(entry, wheel, name) for entry in sys.path for wheel in wheels]
    paths = list(filter(Path.is_file, paths))
    # NVRTC opens its builtins by name, and a wheel's folder is on no search path. torch preloads
    # them too, but may take another CUDA release's if both are installed.
    for builtins in (file for path in paths for file in path.parent.glob("*nvrtc-builtins[.6]*")):
        if "alt" not in builtins.name:
            with contextlib.suppress(OSError):
                ctypes.CDLL(str(builtins))
    failure = None
    for location in (name, *paths):
        try:
            return Nvrtc(ctypes.CDLL(str(location)))
        except (OSError, AttributeError) as error:
            failure = error
    raise KernelsUnavailableError(
        f'NVRTC cannot be loaded ({failure}); pip install "{nvrtc_package(major)}"'
    )


def nvrtc_package(major: int) -> str:
    return "nvidia-cuda-nvrtc-cu12" if major == 12 else f"nvidia-cuda-nvrtc=={major}.*"

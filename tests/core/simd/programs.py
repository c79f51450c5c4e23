"""Builds all the kernels into a program for one vector width, and sends the ops' calls to it."""

import contextlib
import ctypes
import fcntl
import hashlib
import math
import os
import shutil
import struct
import subprocess
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import torch

from halfstep.core.simd._build import BINDING, COMMON_FLAGS, KERNEL_OPTIMISATION, SOURCE_ROOT
from halfstep.core.simd._library import Library
from halfstep.core.simd._toolchain import WIDTH_FLAGS, find_compiler, vector_width
from tests.support.backends import use_backend

HERE = Path(__file__).parent
CACHE = HERE.parents[2] / "build/simd-programs"

NATIVE_WIDTHS = {
    "avx512": ("avx512", "avx2", "scalar"),
    "avx2": ("avx2", "scalar"),
    "neon": ("neon", "scalar"),
    "scalar": ("scalar",),
}[vector_width()]
_MACHINES = {"avx512": "x86_64", "avx2": "x86_64", "neon": "aarch64"}
_DTYPE_CODES = {torch.float16: 1, torch.bfloat16: 2, torch.float32: 3, torch.int64: 4}
_DTYPE_CODES |= {torch.int16: 5, torch.int8: 6, torch.uint8: 6}


class Build(NamedTuple):
    compiler: tuple[str, ...]
    flags: tuple[str, ...]
    emulator: str | None = None


def as_shipped(width):
    """With the flags that users get; cross-compiled, and for qemu, where this CPU lacks it."""
    flags = (KERNEL_OPTIMISATION, *WIDTH_FLAGS[width])
    if width in NATIVE_WIDTHS:
        return Build(find_compiler().command, flags)
    machine = _MACHINES[width]
    compiler = require(f"{machine}-linux-gnu-g++", f"g++-{machine.replace('_', '-')}-linux-gnu")
    if machine == "x86_64":
        # Unlike a CPU, qemu 7.2 flushes subnormals in fp16 conversions too. Leave flushing off.
        flags += ("-D__builtin_ia32_ldmxcsr(bits)=(void)(bits)",)
    return Build((compiler,), (*flags, "-static"), f"qemu-{machine}")


def portable_avx512():
    flags = ("-O0", "-DHALFSTEP_LANES=16", "-Wno-psabi", f"-I{HERE / 'portable_avx512'}")
    return Build(find_compiler().command, flags)


def sanitized(width, sanitizers="address,undefined"):
    # A position-independent program can land on the sanitizer's own addresses. -Og builds fastest.
    checks = (f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all", "-no-pie")
    return Build(find_compiler().command, ("-Og", *checks, *WIDTH_FLAGS[width]))


def require(tool, package):
    """Without the tool a test is skipped with a warning, except in CI, where it fails."""
    if path := shutil.which(tool):
        return path
    message = f"{tool} is missing, so a vector width goes untested: apt install {package}"
    if os.environ.get("CI"):
        pytest.fail(message, pytrace=False)
    warnings.warn(message, stacklevel=2)
    pytest.skip(message)


def compiled(build):
    sources = [
        *sorted(path for path in SOURCE_ROOT.rglob("*") if path.suffix in (".cpp", ".h")),
        *sorted(path for path in HERE.rglob("*") if path.suffix in (".cpp", ".h")),
    ]
    units = [path for path in sources if path.suffix == ".cpp" and path.name != BINDING]
    command = [*build.compiler, *COMMON_FLAGS, *build.flags]
    version = subprocess.check_output([*build.compiler, "--version"])
    recipe = repr((command, units, version, [path.read_bytes() for path in sources]))
    program = CACHE / hashlib.sha256(recipe.encode()).hexdigest()[:20]

    CACHE.mkdir(parents=True, exist_ok=True)
    with program.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # so that pytest-xdist's workers share one build
        if not program.exists():
            with tempfile.TemporaryDirectory(dir=CACHE) as folder:
                # Every unit would otherwise parse the intrinsics and the standard library again.
                header, partial = Path(folder, "precompiled.h"), Path(folder, "program")
                header.write_text('#include "common/simd/kernel.h"\n')
                _compile(*command, "-x", "c++-header", "-c", header, "-o", f"{header}.gch")
                _compile(*command, "-include", header, *units, "-o", partial)
                partial.replace(program)
    return program


def _compile(*command):
    result = subprocess.run(command, cwd=SOURCE_ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


class CrashError(Exception):
    """The program ended badly. The message is what it printed."""


@contextlib.contextmanager
def run_on(build, threads=3):
    """A backend like the `backend` fixture's, whose kernels run in the program."""
    emulator = [require(build.emulator, "qemu-user"), "-cpu", "max"] if build.emulator else []
    command = [*emulator, compiled(build)]
    with tempfile.TemporaryFile("w+") as errors:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, stderr=errors, **pipes) as process:

            def call(library, kernel, *arguments):
                return _call(process, f"{library.package}.{kernel}", threads, arguments)

            with (
                contextlib.suppress(EOFError, BrokenPipeError),  # the crash is reported below
                mock.patch.object(Library, "call", call),
                mock.patch.object(torch, "get_num_threads", return_value=threads),
                use_backend("simd") as backend,
            ):
                yield backend
                process.stdin.close()
                if process.wait() == 0:
                    return
        errors.seek(0)
        raise CrashError(f"exit status {process.returncode}: {errors.read()}")


def _call(process, name, threads, arguments):
    """Speak the protocol of program/main.cpp."""
    buffers = []  # addresses and sizes; a tensor that is passed twice is one buffer there too

    def pack(value):
        if not isinstance(value, torch.Tensor):
            return struct.pack(
                "<qdqq", int(value or 0) if value != -math.inf else 0, value or 0, -1, 0
            )
        index = -1
        if value.numel():
            last = sum((size - 1) * value.stride(dim) for dim, size in enumerate(value.shape))
            span = (value.data_ptr(), (last + 1) * value.itemsize)
            if span not in buffers:
                buffers.append(span)
            index = buffers.index(span)
        return struct.pack("<qdqq", value.numel(), 0, index, _DTYPE_CODES[value.dtype])

    def counted(parts):
        return struct.pack("<q", len(parts)) + b"".join(parts)

    lists = [value if isinstance(value, (list, tuple)) else [value] for value in arguments]
    packed = counted([counted([pack(value) for value in values]) for values in lists])
    contents = [
        struct.pack("<qq", address % 16, size) + ctypes.string_at(address, size)
        for address, size in buffers
    ]
    process.stdin.write(struct.pack(f"<q{len(name)}sq", len(name), name.encode(), threads))
    process.stdin.write(counted(contents) + packed)
    process.stdin.flush()

    def receive(size):
        data = process.stdout.read(size)
        if len(data) < size:
            raise EOFError
        return data

    (result,) = struct.unpack("<q", receive(8))
    for address, size in buffers:
        ctypes.memmove(address, receive(size), size)
    return result

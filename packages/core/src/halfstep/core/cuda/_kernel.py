"""Declares a kernel once, for both C++ and Python."""

import re
import struct
from collections.abc import Mapping
from pathlib import Path

import torch

# Not resolved: in an editable install the sources are beside the link, not beside its target.
SOURCE_ROOT = Path(__file__).parents[2] / "csrc"

_MAX_PARAMS_BYTES = 4096
_SCALAR_CODES = {"i64": "q", "u64": "Q", "double": "d", "int": "i", "u32": "I", "float": "f"}
_ELEMENT_TYPES = {torch.float16: "half", torch.bfloat16: "bfloat16", torch.float32: "float"}
_FIELD = re.compile(r"(?P<type>.+) \w+(?:\[(?P<count>\d+)\])?")

Constant = torch.dtype | bool | int


class Kernel:
    """A kernel in ``csrc/`` and the fields of ``Params``, the one struct that it takes.

    Fields are C declarations, pointers first. A string may hold several, with ``;`` between::

        SCALE = Kernel("amp/scale.cu", "scale", "const Input* input; float* sums[8]; i64 size")
        variant = SCALE.variant(threads=256, Input=torch.float16, kVector=8)
        gpu_of(input).launch(variant, blocks, tensors=(input, *sums), scalars=(size,))

    A launch gives the values in the same order, with arrays spelled out to their full length.
    """

    def __init__(self, path: str, name: str, *fields: str, files: tuple[str, ...] = ()) -> None:
        self.path = path
        self.files = files or (path,)  # what is compiled, in order
        self.name = name
        self.fields = tuple(field.strip() for text in fields for field in text.split(";"))
        self.layout = _layout(self.fields)
        self._variants: dict[tuple[object, ...], Variant] = {}

    def variant(self, threads: int, **constants: Constant) -> "Variant":
        """Specialise for a block size (``kThreads``); a dtype becomes a type alias."""
        key = (threads, *constants.items())
        if key not in self._variants:
            self._variants[key] = Variant(self, threads, constants)
        return self._variants[key]


class Variant:
    """A kernel with its compile-time constants chosen."""

    def __init__(self, kernel: Kernel, threads: int, constants: Mapping[str, Constant]) -> None:
        self.kernel = kernel
        self.threads = threads
        self.constants = {"kThreads": threads, **constants}

    def __repr__(self) -> str:
        constants = ", ".join(f"{name}={value}" for name, value in self.constants.items())
        return f"{self.kernel.name}({constants})"

    def source(self) -> str:
        """The translation unit: constants, ``Params``, then the kernel's files."""
        lines = [
            '#include "common/portability.cuh"',
            *(_define(name, value) for name, value in self.constants.items()),
            "struct Params {",
            *(f"  {field};" for field in self.kernel.fields),
            "};",
            f'static_assert(sizeof(Params) == {self.kernel.layout.size}, "layout differs");',
            *(f'#include "{file}"' for file in self.kernel.files),
        ]
        return "\n".join(lines) + "\n"

    def includes(self) -> dict[str, bytes]:
        """Every file that the source may include, by its path under ``csrc/``."""
        return {
            f"{folder}/{file.name}": file.read_bytes()
            for folder in ("common", self.kernel.path.partition("/")[0])
            for file in (SOURCE_ROOT / folder).iterdir()
            if file.suffix in (".cu", ".cuh", ".h", ".cpp")
        }


def _define(name: str, value: Constant) -> str:
    if isinstance(value, torch.dtype):
        return f"using {name} = {_ELEMENT_TYPES[value]};"
    return f"constexpr auto {name} = {str(value).lower()};"


def _layout(fields: tuple[str, ...]) -> struct.Struct:
    codes = ""
    for field in fields:
        match = _FIELD.fullmatch(field)
        if match is None:
            raise ValueError(f"cannot read the field {field!r}")
        code = "P" if match["type"].endswith("*") else _SCALAR_CODES[match["type"]]
        if code == "P" and codes and not codes.endswith("P"):
            raise ValueError(f"the pointer {field!r} must come before the scalars")
        codes += (match["count"] or "") + code
    layout = struct.Struct(f"@{codes}0P")  # 0P adds the tail padding that C does
    if layout.size > _MAX_PARAMS_BYTES:
        raise ValueError(f"Params takes {layout.size} bytes; the limit is {_MAX_PARAMS_BYTES}")
    return layout

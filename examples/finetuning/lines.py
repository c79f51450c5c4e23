"""The lines of a user's file, read a block at a time, so that its size does not matter."""

import functools
import io
from collections.abc import Iterator
from pathlib import Path

import webencodings  # type: ignore[import-untyped]

_BLOCK_BYTES = 2**16
_read_pipe = functools.cache(Path.read_bytes)  # a file is read several times; a pipe allows one


class InputError(ValueError):
    """What the user gave cannot be used, for the reason in the message."""


def read_lines(path: Path, encoding: str = "utf-8") -> Iterator[str]:
    """Each ends in one \\n, whatever system saved it. A byte-order mark overrules ``encoding``."""
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    unfinished: list[str] = []
    for block in _read_blocks(path, encoding):
        if "\0" in block:
            raise InputError(
                f"{path} is not {encoding.upper()} text (it holds zero bytes); save it as UTF-8"
            )
        *ends, rest = newlines.decode(block).split("\n")
        for end in ends:
            yield "".join([*unfinished, end, "\n"])
            unfinished.clear()
        unfinished.append(rest)
    if any(unfinished):
        yield "".join([*unfinished, "\n"])


def _read_blocks(path: Path, encoding: str) -> Iterator[str]:
    line = 1
    try:
        with path.open("rb") if path.is_file() else io.BytesIO(_read_pipe(path)) as file:
            data = iter(lambda: file.read(_BLOCK_BYTES), b"")
            for block in webencodings.iter_decode(data, encoding, errors="strict")[0]:
                line += block.count("\n")
                yield block
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        line += error.object.count(b"\n", 0, error.start)
        raise InputError(
            f"{path}, line {line}: this is not {error.encoding.upper()} text; save it as UTF-8 "
            "text or CSV, or name its encoding, such as --encoding windows-1252"
        ) from error

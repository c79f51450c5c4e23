"""Tells the kernels which threads to run on. The C++ side is ``common/simd/team.h``."""

import ctypes
import functools
import os

import torch

from halfstep.core.torch_private import NATIVE_LIBRARY

_forked = False


def team() -> tuple[int, int]:
    """The thread count, and the address of torch's GOMP_parallel, or 0 to start our own threads."""
    # A fork copies OpenMP's pool but not its threads, and the child would wait for them forever.
    return torch.get_num_threads(), 0 if _forked else _gomp_parallel()


@functools.cache
def _gomp_parallel() -> int:
    """Find GOMP_parallel in torch's libraries. LLVM's and Intel's OpenMP runtimes have it too."""
    try:
        entry = ctypes.CDLL(NATIVE_LIBRARY).GOMP_parallel
    except (AttributeError, OSError):
        return 0
    return ctypes.cast(entry, ctypes.c_void_p).value or 0


def _note_fork() -> None:
    global _forked
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)

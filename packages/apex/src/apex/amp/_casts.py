"""Turns autocast on for a whole thread, and off for a block of code."""

import contextlib
import os
import threading
from collections.abc import Iterator

import torch

from apex.amp._amp_state import _amp_state
from halfstep.amp.forward.policy import Precision, computing_in

_contexts = contextlib.ExitStack()  # what `start_casting` has entered


@contextlib.contextmanager
def disable_casts() -> Iterator[None]:
    """Run ops in the dtypes of their operands: inside a model's forward, or around it."""
    previous, _amp_state.casts_disabled = _amp_state.casts_disabled, True
    was_everywhere = _amp_state.casts_everywhere
    try:
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            yield
    finally:
        _amp_state.casts_disabled = previous
        if was_everywhere and not _amp_state.casts_everywhere:  # torch has just put them back
            torch.set_autocast_enabled(_device_type(), False)


def _device_type() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def start_casting() -> None:
    """For ``amp.init``: turn autocast on in this thread, until ``stop_casting``."""
    stop_casting()
    _contexts.enter_context(computing_in(Precision(torch.float16, True), [_device_type()]))
    _amp_state.casting_thread = threading.get_ident()


def stop_casting() -> None:
    if _amp_state.casting_thread not in (None, threading.get_ident()):
        raise RuntimeError("only the thread that called amp.init can end its casts")
    _contexts.close()
    _amp_state.casting_thread = None


def _stop_in_child() -> None:
    """Stop casting after a fork, so that DataLoader workers do not round the data."""
    if _amp_state.casting_thread == threading.get_ident():
        stop_casting()


if hasattr(os, "register_at_fork"):  # Windows does not fork
    os.register_at_fork(after_in_child=_stop_in_child)

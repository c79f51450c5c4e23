"""The casts of ``amp.init``, which hold for a whole thread and not for a block of code."""

import contextlib
import os
import threading

import torch

from apex.amp._amp_state import _amp_state
from halfstep.amp.forward.policy import Precision, computing_in

_contexts = contextlib.ExitStack()


def device_type() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def start_casting() -> None:
    stop_casting()
    _contexts.enter_context(computing_in(Precision(torch.float16, True), [device_type()]))
    _amp_state.casting_thread = threading.get_ident()


def stop_casting() -> None:
    if _amp_state.casting_thread not in (None, threading.get_ident()):
        raise RuntimeError("only the thread that called amp.init can end its casts")
    _contexts.close()
    _amp_state.casting_thread = None


def _stop_in_child() -> None:
    """A DataLoader's workers prepare data, which must not be rounded."""
    if _amp_state.casting_thread == threading.get_ident():
        stop_casting()


if hasattr(os, "register_at_fork"):  # Windows does not fork
    os.register_at_fork(after_in_child=_stop_in_child)

"""Keeps Ctrl-C from stopping an optimizer half-way, and reports a step that stopped anyway."""

import contextlib
import signal
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch.optim import Optimizer

__all__ = ["forget_torn_step", "warn_of_torn_step", "whole_step"]

# A step checks its input before it changes anything. These can strike at any point of it.
_STRIKE_ANYWHERE = (KeyboardInterrupt, SystemExit, MemoryError, torch.OutOfMemoryError)

_torn: "weakref.WeakKeyDictionary[Optimizer, str]" = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def whole_step(optimizer: Optimizer) -> Iterator[None]:
    """The context for a step. Ctrl-C takes effect when it ends, and a second Ctrl-C at once.

    If the step is stopped all the same, the next one raises RuntimeError, once.
    """
    if _torn and optimizer in _torn:
        raise RuntimeError(f"{_torn.pop(optimizer)}, or step again to go on as they are")
    with _deferring_ctrl_c():
        try:
            yield
        except _STRIKE_ANYWHERE as error:
            _torn[optimizer] = (
                f"the last step was stopped by {type(error).__name__}, so some weights may have "
                "been updated and others not; load a checkpoint"
            )
            raise


def warn_of_torn_step(optimizer: Optimizer) -> None:
    """For saving, which must not raise: half a step is better than no checkpoint."""
    if optimizer in _torn:
        warnings.warn(f"{_torn[optimizer]} from before it if you can", RuntimeWarning, stacklevel=3)


def forget_torn_step(optimizer: Optimizer) -> None:
    """For loading, which replaces what the step left."""
    _torn.pop(optimizer, None)


class _Deferred:
    """A handler of SIGINT that holds back the first signal. A step that hangs needs the second."""

    def __init__(self, handler: Callable[[int, FrameType | None], Any]) -> None:
        self.handler = handler
        self.is_pending = False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self.is_pending = not self.is_pending
        if not self.is_pending:
            self.handler(number, frame)


@contextlib.contextmanager
def _deferring_ctrl_c() -> Iterator[None]:
    handler = signal.getsignal(signal.SIGINT)
    is_main = threading.current_thread() is threading.main_thread()  # no other gets signals
    if not (is_main and callable(handler)) or isinstance(handler, _Deferred):
        yield
        return
    signal.signal(signal.SIGINT, deferred := _Deferred(handler))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if deferred.is_pending:
            handler(signal.SIGINT, None)

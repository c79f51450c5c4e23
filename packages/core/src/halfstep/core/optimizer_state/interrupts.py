"""Keeps Ctrl-C from stopping an optimizer half-way, and reports a step that stopped anyway."""

import re
import signal
import threading
import warnings
import weakref
from types import FrameType
from typing import Any, ClassVar

import torch
from torch.optim import Optimizer

__all__ = ["forget_unfinished_step", "warn_of_unfinished_step", "whole_step"]

# A step checks its input before it changes anything. These errors can occur at any point in it.
_ASYNCHRONOUS_ERRORS = (KeyboardInterrupt, SystemExit, MemoryError, torch.OutOfMemoryError)
_NO_MEMORY = re.compile("DefaultCPUAllocator|bad_alloc|out of memory")  # in plain RuntimeErrors

_unfinished: "weakref.WeakKeyDictionary[Optimizer, str]" = weakref.WeakKeyDictionary()


class whole_step:
    """Wraps an optimizer step, and defers Ctrl-C until it ends. A second Ctrl-C acts at once.

    If a step stops half-way anyway, the next one raises RuntimeError, once. Any error after
    ``start_writing`` counts as stopping half-way. An earlier one counts as rejected input, unless
    it is an interrupt or a failed allocation.
    """

    # Steps nest three deep under amp, and each call into `signal` takes microseconds.
    _outermost: ClassVar["whole_step | None"] = None
    _handler: Any = None  # the SIGINT handler that this object has replaced, if any
    _is_pending = _is_writing = False
    _forced: BaseException | None = None  # what the handler raised at a second signal

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._had_grad = torch.is_grad_enabled()

    def __enter__(self) -> "whole_step":
        if _unfinished and self._optimizer in _unfinished:
            raise RuntimeError(
                f"{_unfinished.pop(self._optimizer)}, or step again to go on as they are"
            )
        if whole_step._outermost or threading.current_thread() is not threading.main_thread():
            return self  # no other thread gets signals
        if callable(handler := signal.getsignal(signal.SIGINT)):
            self._handler = handler
            signal.signal(signal.SIGINT, self)
            whole_step._outermost = self
        return self

    def start_writing(self) -> None:
        """Call when the checks are over, and weights or state may change."""
        self._is_writing = True

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and self._was_cut_short_by(error):
            _unfinished[self._optimizer] = (
                f"the last step was stopped by {type(error).__name__}, so some weights may have "
                "been updated and others not; load a checkpoint"
            )
            torch.set_grad_enabled(
                self._had_grad
            )  # the error may have interrupted a no_grad's exit
        if self._handler is not None:
            self._restore_handler()
            if self._is_pending:
                self._handler(signal.SIGINT, None)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        """Handle SIGINT: defer the first. Pass on the second, so that a hung step can be ended."""
        if not self._is_pending:
            self._is_pending = True
            return
        self._restore_handler()  # now, as this may be interrupting __exit__
        try:
            self._handler(number, frame)
        except BaseException as error:
            self._is_pending, self._forced = False, error
            raise

    def _was_cut_short_by(self, error: BaseException) -> bool:
        if isinstance(error, _ASYNCHRONOUS_ERRORS) or error is self._forced:
            return True
        if isinstance(error, RuntimeError) and _NO_MEMORY.search(str(error)):
            return True
        # Steps nest, and the innermost decides: only it knows whether it had begun to write.
        is_refusal: bool = vars(error).setdefault("_halfstep_refusal", not self._is_writing)
        return not is_refusal

    def _restore_handler(self) -> None:
        whole_step._outermost = None
        if (current := signal.signal(signal.SIGINT, self._handler)) not in (self, self._handler):
            signal.signal(signal.SIGINT, current)  # code in the step has set its own


def warn_of_unfinished_step(optimizer: Optimizer) -> None:
    """Warn when saving after a partial step. Raising would leave no checkpoint at all."""
    if optimizer in _unfinished:
        warnings.warn(
            f"{_unfinished[optimizer]} from before it if you can", RuntimeWarning, stacklevel=3
        )


def forget_unfinished_step(optimizer: Optimizer) -> None:
    """Call after loading a checkpoint, which replaces what the partial step left."""
    _unfinished.pop(optimizer, None)

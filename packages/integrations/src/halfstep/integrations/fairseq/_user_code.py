"""Finds out whether a user's code can run between ``multiply_grads`` and the end of a step."""

import functools
from types import CodeType
from typing import Any

from halfstep.core.torch_private import has_step_hooks

# The names that fairseq's train_step first uses between those two calls. Many users edit that file.
_STOCK_NAMES = {
    "clip_grad_norm", "clip_norm", "ddp_backend", "_check_grad_norms", "isfinite", "all", "common",
    "amp", "FloatingPointError",
}  # fmt: skip
_STOCK_MODULES = ("fairseq.optim.", "fairseq.trainer", "fairseq.tasks.fairseq_task")
_TRAINER_METHODS = ("clip_grad_norm", "_check_grad_norms")
_OPTIMIZER_METHODS = ("clip_grad_norm", "step")


def is_stock_step(caller: Any, trainer: Any, optimizers: list[Any]) -> bool:
    """Whether the frame ``caller`` is fairseq's ``train_step``, and no other code can follow.

    ``optimizers`` are the Trainer's optimizer and those that it wraps, down to torch's.
    """
    if caller.f_globals.get("__name__") != "fairseq.trainer" or not _is_unedited(caller.f_code):
        return False
    *wrappers, adam = optimizers
    methods = [trainer.task.optimizer_step, *(getattr(trainer, name) for name in _TRAINER_METHODS)]
    for wrapper in wrappers:  # each one's last base is fairseq's class, which may be patched too
        stock = type(wrapper).__bases__[-1]
        methods += (vars(wrapper).get(name, getattr(stock, name)) for name in _OPTIMIZER_METHODS)
    modules = {getattr(method, "__globals__", {}).get("__name__", "") for method in methods}
    return (
        all(name.startswith(_STOCK_MODULES) for name in modules)
        and not has_step_hooks(adam)
        and "step" not in vars(adam)
        and not hasattr(trainer, "param_names")  # --debug-param-names reads the masters' gradients
    )


@functools.cache
def _is_unedited(code: CodeType) -> bool:
    names = code.co_names
    if not {"multiply_grads", "optimizer_step"} <= set(names):
        return False
    between = names[names.index("multiply_grads") + 1 : names.index("optimizer_step")]
    return set(between) <= _STOCK_NAMES

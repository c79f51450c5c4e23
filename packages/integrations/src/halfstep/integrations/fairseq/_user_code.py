"""Finds out whether a user has changed the code of an optimizer step, or added code to it."""

from typing import Any

from fairseq import utils  # type: ignore[attr-defined]
from fairseq.optim import AMPOptimizer, FP16Optimizer, MemoryEfficientFP16Optimizer
from fairseq.optim.adam import Adam, FairseqAdam
from fairseq.optim.fused_adam import FusedAdamV1

from halfstep.core.torch_private import has_step_hooks
from halfstep.integrations.fairseq._known_code import (
    Code,
    hash_of_code,
    is_torchs,
    patched,
    source_hash,
)

# What the fused step stands in for or relies on. A second hash is of PyPI's 0.12.2.
_OPTIMIZER: Code = {
    (Adam, "step"): "474c884f24",
    (FusedAdamV1, "step"): "a4d6012ebf f996737d03",
    (utils, "clip_grad_norm_"): "0735bef066 c94124bc1f",
    (FairseqAdam, "multiply_grads"): "203d02922f 444643317f",
    (FairseqAdam, "clip_grad_norm"): "3eecf4590f",
    (FairseqAdam, "step"): "d54d43fa61",
    (FairseqAdam, "zero_grad"): "77a8ce8b44",
    (FP16Optimizer, "multiply_grads"): "044b78afb9",
    (FP16Optimizer, "clip_grad_norm"): "bae7c982d5 65f27256ea",
    (FP16Optimizer, "step"): "9179714e21",
    (FP16Optimizer, "zero_grad"): "7101760a0b",
    (FP16Optimizer, "_unscale_grads"): "285e241624",
    (FP16Optimizer, "_sync_fp16_grads_to_fp32"): "7d63d85e5f",
    (FP16Optimizer, "_sync_fp32_params_to_fp16"): "239486debe",
    (MemoryEfficientFP16Optimizer, "multiply_grads"): "044b78afb9",
    (MemoryEfficientFP16Optimizer, "clip_grad_norm"): "10c552e262",
    (MemoryEfficientFP16Optimizer, "step"): "cd3112d203",
    (MemoryEfficientFP16Optimizer, "_unscale_grads"): "de98288a83",
    (AMPOptimizer, "multiply_grads"): "203d02922f 444643317f",
    (AMPOptimizer, "clip_grad_norm"): "833c79a562",
    (AMPOptimizer, "step"): "665bc46465",
    (AMPOptimizer, "zero_grad"): "77a8ce8b44",
}
_NAMES = {name for _, name in _OPTIMIZER}
_TRAINER = {"clip_grad_norm": "d076b0fb2d", "_check_grad_norms": "3fbb11b4db"}
_TRAIN_STEP = ("22c984c6cd", "5be56b43a1")


def why_not_stock_optimizers() -> str | None:
    """Which function of fairseq's optimizers has been patched or edited, or None."""
    for (owner, name), hashes in _OPTIMIZER.items():
        function = getattr(owner, name)
        if is_torchs(function):  # no_grad's wrapper, or the one that runs an optimizer's hooks
            function = getattr(function, "__wrapped__", None)
        if source_hash(function) not in hashes.split():
            return patched(owner, name)
    return None


def is_stock_step(caller: Any, trainer: Any, optimizers: list[Any]) -> bool:
    """Whether the frame ``caller`` is fairseq's ``train_step``, and no other code can follow.

    ``optimizers`` are the Trainer's optimizer and those that it wraps, down to torch's.
    """
    return (
        hash_of_code(caller.f_code) in _TRAIN_STEP
        and all(source_hash(getattr(trainer, name)) == known for name, known in _TRAINER.items())
        and source_hash(trainer.task.optimizer_step) == "bee482ce56"
        and all(_NAMES.isdisjoint(vars(optimizer)) for optimizer in optimizers)
        and not why_not_stock_optimizers()
        and not has_step_hooks(optimizers[-1])
        and not hasattr(trainer, "param_names")  # --debug-param-names reads the masters' gradients
    )

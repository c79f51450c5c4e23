"""Gives DPO's reference model the policy's precision.

DPO's loss is made of differences between the two models' log-probabilities. If they were rounded in
different places, those differences would start as noise instead of zero.
"""

import contextlib
import copy
import dataclasses
import fnmatch
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from trl.trainer.callbacks import SyncRefModelCallback

from halfstep.amp.hosted import HostedRun, Settings, drop_redundant_forward
from halfstep.core.tensors import HALF_DTYPES

_PEFT_PREFIX = "base_model.model."


class Reference:
    """A reference model. Make this before any run has changed the policy's dtypes."""

    def __init__(self, model: nn.Module, policy: nn.Module) -> None:
        self.model = model
        trained = {name: p.dtype for name, p in policy.named_parameters() if p.requires_grad}
        # O1 widens only the weights that train. Their twins follow, and the rest stay as they are.
        self._twins = {name for name, p in model.named_parameters() if trained.get(name) == p.dtype}
        self._run: HostedRun | None = None

    @contextlib.contextmanager
    def cast(self, settings: Settings) -> Iterator[None]:
        """Inside, the model computes as the policy does under these settings."""
        drop_redundant_forward(self.model)
        flags = {param: param.requires_grad for param in self.model.parameters()}
        dtypes = {param: param.dtype for param in flags}
        try:
            for name, param in self.model.named_parameters():
                param.requires_grad_(name in self._twins)
            own = copy.copy(settings)
            own.policy = dataclasses.replace(settings.policy, keep_fp32=self._kept(settings))
            run = self._run = HostedRun(self.model, own, "The reference model is not trained")
        finally:
            for param, flag in flags.items():
                param.requires_grad_(flag)
        try:
            yield
        finally:
            self._run = None
            run.release()
            for param, dtype in dtypes.items():  # O1 has widened the twins
                param.data = param.data.to(dtype)

    def fp32_model(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self._run is None else self._run.fp32_model()

    def _kept(self, settings: Settings) -> tuple[str, ...]:
        """``keep_fp32`` names the policy's modules. It may have adapters that this model lacks."""
        names = [name for name, _ in self.model.named_modules(remove_duplicate=False)]
        patterns = settings.policy.keep_fp32
        both = (*patterns, *(each.removeprefix(_PEFT_PREFIX) for each in patterns))
        return tuple(each for each in both if each in names or fnmatch.filter(names, each))


@contextlib.contextmanager
def widened_originals(policy: nn.Module) -> Iterator[None]:
    """With adapters off, PEFT calls a frozen twin of each module that it trains whole.

    O1 widens only the trained one, and an embedding's dtype becomes that of the residual stream.
    """
    narrow: dict[nn.Parameter, torch.dtype] = {}
    for module in policy.modules():
        has_twins = isinstance(getattr(module, "modules_to_save", None), nn.ModuleDict)
        if not has_twins or isinstance(module.original_module, nn.Linear):  # autocast rounds those
            continue
        params = [*module.parameters()]
        if any(param.requires_grad and param.dtype is torch.float32 for param in params):
            narrow |= {param: param.dtype for param in params if param.dtype in HALF_DTYPES}
    for param in narrow:
        param.data = param.data.float()
    try:
        yield
    finally:
        for param, dtype in narrow.items():
            param.data = param.data.to(dtype)


class SyncInFp32(SyncRefModelCallback):  # type: ignore[misc]
    """TRL's moving average of the policy, taken in fp32 even where the weights are in 16 bits."""

    in_fp32: Any  # returns a context in which both models have their fp32 weights

    def on_step_end(self, args: Any, state: Any, *others: Any, **kwargs: Any) -> Any:
        is_due = state.global_step % args.ref_model_sync_steps == 0
        with self.in_fp32() if is_due else contextlib.nullcontext():
            return super().on_step_end(args, state, *others, **kwargs)

"""Takes fairseq's separate passes over gradients and masters out of a Trainer's step.

fairseq's optimizer objects get subclasses of the same names, which checkpoints record. In a *stock*
step, only fairseq's code runs from ``multiply_grads`` to the update, so work may be put off and
joined. In any other step, each method leaves the tensors as fairseq's does.
"""

import inspect
import weakref
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from fairseq.optim import AMPOptimizer, FairseqBMUF, FP16Optimizer, MemoryEfficientFP16Optimizer
from fairseq.optim.adam import FairseqAdam
from torch import Tensor

from halfstep.amp.kernels.norms import scaled_norms
from halfstep.core.tensors import existing_grads, fp32_scalar
from halfstep.integrations.fairseq._adam import FusedAdam, fuse_adam
from halfstep.integrations.fairseq._compact_adam import CompactAdam, FairseqCompactAdam
from halfstep.integrations.fairseq._masters import Masters
from halfstep.integrations.fairseq._user_code import is_stock_step

Factor = float | Tensor
Aggregate = Callable[[Tensor], Tensor] | None  # turns a shard's norm into the norm of all shards

_CLIP_EPS = 1e-6  # as in fairseq's clip_grad_norm_


def fuse_optimizer(trainer: Any) -> str | None:
    """Fuse the Trainer's optimizer and its wrappers in place. Returns why not, or None."""
    outer = trainer.optimizer
    if reason := fuse_adam(outer.optimizer, trainer.cfg):
        return reason
    if type(outer) is FairseqBMUF:
        outer = outer._optimizer
    inner = getattr(outer, "fp32_optimizer", getattr(outer, "wrapped_optimizer", outer))
    chain = [inner] if inner is outer else [outer, inner]
    has_experts = any(hasattr(param, "expert") for param in inner.params)  # they are in no norm
    if not has_experts and all(type(each) in _SUBCLASSES for each in chain):
        for each in chain:
            each.__class__ = _SUBCLASSES[type(each)]
        outer.attach(trainer, inner)
    return None


def _multiply_and_clip(
    grads: Sequence[Tensor], factor: Factor | None, max_norm: float, aggregate: Aggregate
) -> Tensor:
    """Multiply the gradients and clip them, writing each at most once. Returns the norm between."""
    if factor is not None and not isinstance(factor, Tensor):
        factor = fp32_scalar(factor, grads[0].device)
    writes_now = factor is not None and max_norm <= 0
    norms = scaled_norms(grads, grads if writes_now else None, factor).values
    norm: Tensor = torch.linalg.vector_norm(norms)
    if aggregate is not None:
        norm = aggregate(norm)
    if max_norm > 0:
        share = (float(max_norm) / (norm + _CLIP_EPS)).clamp_(max=1)
        with torch.no_grad():
            torch._foreach_mul_(list(grads), share if factor is None else share * factor)
    return norm


class _Fused:
    """What the subclasses share. Only the Trainer's own optimizer is attached to it."""

    optimizer: Any
    _trainer: Any = None
    _inner: Any = None
    _in_stock_step = False

    def attach(self, trainer: Any, inner: Any) -> None:
        self._trainer = weakref.ref(trainer)
        self._inner = None if inner is self else inner

    def _begin_step(self) -> bool:
        """Decide whether this is a stock step, from who called ``multiply_grads``."""
        caller = inspect.currentframe().f_back.f_back  # type: ignore[union-attr]
        trainer = self._trainer and self._trainer()
        chain = [self, *filter(None, [self._inner]), adam := self.optimizer]
        is_ours = trainer is not None and type(adam) in (FusedAdam, CompactAdam)
        self._in_stock_step = is_ours and is_stock_step(caller, trainer, chain)
        return self._in_stock_step

    def _dense_grads(self) -> list[Tensor]:
        """All the gradients; or none if one is sparse, which leaves them to fairseq."""
        groups = self.optimizer.param_groups
        _, grads = existing_grads([param for group in groups for param in group["params"]])
        return [] if any(grad.is_sparse for grad in grads) else grads


class _Adam(_Fused, FairseqAdam):  # type: ignore[misc]
    """The Trainer's optimizer in fp32, and what each of the others wraps.

    A model's fp32 gradients outlive the step, so they are always left multiplied and clipped.
    """

    masters: Masters | None = None  # if set, the gradients are those of their 16-bit weights
    _factor: Factor | None = None  # put off until the norm is taken

    def multiply_grads(self, c: Factor) -> None:
        if self._begin_step():
            self._factor = c
        else:
            super().multiply_grads(c)

    def clip_grad_norm(self, max_norm: float, aggregate_norm_fn: Aggregate = None) -> Any:
        factor, self._factor = self._factor, None
        if grads := self.masters.grads if self.masters else self._dense_grads():
            return _multiply_and_clip(grads, factor, max_norm, aggregate_norm_fn)
        if factor is not None:
            super().multiply_grads(factor)
        return super().clip_grad_norm(max_norm, aggregate_norm_fn)

    def step(self, closure: Any = None, scale: Factor = 1.0, groups: Any = None) -> None:
        if self.masters:
            self.optimizer.step(closure, scale=scale, masters=self.masters)
        elif isinstance(scale, Tensor) or scale != 1:
            self.optimizer.step(closure, scale=scale)
        else:
            super().step(closure, groups=groups)

    def zero_grad(self) -> None:
        self._factor = None
        for group in self.optimizer.param_groups:
            for param in group["params"]:
                param.grad = None


class _Scaling(_Fused):
    """fairseq's two 16-bit wrappers collect one factor. In a stock step, Adam applies it."""

    _multiply_factor: Factor

    @property
    def supports_step_with_scale(self) -> bool:
        return self._in_stock_step

    def step(self, closure: Any = None, groups: Any = None) -> None:
        super().step(closure, groups)  # type: ignore[misc]
        self._in_stock_step, self._multiply_factor = False, 1.0


class _MemoryEfficient(_Scaling, MemoryEfficientFP16Optimizer):  # type: ignore[misc]
    def multiply_grads(self, c: Factor) -> None:
        self._begin_step()
        super().multiply_grads(c)

    def zero_grad(self) -> None:
        self._in_stock_step = False
        super().zero_grad()


class _WithMasters(_Scaling, FP16Optimizer):  # type: ignore[misc]
    """In a stock step, the norm and Adam read the 16-bit gradients, and Adam writes the weights.

    The masters then need no gradients. Those are made when ``params``, ``param_groups`` or
    ``fp32_params`` is read, with the values that fairseq would hold.
    """

    _masters: Masters | None = None  # None if Adam cannot take them
    _has_master_grads = True
    _applied_factor: Factor | None = None  # by the last step, if it made no master gradients

    def attach(self, trainer: Any, inner: Any) -> None:
        super().attach(trainer, inner)
        params, is_flat = list(inner.params), self.has_flat_params
        if type(self.optimizer) is FusedAdam and (len(params) == 1 or not is_flat):
            self._masters = Masters(params, self.fp16_params, is_flat)
            self._drop_master_grads(self._masters)

    @property
    def fp32_params(self) -> Any:
        self._make_master_grads()
        return self.__dict__["fp32_params"]

    @fp32_params.setter
    def fp32_params(self, params: Any) -> None:
        self._make_master_grads()
        self.__dict__["fp32_params"], self._masters = params, None

    @property
    def param_groups(self) -> Any:
        self._make_master_grads()
        return super().param_groups

    def multiply_grads(self, c: Factor) -> None:
        masters = self._masters if self._begin_step() else None
        # With no sync due, someone has already copied the gradients, and may have edited them.
        if masters and self._needs_sync and masters.are_all_of(self.optimizer):
            self._drop_master_grads(masters)
            masters.collect_grads()
            self.fp32_optimizer.masters = masters
        super().multiply_grads(c)

    def step(self, closure: Any = None, groups: Any = None) -> None:
        factor = self._multiply_factor
        super().step(closure, groups)
        if self.fp32_optimizer.masters:
            self._applied_factor, self._needs_sync = factor, False
            self._end_step()

    def zero_grad(self) -> None:
        self._end_step()
        self._applied_factor = None
        if self._has_master_grads:
            super().zero_grad()
            return
        for weight in self.fp16_params:
            weight.grad = None
        self._needs_sync = False
        if self.scaler is not None:
            self._multiply_factor = 1.0 / float(self.scaler.loss_scale)

    def _sync_fp16_grads_to_fp32(self) -> None:
        if not self.fp32_optimizer.masters:
            self._make_master_grads()
            super()._sync_fp16_grads_to_fp32()

    def _sync_fp32_params_to_fp16(self) -> None:
        if not self.fp32_optimizer.masters:
            super()._sync_fp32_params_to_fp16()

    def _end_step(self) -> None:
        if masters := self.fp32_optimizer.masters:
            masters.grads = ()
        self.fp32_optimizer.masters, self._in_stock_step = None, False

    def _drop_master_grads(self, masters: Masters) -> None:
        if self._has_master_grads:
            for master in masters.params:
                master.grad = None
        self._has_master_grads, self._applied_factor = False, None

    def _make_master_grads(self) -> None:
        if self._has_master_grads or self._masters is None:
            return
        self._has_master_grads = True
        for master in self._masters.params:
            master.grad = torch.zeros_like(master)
        if self._applied_factor is not None and not self._needs_sync:
            self._needs_sync = True
            super()._sync_fp16_grads_to_fp32()
            self.fp32_optimizer.multiply_grads(self._applied_factor)


class _Amp(_Fused, AMPOptimizer):  # type: ignore[misc]
    """In a stock step, the pass that takes the norm also unscales, in place of the GradScaler."""

    _factor: Factor = 1.0  # put off until the norm is taken

    def multiply_grads(self, c: Factor) -> None:
        if self._begin_step():
            self._factor = c
        else:
            super().multiply_grads(c)

    def clip_grad_norm(self, max_norm: float, aggregate_norm_fn: Aggregate = None) -> Any:
        if self._in_stock_step and (grads := self._dense_grads()):
            self._scale = self.scaler.get_scale()
            factor = self._factor / self._scale
            norm = _multiply_and_clip(grads, factor, max_norm, aggregate_norm_fn)
            if norm.isfinite():
                return norm
        elif self._in_stock_step:
            super().multiply_grads(self._factor)
        self._in_stock_step = False  # fairseq handles an overflow, which is still in the gradients
        return super().clip_grad_norm(max_norm, aggregate_norm_fn)

    def step(self) -> None:
        if not self._in_stock_step:
            super().step()
            return
        self._in_stock_step = False
        # fairseq gives its GradScaler one object to unscale and another to step, so the gradients
        # are divided by the scale twice. That changes the effect of eps, and so it is kept.
        self.fp32_optimizer.step(scale=self._scale)
        # A GradScaler counts a step as good only once it has seen a finite gradient.
        witness = fp32_scalar(0, next(self.params).device)
        witness.grad = torch.zeros_like(witness)
        self.scaler.unscale_(SimpleNamespace(param_groups=[{"params": [witness]}]))
        self.scaler.update()

    def zero_grad(self) -> None:
        self._in_stock_step = False
        self.fp32_optimizer.zero_grad()


_SUBCLASSES: dict[type, type] = {
    FairseqAdam: _Adam,
    FairseqCompactAdam: _Adam,
    FP16Optimizer: _WithMasters,
    MemoryEfficientFP16Optimizer: _MemoryEfficient,
    AMPOptimizer: _Amp,
}
for _stock, _subclass in _SUBCLASSES.items():
    _subclass.__name__ = _stock.__name__

"""Fuses a Trainer's model, criterion and optimizer, and logs what was fused."""

import functools
from collections import Counter
from collections.abc import Iterator
from typing import Any

from fairseq.trainer import Trainer
from torch import nn

from halfstep.core.subclass import original_class
from halfstep.integrations.fairseq._criterion import fuse_criterion
from halfstep.integrations.fairseq._log import Outcome, log_outcomes
from halfstep.integrations.fairseq._optimizer import fuse_optimizer
from halfstep.normalization import FusedLayerNorm, FusedRMSNorm, fuse_norms


def hook_trainer() -> None:
    """Patch ``Trainer._build_optimizer``, as fairseq's registries cannot change a built model.

    A Trainer builds its optimizer before its first step, before it loads the optimizer's state,
    and again whenever the model has changed.
    """
    original = Trainer._build_optimizer
    if getattr(original, "fuses", False):
        return

    @functools.wraps(original)
    def _build_optimizer(trainer: Any) -> None:
        original(trainer)
        log_outcomes(list(_fuse(trainer)))

    _build_optimizer.fuses = True  # type: ignore[attr-defined]
    Trainer._build_optimizer = _build_optimizer


def _fuse(trainer: Any) -> Iterator[Outcome]:
    if trainer.tpu:
        yield "everything", "--tpu"
        return
    model, criterion = trainer.get_model(), trainer.get_criterion()
    adam = trainer.optimizer.optimizer
    yield from _norm_outcomes(fuse_norms(model))
    yield from fuse_criterion(criterion, trainer.model)
    reason = fuse_optimizer(trainer)
    yield type(adam).__name__ if reason else "Adam", reason


def _norm_outcomes(model: nn.Module) -> Iterator[Outcome]:
    for kind, count in Counter(map(original_class, model.modules())).items():
        if kind in (FusedLayerNorm, FusedRMSNorm):
            yield f"{count} {kind.__name__.removeprefix('Fused')}", None
        elif any(base.__module__.startswith("apex.normalization") for base in kind.__mro__):
            yield f"{count} {kind.__name__}", "already fused, through apex"
        elif kind.__name__.endswith(("LayerNorm", "RMSNorm")):
            yield f"{count} {kind.__name__}", "not torch's own class"

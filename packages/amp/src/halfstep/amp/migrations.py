"""What only the pickles of earlier releases need. ``halfstep._finder`` reads this.

Such a pickle names a class in a module that has moved. Where the class's attributes have changed
too, it is given a subclass that upgrades them and then becomes the current class.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch

from halfstep.amp.forward.policy import Policy
from halfstep.amp.forward.wrap import precision_of, set_precision
from halfstep.amp.mixed_precision import MixedPrecision
from halfstep.amp.scaler import LossScaler
from halfstep.amp.step.engine import GradientCheck, StepEngine
from halfstep.amp.step.gradients import StepGradients
from halfstep.amp.step.guard import StepGuard
from halfstep.amp.step.loss_scale import LossScale
from halfstep.amp.step.scale_state import ScaleState
from halfstep.amp.step.stepper import Options, Stepper
from halfstep.amp.weights.cast_model import CastModel
from halfstep.amp.weights.exact_methods import _load_and_widen_exactly
from halfstep.amp.weights.masters import FusedMasters, Masters, SwappedMasters

State = dict[str, Any]


def _upgrading(current: Any, upgrade: Callable[[State], State]) -> type:
    def __setstate__(self: Any, state: State) -> None:
        self.__class__ = current
        getattr(self, "__setstate__", vars(self).update)(upgrade(state))

    return type(current.__name__, (current,), {"__setstate__": __setstate__})


def _scaler(old: State) -> State:
    scale = LossScale(old.get("_state") or old["_scale"], old["_process_group"])
    scale.applied = old.get("_applied")
    checks = old.get("_checks", old.get("_verdicts"))
    return {"_loss_scale": scale, "_checks": checks, "_stepped": old["_stepped"]}


def _mixed_precision(old: State) -> State:
    model, scale = old["_model"], old["_scaler"]._loss_scale
    engine = old.get("_engine") or StepEngine(old["_masters"])
    gradients = StepGradients(engine)
    # Gradients that were saved beside it hold the scale, unless `unscale_` had been called.
    if vars(engine).pop("unscaled", None) or old.get("_unscaled"):
        gradients.has_pass, gradients.last_applied = True, scale.applied
    elif old["_scale_in_use"] is not None:
        scale.applied = old["_scale_in_use"]
    else:
        gradients.last_applied = old["_last_scale"]

    cast = old.get("_cast") or _cast_of(model)
    policy, lasting = cast.policy or Policy(torch.float32, None), engine.masters.lasting
    exact_frozen, max_norm = cast.exact.keeps_frozen, old["_max_grad_norm"]
    options = Options(policy, lasting, exact_frozen, old["_has_own_limits"], max_norm)
    state = dict(model=model, scale=scale, options=options, cast=cast, engine=engine, observers=[])
    kept = ("dtype", "guard", "has_started", "spans_cpu", "steps")
    state |= {name: old.get(f"_{name}") for name in kept}
    stepper = Stepper.__new__(Stepper)
    stepper.__setstate__({**state, "gradients": gradients, "_load_hook": old.get("_digits_hook")})
    if "_cast" not in old:
        stepper.take_optimizer()
    return {"_stepper": stepper}


def _cast_of(model: torch.nn.Module) -> CastModel:
    """For format version 1, in which the model is cast and wrapped but has no CastModel."""
    cast = CastModel.of(model)
    for module in model.modules() if cast.halves() else ():
        if (precision := precision_of(module)) and precision.dtype:
            set_precision(module, dataclasses.replace(precision, rounded=True))
    cast.register()
    return cast


def _masters(old: State) -> State:
    reachable = dict(old.get("_masters", {}))
    return {"_lent": {}, "_reachable": reachable, "_kept_masters_before": True, **old}


_SUCCESSORS = {
    "_averaging": "interop.averaging",
    "_cast_model": "weights.cast_model",
    "_exact_methods": "weights.exact_methods",
    "_exact_weights": "weights.exact_weights",
    "_function_mode": "forward.function_mode",
    "_guard": "step.guard",
    "_join": "interop.ddp",
    "_masters": "weights.masters",
    "_measure": "kernels.norms",
    "_mixed_precision": "step.stepper",
    "_scale": "step.scale_state",
    "_scaler": "scaler",
    "_verdict": "step.engine",
    "_wrap": "forward.wrap",
    "engine": "step.engine",
    "masters": "weights.masters",
    "policy": "forward.policy",
    "scale_state": "step.scale_state",
    "tensor_norms": "kernels.norms",
}
_OldScaleState = _upgrading(ScaleState, lambda old: {"_most_stalled": math.inf, **old})
_REPLACED = {
    "_exact_methods:_keep_every_digit": _load_and_widen_exactly,
    "_guard:StepGuard": _upgrading(StepGuard, lambda old: {"_hint": None, **old}),
    "_mixed_precision:MixedPrecision": _upgrading(MixedPrecision, _mixed_precision),
    "_scale:Scale": _OldScaleState,
    "_scaler:LossScaler": _upgrading(LossScaler, _scaler),
    "_verdict:Verdict": GradientCheck,
    "engine:StepEngine": _upgrading(StepEngine, lambda old: {"earlier": [], **old}),
    "scale_state:ScaleState": _OldScaleState,
    **{
        f"{module}:{kind.__name__}": _upgrading(kind, _masters)
        for module in ("_masters", "masters")
        for kind in (Masters, FusedMasters, SwappedMasters)
    },
}
MOVED = {f"halfstep.amp.{old}": f"halfstep.amp.{new}" for old, new in _SUCCESSORS.items()}
REPLACED = {f"halfstep.amp.{name}": value for name, value in _REPLACED.items()}

"""A model that has been cast, and how to show it in fp32 for a while or release it for good."""

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from halfstep.amp.forward.policy import Policy
from halfstep.amp.forward.wrap import unwrap
from halfstep.amp.forward.wrapping_order import retire_wrappers
from halfstep.amp.weights.exact_methods import add_exact_methods, casts
from halfstep.amp.weights.exact_weights import ExactWeights, exact_values, stored_values
from halfstep.amp.weights.fp32_view import Fp32View, Purpose
from halfstep.amp.weights.masters import ByParam, Masters
from halfstep.core.optimizer_state.remainder import is_remainder
from halfstep.core.overlap import overlapping
from halfstep.core.quantized import keep_4_bit_layers_trainable
from halfstep.core.tensors import HALF_DTYPES, is_distributed


class Stepper(Protocol):
    """What trains some of a cast model's weights."""

    @property
    def masters(self) -> Masters: ...

    def let_go(self) -> None: ...


def casts_in(model: nn.Module) -> list["CastModel"]:
    """The casts of a model's parts. The model may be a wrapper, such as DDP."""
    return list({casts[module]: None for module in model.modules() if module in casts})


def is_any_in_fp32() -> bool:
    return any(cast.is_in_fp32 for cast in casts.values())


class CastModel:
    """What all MixedPrecision objects on one model share. It keeps none of them alive."""

    _view: Fp32View | None = None  # inside `in_fp32`

    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)
        self.policy: Policy | None = None
        # The dtypes from before any cast.
        self.given: dict[Tensor, torch.dtype] = {p: p.dtype for p in model.parameters()}
        self.shapes: dict[Tensor, torch.Size] = {}  # as each was when it was first cast
        self.exact = ExactWeights()
        self.is_released = False
        self._wrappers: list[weakref.ref[Stepper]] = []
        # Inside `in_fp32`, weights and masters are the same memory, so no edit is passed on.
        self._pauses = contextlib.ExitStack()

    @classmethod
    def of(cls, model: nn.Module) -> "CastModel":
        cast = casts.get(model)
        return cast if cast is not None and cast.model is model else cls(model)

    def __getstate__(self) -> dict[str, Any]:
        self.check_can_train("pickling or copying MixedPrecision")
        listed = [module for module, cast in casts.items() if cast is self]
        return {**vars(self), "_model": self.model, "_wrappers": [], "_pauses": None, "in": listed}

    def __setstate__(self, state: dict[str, Any]) -> None:
        casts.update(dict.fromkeys(state.pop("in"), self))
        vars(self).update(state)
        self._model, self._pauses = weakref.ref(state["_model"]), contextlib.ExitStack()

    @property
    def model(self) -> nn.Module:
        model = self._model()
        return nn.Module() if model is None else model  # a part of it may outlive it

    @property
    def dtype(self) -> torch.dtype | None:
        return None if self.policy is None else self.policy.dtype

    @property
    def is_in_fp32(self) -> bool:
        return self._view is not None

    def steppers(self) -> list[Stepper]:
        return [stepper for ref in self._wrappers if (stepper := ref()) is not None]

    def masters(self) -> list[Masters]:
        """Those of each optimizer, the newest last."""
        return list({each.masters.optimizer: each.masters for each in self.steppers()}.values())

    def add(self, stepper: Stepper) -> None:
        others = [other for other in self.steppers() if other is not stepper]
        self._wrappers = [weakref.ref(each) for each in (*others, stepper)]

    def remove(self, stepper: Stepper) -> None:
        """Move the fp32 values of the weights that only it trains to CPU memory."""
        self._wrappers = [weakref.ref(other) for other in self.steppers() if other is not stepper]
        if not self.is_in_fp32:  # otherwise they move when that block ends
            trained = self.exact.trained(self.masters())
            masters = stored_values(stepper.masters.optimizer)
            self.exact.keep({p: master for p, master in masters.items() if p not in trained})

    def check_can_train(self, action: str) -> None:
        if self.is_in_fp32:
            raise RuntimeError(f"{action} is not possible inside fp32_model(); end the block first")

    @torch.no_grad()
    def apply(self, policy: Policy, exact_frozen: bool, optimizer: Optimizer | None) -> ByParam:
        """Cast the model. Returns the unrounded values of the weights that the optimizer trains."""
        model, known = self.model, ByParam()
        for earlier in casts_in(model):  # a part of the model may have been wrapped by itself
            earlier.check_can_train("wrapping the model")
            known |= earlier.exact.known(earlier.masters())
        before: dict[Tensor, torch.dtype] = {param: param.dtype for param in model.parameters()}
        rounded = {p for each in casts_in(model) for p, was in each.given.items() if was != p.dtype}
        apply = functools.partial(policy.apply, model, rounded=rounded)
        starts = self.exact.across_cast(
            apply, before, known, optimizer, self.masters(), exact_frozen
        )
        keep_4_bit_layers_trainable(model)
        self.policy = policy
        self.shapes = {p: self.shapes.get(p, p.shape) for p in before if not is_lazy(p)}
        self.given = {param: self.given.get(param, dtype) for param, dtype in before.items()}
        self.register()
        return starts

    def forget_removed(self) -> None:
        """Free the parameters that neither the model nor an optimizer has any longer."""
        held = {*self.model.parameters(), *(p for each in self.masters() for p in each.params())}
        for removed in self.given.keys() - held:
            del self.given[removed]
            self.shapes.pop(removed, None)
            self.exact.forget([removed])

    def resized(self) -> set[Tensor]:
        return {param for param, shape in self.shapes.items() if param.shape != shape}

    @contextlib.contextmanager
    def in_fp32(self, purpose: Purpose = "edit") -> Iterator[None]:
        """Inside, the model is an ordinary fp32 one.

        To "save", weights with no fp32 master are widened in CPU memory. The frozen ones of a
        16-bit base model are not widened at all.
        """
        if self.is_in_fp32 or self.is_released:
            yield
            return
        self._show_in_fp32(purpose)
        try:
            yield
            if self._view is not None and self._view.has_new_ties():
                raise RuntimeError(
                    "weights that were tied through .data inside fp32_model() are separate again, "
                    "as their masters are; tie them after mp.release(), and wrap the model again"
                )
        finally:
            if self._view is not None:  # unless it was released inside
                self._round_again(self._view)

    @contextlib.contextmanager
    def in_16_bits(self) -> Iterator[None]:
        """For code that expects 16-bit weights, and may be called inside ``in_fp32``."""
        if (view := self._view) is None:
            yield
            return
        self._round_again(view)
        try:
            yield
        finally:
            self._show_in_fp32(view.purpose)

    def shown(self, param: Tensor) -> Tensor:
        """What the model has in a parameter's place."""
        return param if self._view is None else self._view.stand_ins.get(param, param)

    def release(self, spares_base: bool = False) -> None:
        """With ``spares_base``, a model that ``is_16_bit_base`` gets the dtypes that it came in."""
        if self._view is not None:
            self._round_again(self._view)
        model, halves = self.model, self.halves()
        as_given = halves if spares_base and self.is_16_bit_base() else []
        # These are widened one at a time, so that the model never takes both sizes at once.
        remainders = {} if as_given else self._remainders(halves)
        for tied in overlapping(halves):
            for index in tied:
                remainders.pop(halves[index], None)
        wide = self._widened([param for param in halves if param not in remainders], as_given, [])
        retire_wrappers([*halves, *self.resized()])
        for param in model.parameters():
            param.grad = None  # it may be scaled
        for resized in self.resized():
            # While an old graph lives, only a change of dtype makes autograd forget the old shape.
            values, resized.data = resized.data, resized.data.new_empty(0, dtype=torch.cfloat)
            resized.data = values
        for half, values in wide.items():
            half.data = values
        for half, remainder in remainders.items():
            half.data = exact_values(half, remainder)
        for module in model.modules():
            unwrap(module)
            if isinstance(module, nn.RNNBase):
                module.flatten_parameters()
            if casts.get(module) is self:
                del casts[module]
        for stepper in self.steppers():
            stepper.let_go()
        self.is_released, self.exact, self.given, self.shapes = True, ExactWeights(), {}, {}

    def is_16_bit_base(self) -> bool:
        """Whether most of what came in 16 bits is frozen, as under adapters. fp32 may not fit."""
        trained = self.exact.trained(self.masters())
        narrow = [param for param, dtype in self.given.items() if dtype in HALF_DTYPES]
        return sum(-param.numel() if param in trained else param.numel() for param in narrow) > 0

    def exact_state(self, state: dict[str, Any]) -> dict[str, Any]:
        """Takes a state dict that holds the parameters themselves, and widens them in it."""
        known = self.exact.known(self.masters())
        exported: ByParam = {}  # tied weights stay tied
        for key, value in state.items():
            if isinstance(value, Tensor) and value.dtype not in HALF_DTYPES:
                state[key] = value.detach()
            elif isinstance(value, Tensor):
                if value not in exported:
                    exported[value] = exact_values(value, known.get(value))
                state[key] = exported[value]
        return state

    def register(self) -> None:
        casts[self.model] = self
        if self.halves():
            add_exact_methods(self)

    def halves(self) -> list[Tensor]:
        params = self.model.parameters()
        return [p for p in params if p.dtype in HALF_DTYPES and not is_distributed(p)]

    def _remainders(self, halves: list[Tensor]) -> ByParam:
        known = self.exact.known(self.masters())
        return {p: known[p] for p in halves if p in known and is_remainder(known[p])}

    def _widened(
        self, halves: list[Tensor], as_given: list[Tensor], on_host: list[Tensor]
    ) -> ByParam:
        """The exact values of ``halves``: in fp32 and on their device, apart from those listed."""
        known = self.exact.known(self.masters())
        dtypes = {p: self.given[p] for p in as_given if self.given.get(p) in HALF_DTYPES}
        wide = {p: p.data for p, dtype in dtypes.items() if p.dtype == dtype}
        hosted = set(on_host)
        for param in (dtypes.keys() | hosted) - wide.keys():
            values = exact_values(param.cpu() if param in hosted else param, known.get(param))
            wide[param] = values.to(dtypes.get(param, torch.float32))
        return wide | self.exact.widen([p for p in halves if p not in wide], self.masters())

    def _show_in_fp32(self, purpose: Purpose) -> None:
        halves, frozen, compact = self.halves(), [], []
        if purpose == "save":
            trained = self.exact.trained(self.masters())
            frozen = [param for param in halves if param not in trained]
            compact = list(self._remainders(halves))
        as_given = frozen if frozen and self.is_16_bit_base() else []
        wide = self._widened(halves, as_given, frozen + compact)
        for masters in self.masters():
            self._pauses.enter_context(masters.unwatched())
        self._view = Fp32View(self.model, wide, purpose)

    def _round_again(self, view: Fp32View) -> None:
        self._view = None
        with self._pauses:
            self.exact.store(view.round_again(), self.masters())
        if self.policy is not None and view.has_new_parameters():
            self.exact.keep(self.policy.cast(self.model))
        view.wrap_again()
        self.register()

"""A model under a policy, and the ways back to fp32: for a while, or for good."""

import contextlib
import dataclasses
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from halfstep.amp.forward.policy import Policy
from halfstep.amp.forward.wrap import precision_of, set_precision, unwrap
from halfstep.amp.forward.wrapping_order import retire_wrappers
from halfstep.amp.weights.exact_methods import add_exact_methods, casts
from halfstep.amp.weights.exact_weights import ExactWeights, with_digits
from halfstep.amp.weights.fp32_view import Lifted, Purpose
from halfstep.amp.weights.masters import ByParam, Masters, params_of, stored_digits
from halfstep.core.optimizer_state.remainder import is_remainder
from halfstep.core.optimizer_state.step_protocol import is_fused
from halfstep.core.overlap import overlapping
from halfstep.core.tensors import HALF_DTYPES, is_distributed

if TYPE_CHECKING:
    from halfstep.amp.mixed_precision import MixedPrecision


def casts_in(model: nn.Module) -> list["CastModel"]:
    """The casts of a model's parts. The model may be a wrapper, such as DDP."""
    return list({casts[module]: None for module in model.modules() if module in casts})


def is_any_lifted() -> bool:
    return any(cast.is_lifted for cast in casts.values())


class CastModel:
    """What all MixedPrecision objects on one model share. It keeps none of them alive."""

    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)
        self.policy: Policy | None = None  # unknown for a pickle from an earlier release
        # The dtypes from before any cast.
        self.given: dict[Tensor, torch.dtype] = {p: p.dtype for p in model.parameters()}
        self.shapes: dict[Tensor, torch.Size] = {}  # as each was when it was first cast
        self.exact = ExactWeights()
        self.is_released = False
        self._wrappers: list[weakref.ref[MixedPrecision]] = []
        self._lifted: Lifted | None = None
        # While lifted, weights and masters are the same memory, so no edit is passed on.
        self._pauses = contextlib.ExitStack()

    @classmethod
    def of(cls, model: nn.Module) -> "CastModel":
        cast = casts.get(model)
        return cast if cast is not None and cast.model is model else cls(model)

    @classmethod
    def of_older_pickle(cls, model: nn.Module) -> "CastModel":
        """The model is cast and wrapped, but lacks what came later."""
        cast = cls.of(model)
        if cast._halves():
            for module in model.modules():
                if (precision := precision_of(module)) and precision.dtype:
                    set_precision(module, dataclasses.replace(precision, rounded=True))
        cast._register()
        return cast

    def __getstate__(self) -> dict[str, Any]:
        self.check_lowered("pickling or copying MixedPrecision")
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
    def is_lifted(self) -> bool:
        return self._lifted is not None

    def wrappers(self) -> list["MixedPrecision"]:
        return [wrapper for ref in self._wrappers if (wrapper := ref()) is not None]

    def masters(self) -> list[Masters]:
        """Those of each optimizer, the newest last."""
        return list({mp._masters.optimizer: mp._masters for mp in self.wrappers()}.values())

    def add(self, wrapper: "MixedPrecision") -> None:
        others = [other for other in self.wrappers() if other is not wrapper]
        self._wrappers = [weakref.ref(each) for each in (*others, wrapper)]

    def remove(self, wrapper: "MixedPrecision") -> None:
        """The digits of the weights that only it trains move to the host."""
        self._wrappers = [weakref.ref(other) for other in self.wrappers() if other is not wrapper]
        if not self.is_lifted:  # otherwise they do as it is lowered
            trained = self.exact.trained(self.masters())
            masters = stored_digits(wrapper._masters.optimizer)
            self.exact.keep({p: master for p, master in masters.items() if p not in trained})

    def check_lowered(self, action: str) -> None:
        if self.is_lifted:
            raise RuntimeError(f"{action} is not possible inside fp32_model(); end the block first")

    @torch.no_grad()
    def apply(self, policy: Policy, exact_frozen: bool, optimizer: Optimizer | None) -> ByParam:
        """Cast the model. Returns the unrounded values of the weights that the optimizer trains.

        Digits from an earlier cast wait on the host, for ``ExactWeights.hand_over``.
        """
        model, known = self.model, ByParam()
        for earlier in casts_in(model):  # a part of the model may have been wrapped by itself
            earlier.check_lowered("wrapping the model")
            known |= earlier.exact.known(earlier.masters())
        before: dict[Tensor, torch.dtype] = {param: param.dtype for param in model.parameters()}
        known = {p: values for p, values in known.items() if before.get(p) in HALF_DTYPES}
        own = stored_digits(optimizer) if optimizer else {}
        absorb = getattr(optimizer, "keep_remainder", None) if is_fused(optimizer) else None
        rounded = {p for each in casts_in(model) for p, was in each.given.items() if was != p.dtype}
        unrounded = policy.apply(model, absorb, rounded)
        for param, values in known.items():
            if param.dtype != before[param]:  # the new dtype may hold more of the digits
                old = unrounded.pop(param, param).to(before[param])
                param.data.copy_(exact := with_digits(old, values))
                # A remainder fits only the old dtype. The optimizer's own follows by itself.
                if is_remainder(values) and own.get(param, exact).data_ptr() != values.data_ptr():
                    known[param] = exact

        trained = {p for p in (params_of(optimizer) if optimizer else ()) if p.requires_grad}
        starts = {param: unrounded.pop(param) for param in trained & unrounded.keys()}
        # Masters go on holding their digits, unless those are to pass to another optimizer.
        for masters in self.masters():
            for param in stored_digits(masters.optimizer):
                if masters.optimizer is optimizer or param not in trained:
                    known.pop(param, None)
        self.exact.keeps_frozen = exact_frozen
        self.exact.forget([*starts, *(param for param in before if param.dtype not in HALF_DTYPES)])
        self.exact.keep(unrounded | known)
        self.policy = policy
        self.shapes = {p: self.shapes.get(p, p.shape) for p in before if not is_lazy(p)}
        self.given = {param: self.given.get(param, dtype) for param, dtype in before.items()}
        self._register()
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
    def lifted(self, purpose: Purpose = "edit") -> Iterator[None]:
        """Inside, the model is an ordinary fp32 one.

        To "save", weights with no fp32 master are widened on the host. The frozen ones of a 16-bit
        base model are not widened at all.
        """
        if self.is_lifted or self.is_released:
            yield
            return
        self._lift(purpose)
        try:
            yield
            if self._lifted is not None and self._lifted.has_new_ties():
                raise RuntimeError(
                    "weights that were tied through .data inside fp32_model() are separate again, "
                    "as their masters are; tie them after mp.release(), and wrap the model again"
                )
        finally:
            if self._lifted is not None:  # unless it was released inside
                self._lower(self._lifted)

    @contextlib.contextmanager
    def lowered(self) -> Iterator[None]:
        """For code that expects 16-bit weights, and may be called inside ``lifted``."""
        if (lifted := self._lifted) is None:
            yield
            return
        self._lower(lifted)
        try:
            yield
        finally:
            self._lift(lifted.purpose)

    def shown(self, param: Tensor) -> Tensor:
        """What the model has in a parameter's place."""
        return param if self._lifted is None else self._lifted.stand_ins.get(param, param)

    def release(self, spares_base: bool = False) -> None:
        """With ``spares_base``, a model that ``is_16_bit_base`` gets the dtypes that it came in."""
        if self._lifted is not None:
            self._lower(self._lifted)
        model, halves = self.model, self._halves()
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
            half.data = with_digits(half, remainder)
        for module in model.modules():
            unwrap(module)
            if isinstance(module, nn.RNNBase):
                module.flatten_parameters()
            if casts.get(module) is self:
                del casts[module]
        for wrapper in self.wrappers():
            wrapper._let_go()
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
                    exported[value] = with_digits(value, known.get(value))
                state[key] = exported[value]
        return state

    def _register(self) -> None:
        casts[self.model] = self
        if self._halves():
            add_exact_methods(self)

    def _halves(self) -> list[Tensor]:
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
            values = with_digits(param.cpu() if param in hosted else param, known.get(param))
            wide[param] = values.to(dtypes.get(param, torch.float32))
        return wide | self.exact.widen([p for p in halves if p not in wide], self.masters())

    def _lift(self, purpose: Purpose) -> None:
        halves, frozen, compact = self._halves(), [], []
        if purpose == "save":
            trained = self.exact.trained(self.masters())
            frozen = [param for param in halves if param not in trained]
            compact = list(self._remainders(halves))
        as_given = frozen if frozen and self.is_16_bit_base() else []
        wide = self._widened(halves, as_given, frozen + compact)
        for masters in self.masters():
            self._pauses.enter_context(masters.unwatched())
        self._lifted = Lifted(self.model, wide, purpose)

    def _lower(self, lifted: Lifted) -> None:
        self._lifted = None
        with self._pauses:
            self.exact.store(lifted.round_again(), self.masters())
        if self.policy is not None and lifted.has_new_parameters():
            self.exact.keep(self.policy.cast(self.model))
        lifted.wrap_again()
        self._register()

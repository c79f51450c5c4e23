"""A model under a policy, and the ways back to fp32: for a while, or for good."""

import contextlib
import functools
import weakref
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from halfstep.amp._distributed import retire_wrappers
from halfstep.amp._exact_weights import ExactWeights, has_more_digits, with_digits
from halfstep.amp._lifting import Lifted
from halfstep.amp._wrap import unwrap
from halfstep.amp.masters import ByParam, Masters
from halfstep.amp.policy import Policy
from halfstep.core.subclass import add_override
from halfstep.core.tensors import HALF_DTYPES, is_distributed

if TYPE_CHECKING:
    from halfstep.amp._mixed_precision import MixedPrecision

# By model, and by each submodule that can save itself. A copy of a model has no entry.
_casts: "weakref.WeakKeyDictionary[nn.Module, CastModel]" = weakref.WeakKeyDictionary()


def casts_in(model: nn.Module) -> list["CastModel"]:
    """The casts of a model's parts. The model may be a wrapper, such as DDP."""
    return list({_casts[module]: None for module in model.modules() if module in _casts})


def is_any_lifted() -> bool:
    return any(cast.is_lifted for cast in _casts.values())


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
        cast = _casts.get(model)
        return cast if cast is not None and cast.model is model else cls(model)

    def __getstate__(self) -> dict[str, Any]:
        self.check_lowered("pickling or copying MixedPrecision")
        listed = [module for module, cast in _casts.items() if cast is self]
        return {**vars(self), "_model": self.model, "_wrappers": [], "_pauses": None, "in": listed}

    def __setstate__(self, state: dict[str, Any]) -> None:
        _casts.update(dict.fromkeys(state.pop("in"), self))
        vars(self).update(
            state, _model=weakref.ref(state["_model"]), _pauses=contextlib.ExitStack()
        )

    @property
    def model(self) -> nn.Module:
        return self._model() or nn.Module()  # a submodule may outlive it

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
        self.remove(wrapper)
        self._wrappers.append(weakref.ref(wrapper))
        _casts[self.model] = self

    def remove(self, wrapper: "MixedPrecision") -> None:
        self._wrappers = [weakref.ref(other) for other in self.wrappers() if other is not wrapper]

    def check_lowered(self, action: str) -> None:
        if self.is_lifted:
            raise RuntimeError(f"{action} is not possible inside fp32_model(); end the block first")

    @torch.no_grad()
    def apply(self, policy: Policy, exact_frozen: bool, to_train: list[Tensor]) -> ByParam:
        """Cast the model. Returns the exact values of those of ``to_train`` that are rounded."""
        self.check_lowered("wrapping the model")
        model, known = self.model, self.exact.known(self.masters())
        before = {param: param.dtype for param in model.parameters()}
        unrounded = policy.apply(model)
        for param in before.keys() & known.keys():
            if param.dtype != before[param]:  # the new dtype may hold more of the digits
                old = unrounded.pop(param, param).to(before[param])
                param.data.copy_(with_digits(old, known[param]))
        starts = {
            param: unrounded.pop(param) if param in unrounded else with_digits(param, known[param])
            for param in dict.fromkeys(to_train)
            if param.requires_grad and param.dtype in HALF_DTYPES
            if param in unrounded or param in known
        }
        self.shapes = {p: self.shapes.get(p, p.shape) for p in before if not is_lazy(p)}
        self.policy, self.exact.keeps_frozen = policy, exact_frozen
        self.given = {param: self.given.get(param, dtype) for param, dtype in before.items()}
        self.exact.keep(unrounded, before)
        self._add_overrides()
        return starts

    def _add_overrides(self) -> None:
        model = self.model
        _casts[model] = self
        if self.policy is not None and self.policy.rounds_weights:
            add_override(model, _load_every_digit)
            for module in model.modules():
                if hasattr(type(module), "save_pretrained"):
                    add_override(module, _save_in_fp32)
                    _casts[module] = self

    @contextlib.contextmanager
    def lifted(self, for_saving: bool = False) -> Iterator[None]:
        """Inside, the model is an ordinary fp32 one.

        ``for_saving`` is for code that only reads the weights. Frozen ones then need no room on
        the device, and those of an adapter's 16-bit base model stay as they came.
        """
        if self.is_lifted or self.is_released:
            yield
            return
        self._lift(for_saving)
        try:
            yield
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
            self._lift(lifted.is_read_only)

    def release(self, as_given: bool = False) -> None:
        """``as_given`` treats an adapter's 16-bit base model as ``for_saving`` does."""
        if self._lifted is not None:
            self._lower(self._lifted)
        model = self.model
        halves = self._halves()
        wide = self._widened(halves, as_given, on_host=False)
        retire_wrappers([*halves, *self.resized()])
        for param in model.parameters():
            param.grad = None  # it may be scaled
        for resized in self.resized():
            # While an old graph lives, only a change of dtype makes autograd forget the old shape.
            values, resized.data = resized.data, resized.data.new_empty(0, dtype=torch.cfloat)
            resized.data = values
        for half, values in wide.items():
            half.data = values
        for module in model.modules():
            unwrap(module)
            if isinstance(module, nn.RNNBase):
                module.flatten_parameters()
            if _casts.get(module) is self:
                del _casts[module]
        for wrapper in self.wrappers():
            wrapper._let_go()
        self.is_released, self.exact, self.given, self.shapes = True, ExactWeights(), {}, {}

    def _halves(self) -> list[Tensor]:
        params = self.model.parameters()
        return [p for p in params if p.dtype in HALF_DTYPES and not is_distributed(p)]

    def _widened(self, halves: list[Tensor], as_given: bool, on_host: bool) -> ByParam:
        masters = self.masters()
        known = self.exact.known(masters)
        trained = self.exact.trained(masters)
        keeps_given = as_given and not any(self.given.get(p) in HALF_DTYPES for p in trained)
        wide = {}
        for param in halves:
            given = self.given.get(param, torch.float32)
            dtype = given if keeps_given and given in HALF_DTYPES else torch.float32
            if param.dtype == dtype:
                wide[param] = param.data
            elif param not in trained and (on_host or dtype in HALF_DTYPES):
                values = with_digits(param.cpu() if on_host else param, known.get(param))
                wide[param] = values.to(dtype)
        return wide | self.exact.widen([param for param in halves if param not in wide], masters)

    def _lift(self, for_saving: bool) -> None:
        wide = self._widened(self._halves(), as_given=for_saving, on_host=for_saving)
        for masters in self.masters():
            self._pauses.enter_context(masters.unwatched())
        self._lifted = Lifted(self.model, wide, is_read_only=for_saving)

    def _lower(self, lifted: Lifted) -> None:
        self._lifted = None
        with self._pauses:
            self.exact.store(lifted.round_again(), self.masters())
        if self.policy is not None and lifted.has_new_parameters():
            self.exact.keep(self.policy.cast(self.model), self.model.parameters())
        lifted.wrap_again()
        self._add_overrides()

    def resized(self) -> set[Tensor]:
        return {param for param, shape in self.shapes.items() if param.shape != shape}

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

    def take_digits(self, state: Mapping[str, Any], prefix: str) -> None:
        """Put the digits of weights that are about to be loaded where they are kept."""
        named = self.model.named_parameters(prefix[:-1], remove_duplicate=False)
        loaded: ByParam = {
            param: values
            for name, param in named
            if param.dtype in HALF_DTYPES and isinstance(values := state.get(name), Tensor)
            if values.shape == param.shape and values.dtype in (torch.float32, torch.float64)
        }
        # Weights that were only widened after rounding must not cost their masters any digits.
        if any(has_more_digits(values, param.dtype) for param, values in loaded.items()):
            self.exact.store(loaded, self.masters())


def _load_every_digit(base: Any) -> dict[str, Any]:
    """Pickled models refer to this function by name."""

    def _load_from_state_dict(self: nn.Module, state: Any, prefix: str, *args: Any) -> None:
        base._load_from_state_dict(self, state, prefix, *args)
        if (cast := _casts.get(self)) is not None and cast.model is self:
            cast.take_digits(state, prefix)

    return {"_load_from_state_dict": _load_from_state_dict}


def _save_in_fp32(base: Any) -> dict[str, Any]:
    """Pickled models refer to this function by name."""

    @functools.wraps(base.save_pretrained)
    def save_pretrained(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        cast = _casts.get(self)
        with contextlib.nullcontext() if cast is None else cast.lifted(for_saving=True):
            return base.save_pretrained(self, *args, **kwargs)

    return {"save_pretrained": save_pretrained}

"""The precision that a model keeps its weights in and computes in. No optimizer is involved."""

import dataclasses
import fnmatch
import inspect
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn

from halfstep.amp._distributed import check_order, has_process_group
from halfstep.amp._inputs import cast_nested
from halfstep.amp._wrap import Precision, backward_in, check_wrappable, set_precision, unwrap
from halfstep.core.overlap import cast_shared
from halfstep.core.tensors import HALF_DTYPES, is_distributed
from halfstep.core.torch_private import NormWithStatistics

__all__ = ["Policy", "Precision", "backward_in", "cast_nested", "check_wrappable", "entry_points"]

_OPT_LEVELS = ("O0", "O1", "O2", "O3")


@dataclasses.dataclass(frozen=True)
class Policy:
    """``apply`` casts a model's parameters in place and wraps its forward. ``lift`` undoes that."""

    weights: torch.dtype  # a 16-bit dtype to round to, or fp32 to widen 16-bit parameters
    forward: Precision | None  # None leaves forward as it is
    keep_fp32: tuple[str, ...] = ()  # patterns of modules that keep fp32 and compute in it
    fp32_norms: bool = True  # whether norms with running statistics keep fp32 too
    keeps_ties: bool = True  # whether parameters that share memory still do once rounded

    @classmethod
    def of_level(
        cls, level: str, dtype: torch.dtype, cast_inputs: bool = True, keep_fp32: Iterable[str] = ()
    ) -> "Policy":
        if level not in _OPT_LEVELS:
            raise ValueError(f"opt_level must be one of {_OPT_LEVELS} (letter O), got {level!r}")
        if dtype not in HALF_DTYPES:
            raise ValueError(f"dtype must be torch.float16 or torch.bfloat16, got {dtype!r}")
        kept = (keep_fp32,) if isinstance(keep_fp32, str) else tuple(keep_fp32)
        if level in ("O0", "O1"):
            return cls(torch.float32, Precision(dtype, True) if level == "O1" else None, kept)
        return cls(dtype, Precision(dtype, inputs=dtype if cast_inputs else None), kept)

    @property
    def dtype(self) -> torch.dtype | None:
        """The 16-bit dtype that the model computes in, if there is one."""
        return None if self.forward is None else self.forward.dtype

    @property
    def rounds_weights(self) -> bool:
        return self.weights in HALF_DTYPES

    def apply(self, model: nn.Module) -> dict[Tensor, Tensor]:
        """Check, then replace any earlier policy. Returns the values that the cast rounded."""
        check_order(model, self.rounds_weights)
        wrapped = {**entry_points(model), **_find_modules(model, self.keep_fp32)}
        for name, module in wrapped.items() if self.forward else ():
            check_wrappable(name or "the model", module)
        had_halves = any(param.dtype in HALF_DTYPES for param in model.parameters())
        unrounded = self._cast_and_unwrap(model)
        self.wrap(model)
        if self.forward is None and had_halves and has_process_group():
            # Only a wrapped forward can notice a DDP that this cast has cut off.
            for module in entry_points(model).values():
                if not isinstance(module, torch.jit.ScriptModule):
                    set_precision(module, Precision())
        return unrounded

    @classmethod
    def lift(cls, model: nn.Module, exact: Mapping[Tensor, Tensor]) -> None:
        """Make a model an ordinary fp32 one, with the ``exact`` values of these parameters."""
        check_order(model, halves=False)
        cls(torch.float32, None)._cast_and_unwrap(model)
        for param, values in exact.items():
            param.detach().copy_(values)

    def _cast_and_unwrap(self, model: nn.Module) -> dict[Tensor, Tensor]:
        unrounded = self.cast(model)
        for module in model.modules():
            unwrap(module)
        return unrounded

    def cast(self, model: nn.Module) -> dict[Tensor, Tensor]:
        """Parameter objects stay the same, and buffers as they are. Returns what was rounded."""
        kept = _find_modules(model, self.keep_fp32).values() if self.rounds_weights else [model]
        norms = [module for module in model.modules() if isinstance(module, NormWithStatistics)]
        in_fp32 = [*kept, *norms] if self.fp32_norms else kept
        wide = {param for module in in_fp32 for param in module.parameters()}
        changes: dict[Tensor, torch.dtype] = {}
        for name, param in model.named_parameters():
            if not param.is_floating_point() or is_distributed(param):
                continue
            if param in wide and param.dtype in HALF_DTYPES:
                changes[param] = torch.float32
            elif param not in wide and param.dtype != self.weights:
                _check_castable(name, param, self.weights)
                changes[param] = self.weights

        unrounded = {param: param.data for param in changes if param not in wide}
        rounded = list(unrounded) if self.keeps_ties else []
        tied = {rounded[index]: cast for index, cast in cast_shared(rounded, self.weights).items()}
        for tensor, target in changes.items():
            tensor.grad = None
            tensor.data = tied[tensor] if tensor in tied else tensor.data.to(target)
        for module in model.modules():
            if changes and isinstance(module, nn.RNNBase):
                module.flatten_parameters()
        return unrounded

    def wrap(self, model: nn.Module) -> None:
        if self.forward is None:
            return
        kept, types = _find_modules(model, self.keep_fp32), device_types_of(model)
        spanned = types if len(types) > 1 else ()
        # fp32 values that meet 16-bit weights need autocast to reconcile them.
        mixes = self.rounds_weights and (bool(kept) or _holds_fp32_values(model))
        autocast = self.forward.autocast or mixes or None
        precision = dataclasses.replace(self.forward, autocast=autocast, device_types=spanned)
        for module in entry_points(model).values():
            set_precision(module, precision)
        for module in kept.values():
            set_precision(module, Precision(None, False, torch.float32, device_types=spanned))


def _holds_fp32_values(model: nn.Module) -> bool:
    """Whether there are floating buffers or tensor attributes, apart from the norms' statistics."""
    return any(
        isinstance(value, Tensor) and value.is_floating_point() and value.dtype not in HALF_DTYPES
        for module in model.modules()
        if not isinstance(module, NormWithStatistics)
        for value in (*module.buffers(recurse=False), *vars(module).values())
    )


def entry_points(module: nn.Module, name: str = "") -> dict[str, nn.Module]:
    """The modules that a caller calls, by name.

    A container such as ModuleList is never called, so its members stand in for it.
    """
    # On an instance, forward may have been replaced; on a ScriptModule's class, it cannot be read.
    if inspect.unwrap(getattr(module.forward, "__func__", module.forward)) is not nn.Module.forward:
        return {name: module}
    parts: dict[str, nn.Module] = {}
    for child_name, child in module.named_children():
        parts |= entry_points(child, f"{name}.{child_name}".lstrip("."))
    return parts


def device_types_of(model: nn.Module) -> tuple[str, ...]:
    return tuple(sorted({param.device.type for param in model.parameters()}))


def _check_castable(name: str, param: Tensor, dtype: torch.dtype) -> None:
    if nn.parameter.is_lazy(param):
        raise ValueError(f"the parameter {name!r} has no shape yet; run one forward pass first")
    values = param.detach()
    if not values.is_meta and (values.to(dtype).isinf() & values.isfinite()).any():
        raise ValueError(
            f"the parameter {name!r} holds values beyond the range of {dtype}; "
            "name its module in keep_fp32, or use dtype=torch.bfloat16"
        )


def _find_modules(model: nn.Module, patterns: Sequence[str]) -> dict[str, nn.Module]:
    modules = dict(model.named_modules(remove_duplicate=False))
    del modules[""]
    found: dict[str, nn.Module] = {}
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"keep_fp32 takes the names of modules, got {type(pattern).__name__}")
        names = [name for name in modules if fnmatch.fnmatchcase(name, pattern)]
        if not names:
            raise ValueError(f"keep_fp32 names {pattern!r}, which is not in model.named_modules()")
        for name in names:
            found |= {name: modules[name], **entry_points(modules[name], name)}
    return found

"""Small row-wise parts, modules as parts, and the parameters in any nest of parts.

A part is a named tuple whose tensors are its parameters, so that one walk serves them all.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from halfstep.core.amp_modes import outside_modes
from halfstep.core.tensors import ORDINARY_TYPES, without_autocast
from halfstep.models.ops.add import dropout_add
from halfstep.models.ops.linear import Linear


class Dropout(NamedTuple):
    """Dropout outside a block, on a tensor of any shape. Its seed comes from torch's generator."""

    p: float

    def __call__(self, input: Tensor) -> Tensor:
        if not self.p:
            return input
        with outside_modes():
            seed = torch.randint(2**63 - 1, (1,), device=input.device)
            return dropout_add(input.flatten(0, -2), None, seed, self.p).view(input.shape)


class Scale(NamedTuple):
    factor: float

    def __call__(self, input: Tensor) -> Tensor:
        return input * self.factor


class Cast(NamedTuple):
    dtype: torch.dtype

    def __call__(self, input: Tensor) -> Tensor:
        return input.to(self.dtype)


class Chain(NamedTuple):
    """Row-wise parts, applied in order."""

    parts: Sequence[Any]

    def __call__(self, rows: Tensor) -> Tensor:
        for part in self.parts:
            rows = part(rows)
        return rows


class Fp32Linear(Linear):
    """A linear layer that runs in fp32 whatever the others do, because its output may be large."""

    def __call__(self, input: Tensor) -> Tensor:
        with without_autocast(input.device):
            return super().__call__(input.float())


class Called(NamedTuple):
    """Row-wise modules that must be called, such as LoRA's. Their outputs are concatenated."""

    modules: Sequence[nn.Module]
    parameters: Sequence[dict[str, Tensor]] | None = None  # for each, to use in place of its own

    def __call__(self, input: Tensor) -> Tensor:
        outputs: list[Tensor]
        if self.parameters is None:
            outputs = [module(input) for module in self.modules]
        else:
            pairs = zip(self.modules, self.parameters, strict=True)
            outputs = [torch.func.functional_call(*pair, input) for pair in pairs]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)


class Fp32Called(Called):
    """The same, for modules whose weights are fp32 in a 16-bit model."""

    def __call__(self, input: Tensor) -> Tensor:
        return super().__call__(input.float())


class CalledOnBatch(Called):
    """The same, for a module that takes [sequences, length, features], as a mixture of experts."""

    def __call__(self, input: Tensor) -> Tensor:
        output: Any = super().__call__(input[None])
        return (output[0] if isinstance(output, tuple) else output).squeeze(0)  # type: ignore[no-any-return]


def map_tensors(part: Any, function: Callable[[Tensor], Any]) -> Any:
    """The same parts, with each parameter replaced. A ``Called`` has some once it is detached."""
    return _map(part, Tensor, function)


def tensors_of(part: Any) -> list[Tensor]:
    tensors: list[Tensor] = []
    map_tensors(part, tensors.append)
    return tensors


def with_tensors(part: Any, tensors: Iterator[Tensor]) -> Any:
    """The same parts with other parameters, given in the order of ``tensors_of``."""
    return map_tensors(part, lambda _: next(tensors))


def detached(part: Any) -> Any:
    """The same parts with copied modules, unaffected by a later ``eval`` or a new adapter."""

    def detach(called: Called) -> Called:
        # A quantized weight is frozen, and would lose its scales in a copy.
        parameters: Any = [
            {name: each for name, each in module.named_parameters() if type(each) in ORDINARY_TYPES}
            for module in called.modules
        ]
        return type(called)([*map(_replica, called.modules)], parameters)

    return _map(part, Called, detach)


def _map(part: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    if isinstance(part, kind):
        return function(part)
    if isinstance(part, dict):
        return {name: _map(each, kind, function) for name, each in part.items()}
    if isinstance(part, (list, tuple)):
        make = getattr(part, "_make", type(part))
        return make([_map(each, kind, function) for each in part])
    return part


def _replica(module: nn.Module) -> nn.Module:
    """A copy of the module that shares its tensors, but has its own attributes."""
    replica = object.__new__(type(module))
    for name, value in vars(module).items():
        vars(replica)[name] = value.copy() if isinstance(value, (dict, list, set)) else value
    for name, child in module.named_children():
        replica.add_module(name, _replica(child))
    return replica

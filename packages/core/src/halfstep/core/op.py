"""Makes a differentiable op, for eager mode and for torch.compile, out of a backend's functions."""

import dataclasses
import operator
import typing
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from halfstep.core._backend_mode import Backend
from halfstep.core._registered_op import register
from halfstep.core.backends import Backends
from halfstep.core.tensors import in_memory, is_plain, needs_grad
from halfstep.core.torch_private import direct_apply, has_memory, is_transformed, is_transforming

__all__ = ["Tensors", "contiguous", "define_op"]

Operands = TypeVar("Operands", bound=tuple[Any, ...])
Module = TypeVar("Module")
Tensors = Sequence[Tensor | None]

_SCHEMA_TYPES: dict[object, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    int: "SymInt",
    float: "float",
    bool: "bool",
    str: "str",
    list[bool]: "bool[]",
    torch.dtype: "ScalarType",
}


def _forward(backend: Any, operands: Any) -> Any:
    return backend.forward(operands)


def _backward(backend: Any, operands: Any, saved: Tensors, grad: Tensor, wanted: Any) -> Any:
    return backend.backward(operands, saved, in_memory(grad), wanted)


def contiguous(operands: Any) -> Any:
    """A NamedTuple with each of its tensors made contiguous."""
    return operands._make(v.contiguous() if isinstance(v, Tensor) else v for v in operands)


@dataclasses.dataclass(kw_only=True, eq=False)
class Op(Generic[Operands, Module]):
    """An op with one differentiable output. A call with its operands takes one of three routes:

    - in eager mode, an ``autograd.Function`` on the chosen backend;
    - under torch.compile, ``torch.ops.halfstep.<name>``, which the compiler keeps whole;
    - ``composite``, for what neither can serve: double backward, torch.func, tensor subclasses.

    BUILD.md has an example.
    """

    name: str
    # A NamedTuple of checked arguments. It starts with the `differentiable` tensors.
    operands: type[Operands]
    differentiable: int
    backends: Backends[Module]
    # The same op in torch's own differentiable ops.
    composite: Callable[[Operands], Tensor]
    # Uninitialised tensors like those that forward and backward return, for the compiler.
    empty_outputs: Callable[[Operands], Tensors]
    empty_gradients: Callable[[Operands, Sequence[bool]], Tensors]
    saved_count: int = 0  # how many tensors, or Nones, forward returns after the output
    # For the first-use check: all results of a backend, on a small input like these operands.
    probe: Callable[[Module, Operands], Tensors]
    # (backend, operands) -> the output, then the tensors to save for backward.
    forward: Callable[[Any, Operands], Tensors] = _forward
    # (backend, operands, saved, grad, wanted) -> a gradient, or None, for each differentiable one.
    backward: Callable[..., Tensors] = _backward
    # (backend, operands) -> the output alone, where that is quicker than forward.
    infer: Callable[[Any, Operands], Tensor] | None = None
    # Restores the layout that the backends need, which a compiler may have changed.
    laid_out: Callable[[Operands], Operands] = contiguous

    def __post_init__(self) -> None:
        self.schema = {
            name: _SCHEMA_TYPES[hint] for name, hint in typing.get_type_hints(self.operands).items()
        }
        self._tensor_places = self._places("Tensor", "Tensor?")
        self._tensors_of = _getter(self._tensor_places)
        # Kernels are specialised for dtypes, for switches, and for rates that are zero.
        self._dtypes_of = _getter(self._places("ScalarType"))
        self._switches_of = _getter(self._places("bool", "float"))
        self._apply = direct_apply(_autograd_function(self))
        register(self)

    def __call__(self, operands: Operands) -> Tensor:
        if torch.compiler.is_compiling():
            if any(hasattr(v, "__tensor_flatten__") for v in operands if isinstance(v, Tensor)):
                return self.composite(operands)
            outputs = getattr(torch.ops.halfstep, self.name)(*operands)
            return outputs[0] if self.saved_count else outputs  # type: ignore[no-any-return]
        if _needs_composite(self._tensors_of(operands)):
            return self.composite(operands)
        backend, inputs = self.choose(operands), operands[: self.differentiable]
        if needs_grad(*inputs):
            return self._apply(*inputs, operands, backend)
        if (infer := self.infer) is not None:
            return self.backends.run(backend, lambda module: infer(module, operands))
        return self.run_forward(operands, backend)[0]  # type: ignore[no-any-return]

    def choose(self, operands: Operands) -> Backend:
        options = (self.name, *self._dtypes_of(operands), *map(bool, self._switches_of(operands)))
        tensors = self._tensors_of(operands)
        return self.backends.choose(tensors, lambda module: self.probe(module, operands), options)

    def run_forward(self, operands: Operands, backend: Backend | None = None) -> Sequence[Any]:
        """``forward``, outside autograd."""
        backend = backend or self.choose(operands)
        return self.backends.run(backend, lambda module: self.forward(module, operands))

    def run_backward(
        self, operands: Operands, *arguments: Any, backend: Backend | None = None
    ) -> Sequence[Any]:
        """``backward``, given its ``saved``, ``grad`` and ``wanted``."""
        backend = backend or self.choose(operands)
        return self.backends.run(
            backend, lambda module: self.backward(module, operands, *arguments)
        )

    def _places(self, *types: str) -> list[int]:
        return [place for place, kind in enumerate(self.schema.values()) if kind in types]

    def save(self, ctx: Any, operands: Sequence[Any], saved: Tensors) -> None:
        """Tensors must go through autograd, which checks their versions and runs users' hooks."""
        ctx.save_for_backward(*self._tensors_of(operands), *saved)
        ctx.others = others = list(operands)
        for place in self._tensor_places:
            others[place] = None

    def restore(self, ctx: Any) -> tuple[Operands, Tensors]:
        fields, tensors = list(ctx.others), ctx.saved_tensors
        for place, tensor in zip(self._tensor_places, tensors, strict=False):
            fields[place] = tensor
        return self.operands(*fields), tensors[len(self._tensor_places) :]


define_op = Op  # the name to call: making an Op also registers it


def _getter(places: list[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    if len(places) > 1:
        return operator.itemgetter(*places)
    return operator.itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


def _needs_composite(tensors: Tensors) -> bool:
    for tensor in tensors:
        # A tensor may outlive the transform that wrapped it.
        if tensor is not None and (not is_plain(tensor) or is_transformed(tensor)):
            return True
    return is_transforming()


def _autograd_function(op: Op[Any, Any]) -> type[torch.autograd.Function]:
    def forward(ctx: Any, *arguments: Any) -> Any:
        operands, ctx.backend = arguments[-2:]
        output, *saved = op.run_forward(operands, ctx.backend)
        op.save(ctx, operands, saved)
        return output

    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        operands, saved = op.restore(ctx)
        if torch.is_grad_enabled() or not (is_plain(grad) and has_memory(grad)):
            return *_differentiate_composite(op, operands, grad), None, None
        wanted = ctx.needs_input_grad[:-2]
        return *op.run_backward(operands, saved, grad, wanted, backend=ctx.backend), None, None

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type(op.name.title().replace("_", ""), (torch.autograd.Function,), methods)


def _differentiate_composite(op: Op[Any, Any], operands: Any, grad: Tensor) -> Tensors:
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views keep apart inputs that are one tensor, or that were computed from each other.
        views = [None if t is None else t.view_as(t) for t in operands[: op.differentiable]]
        wanted = [view for view in views if view is not None and view.requires_grad]
        output = op.composite(op.operands(*views, *operands[len(views) :]))
        grads = iter(torch.autograd.grad(output, wanted, grad, create_graph=create_graph))
    return [next(grads) if view is not None and view.requires_grad else None for view in views]

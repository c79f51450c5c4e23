"""Makes a differentiable op, for eager mode and for torch.compile, out of a backend's functions."""

import dataclasses
import functools
import typing
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from halfstep.core import torch_private
from halfstep.core._backend_mode import Backend
from halfstep.core.backends import Backends
from halfstep.core.tensors import in_memory, is_plain, needs_grad, tuple_getter
from halfstep.core.torch_private import has_memory, is_transformed, is_transforming

__all__ = [
    "Tensors", "contiguous", "define_op", "empty_like", "gradients_by_autograd", "is_exporting",
    "needs_torch_ops",
]  # fmt: skip

Operands = TypeVar("Operands", bound=tuple[Any, ...])
Tensors = Sequence[Tensor | None]

_LIBRARY = torch.library.Library("halfstep", "FRAGMENT")
# A registered op cannot return None, so it returns an empty tensor of this dtype.
_ABSENT = torch.uint8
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


@torch_private.run_while_tracing
def is_exporting() -> bool:
    """Whether torch.export, an ONNX exporter or the JIT tracer is recording a program.

    The compiler must call this rather than trace it: torch 2.11's would always find it true.
    """
    return torch.compiler.is_exporting() or torch.jit.is_tracing()  # type: ignore[attr-defined,no-untyped-call]


def _backward(backend: Any, operands: Any, saved: Tensors, grad: Tensor, wanted: Any) -> Any:
    return backend.backward(operands, saved, in_memory(grad), wanted)


def empty_like(operands: Any, wanted: Sequence[bool], dtype: torch.dtype | None = None) -> Tensors:
    """For each of the first operands: a contiguous tensor like it, or None if it is not wanted."""
    pairs = zip(operands, wanted, strict=False)
    return [t.new_empty(t.shape, dtype=dtype) if w and t is not None else None for t, w in pairs]


def contiguous(operands: Any) -> Any:
    """A NamedTuple with each of its tensors made contiguous."""
    return operands._make(v.contiguous() if isinstance(v, Tensor) else v for v in operands)


@dataclasses.dataclass(kw_only=True, eq=False)
class Op(Generic[Operands]):
    """An op with one differentiable output. A call with its operands takes one of three routes:

    - in eager mode, an ``autograd.Function`` on the chosen backend;
    - under torch.compile, ``torch.ops.halfstep.<name>``, which the compiler keeps whole;
    - ``composite``, for what neither supports: double backward, torch.func, tensor subclasses,
      and exported programs, which must run where halfstep is not installed.

    BUILD.md has an example.
    """

    name: str
    # A NamedTuple of checked arguments. It starts with the `differentiable` tensors.
    operands: type[Operands]
    differentiable: int
    backends: Backends
    # The same op in torch's own differentiable ops.
    composite: Callable[[Operands], Tensor]
    # For the compiler: uninitialised tensors like those that forward and backward return.
    empty_outputs: Callable[[Operands], Tensors] = lambda operands: empty_like(operands, [True])
    empty_gradients: Callable[[Operands, Sequence[bool]], Tensors] = empty_like
    saved_count: int = 0  # how many tensors, or Nones, forward returns after the output
    # For the first-use check: all results of a backend, on a small input like these operands.
    probe: Callable[[Any, Operands], Tensors]
    # The next four are a backend's function by name, or a function that takes the backend first.
    # (operands) -> the output, then the tensors to save for backward.
    forward: str | Callable[..., Tensors] = "forward"
    # (operands, saved, grad, wanted) -> a gradient, or None, for each differentiable operand.
    backward: str | Callable[..., Tensors] = _backward
    # For calls that need no backward: a forward that may skip what it would save.
    infer: str | Callable[..., Tensors] | None = None
    # For eager mode: a forward that may save other tensors than `empty_outputs` describes.
    eager_forward: str | Callable[..., Tensors] | None = None
    # Restores the layout that the backends need, which a compiler may have changed.
    laid_out: Callable[[Operands], Operands] = contiguous

    def __post_init__(self) -> None:
        hints = typing.get_type_hints(self.operands)
        self.schema = {name: _SCHEMA_TYPES[hint] for name, hint in hints.items()}
        tensors = self._places("Tensor", "Tensor?")
        others = [place for place in range(len(hints)) if place not in tensors]
        self._tensors_of, self._others_of = tuple_getter(tensors), tuple_getter(others)
        self._in_order = tuple_getter(list(map([*tensors, *others].index, range(len(hints)))))
        self._tensor_count = len(tensors)
        # Kernels are specialised on dtypes, on flags, and on whether a float argument is zero.
        self._dtypes_of = tuple_getter(self._places("ScalarType"))
        self._switches_of = tuple_getter(self._places("bool", "float"))
        self._apply = torch_private.direct_apply(_autograd_function(self))
        _register(self)

    def __call__(self, operands: Operands) -> Tensor:
        if torch.compiler.is_compiling():
            given = [value for value in operands if isinstance(value, Tensor)]
            if is_exporting() or any(hasattr(tensor, "__tensor_flatten__") for tensor in given):
                return self.composite(operands)
            output: Tensor = getattr(torch.ops.halfstep, self.name)(*operands)
            return output[0] if self.saved_count else output
        tensors = self._tensors_of(operands)
        for tensor in tensors:  # a tensor may outlive the transform that wrapped it
            if tensor is not None and (not is_plain(tensor) or is_transformed(tensor)):
                return self.composite(operands)
        if is_transforming():
            return self.composite(operands)
        backend, inputs = self._choose(operands, tensors), tensors[: self.differentiable]
        if needs_grad(*inputs):
            return self._apply(*inputs, operands, backend)
        forward = self.infer or self.forward
        return self.backends.run(backend, forward, operands)[0]  # type: ignore[no-any-return]

    def choose(self, operands: Operands) -> Backend:
        """The backend for operands like these, after its first-use check."""
        return self._choose(operands, self._tensors_of(operands))

    def _choose(self, operands: Operands, tensors: Tensors) -> Backend:
        options = (self.name, self._dtypes_of(operands), *map(bool, self._switches_of(operands)))
        return self.backends.choose(tensors, lambda module: self.probe(module, operands), options)

    def run(self, operands: Operands, *for_backward: Any) -> Any:
        """Run forward outside autograd. Given ``saved, grad, wanted``, run backward."""
        backend = self.choose(operands)
        function = self.backward if for_backward else self.forward
        return self.backends.run(backend, function, operands, *for_backward)

    def _places(self, *types: str) -> list[int]:
        return [place for place, kind in enumerate(self.schema.values()) if kind in types]

    def save(self, ctx: Any, operands: Sequence[Any], saved: Tensors) -> None:
        """Save for backward. Tensors go through autograd, for its version checks and hooks."""
        ctx.save_for_backward(*self._tensors_of(operands), *saved)
        ctx.others = self._others_of(operands)

    def restore(self, ctx: Any) -> tuple[Operands, Tensors]:
        tensors, count = ctx.saved_tensors, self._tensor_count
        return self.operands._make(self._in_order(tensors[:count] + ctx.others)), tensors[count:]  # type: ignore[attr-defined]


define_op = Op  # the name to call: making an Op also registers it


def _autograd_function(op: Op[Any]) -> type[torch.autograd.Function]:
    def forward(ctx: Any, *arguments: Any) -> Any:
        operands, ctx.backend = arguments[-2:]
        outputs = op.backends.run(ctx.backend, op.eager_forward or op.forward, operands)
        op.save(ctx, operands, outputs[1:])
        return outputs[0]

    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        operands, saved = op.restore(ctx)
        if needs_torch_ops(grad):
            return *_differentiate_composite(op, operands, grad), None, None
        wanted = ctx.needs_input_grad[:-2]
        grads = op.backends.run(ctx.backend, op.backward, operands, saved, grad, wanted)
        return *grads, None, None

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type(op.name.title().replace("_", ""), (torch.autograd.Function,), methods)


def needs_torch_ops(grad: Tensor) -> bool:
    """Whether a backward pass is itself being differentiated or batched, which no kernel can do."""
    return torch.is_grad_enabled() or not (is_plain(grad) and has_memory(grad))


def gradients_by_autograd(
    function: Callable[..., Tensor], inputs: Tensors, grad: Tensor
) -> Tensors:
    """Run ``function(*inputs)`` again and backpropagate ``grad``. Supports double backward."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views keep apart inputs that are one tensor, or that were computed from each other.
        views = [None if t is None else t.view_as(t) for t in inputs]
        output = function(*views)
    wanted = [view for view in views if view is not None and view.requires_grad]
    grads = iter(torch.autograd.grad(output, wanted, grad, None, create_graph, allow_unused=True))
    return [next(grads) if view is not None and view.requires_grad else None for view in views]


def _differentiate_composite(op: Op[Any], operands: Any, grad: Tensor) -> Tensors:
    inputs, rest = operands[: op.differentiable], operands[op.differentiable :]
    return gradients_by_autograd(lambda *t: op.composite(op.operands(*t, *rest)), inputs, grad)


def _register(op: Op[Any]) -> None:
    """Register the op and its backward with torch, for torch.compile and saved exports."""
    arguments = ", ".join(f"{kind} {name}" for name, kind in op.schema.items())

    def define(name: str, schema: str, compute: Any, shapes: Any) -> None:
        _LIBRARY.define(name + schema, tags=torch.Tag.pt2_compliant_tag)
        _LIBRARY.impl(name, torch_private.disable_dynamo(compute), "CompositeExplicitAutograd")
        # register_fake would search every loaded module for its caller, and slow the import.
        _LIBRARY.impl(name, shapes, "Meta")

    def forward(run: Callable[[Any], Sequence[Any]], *fields: Any) -> Any:
        outputs = run(op.laid_out(op.operands(*fields)))
        outputs = [outputs[0].new_empty(0, dtype=_ABSENT) if t is None else t for t in outputs]
        return outputs if op.saved_count else outputs[0]

    def backward(saved: Tensors, grad: Tensor, wanted: list[bool], *fields: Any) -> list[Tensor]:
        return _distinct(op.run(op.laid_out(op.operands(*fields)), saved, grad, wanted))

    def backward_shapes(saved: Tensors, grad: Tensor, wanted: list[bool], *fields: Any) -> Any:
        return _distinct(op.empty_gradients(op.laid_out(op.operands(*fields)), wanted))

    def save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        saved = output[1:] if op.saved_count else ()
        ctx.mark_non_differentiable(*saved)
        op.save(ctx, inputs, [None if tensor.dtype == _ABSENT else tensor for tensor in saved])

    def differentiate(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        operands, saved = op.restore(ctx)
        others = [None] * (len(operands) - op.differentiable)
        if torch.is_grad_enabled():  # the backward op has no derivative
            return *_differentiate_composite(op, operands, grad), *others
        wanted = list(ctx.needs_input_grad[: op.differentiable])
        backward_op = getattr(torch.ops.halfstep, f"{op.name}_backward")
        # The empty gradients show which are None, and which operands share one.
        layout = op.empty_gradients(operands, wanted)
        values = backward_op(saved, grad, wanted, *operands)
        by_id = dict(zip(map(id, _distinct(layout)), values, strict=True))
        result = [by_id.get(id(t)) if w else None for t, w in zip(layout, wanted, strict=True)]
        return *result, *others

    returns = ", ".join(["Tensor"] * (1 + op.saved_count))
    compute, shapes = (functools.partial(forward, f) for f in (op.run, op.empty_outputs))
    define(op.name, f"({arguments}) -> ({returns})", compute, shapes)
    schema = f"(Tensor?[] saved, Tensor grad, bool[] wanted_grads, {arguments}) -> Tensor[]"
    define(f"{op.name}_backward", schema, backward, backward_shapes)
    torch.library.register_autograd(
        f"halfstep::{op.name}", differentiate, setup_context=save, lib=_LIBRARY
    )


def _distinct(tensors: Tensors) -> list[Tensor]:
    """Drop None and duplicates: a registered op may not return one tensor twice."""
    return list({id(tensor): tensor for tensor in tensors if tensor is not None}.values())

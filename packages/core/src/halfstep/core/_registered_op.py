"""Registers an Op and its backward with torch, for torch.compile and torch.export."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from halfstep.core.torch_private import disable_dynamo

if TYPE_CHECKING:
    from halfstep.core.op import Op, Tensors

_LIBRARY = torch.library.Library("halfstep", "FRAGMENT")
# A registered op cannot return None, so it returns an empty tensor of this dtype.
_ABSENT = torch.uint8


def register(op: "Op[Any, Any]") -> None:
    arguments = ", ".join(f"{kind} {name}" for name, kind in op.schema.items())

    def define(name: str, schema: str, compute: Any, shapes: Any) -> None:
        _LIBRARY.define(name + schema, tags=torch.Tag.pt2_compliant_tag)
        _LIBRARY.impl(name, disable_dynamo(compute), "CompositeExplicitAutograd")
        # register_fake would search every loaded module for its caller, and slow the import.
        _LIBRARY.impl(name, shapes, "Meta")

    def forward(run: Callable[[Any], Sequence[Any]], *fields: Any) -> Any:
        outputs = run(op.laid_out(op.operands(*fields)))
        outputs = [outputs[0].new_empty(0, dtype=_ABSENT) if t is None else t for t in outputs]
        return outputs if op.saved_count else outputs[0]

    def backward(saved: "Tensors", grad: Tensor, wanted: list[bool], *fields: Any) -> list[Tensor]:
        return _distinct(op.run_backward(op.laid_out(op.operands(*fields)), saved, grad, wanted))

    def backward_shapes(saved: "Tensors", grad: Tensor, wanted: list[bool], *fields: Any) -> Any:
        return _distinct(op.empty_gradients(op.laid_out(op.operands(*fields)), wanted))

    def save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        saved = output[1:] if op.saved_count else ()
        ctx.mark_non_differentiable(*saved)
        op.save(ctx, inputs, [None if tensor.dtype == _ABSENT else tensor for tensor in saved])

    def differentiate(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        operands, saved = op.restore(ctx)
        wanted = list(ctx.needs_input_grad[: op.differentiable])
        backward_op = getattr(torch.ops.halfstep, f"{op.name}_backward")
        # The empty gradients show which are None, and which operands share one.
        layout = op.empty_gradients(operands, wanted)
        values = backward_op(saved, grad, wanted, *operands)
        by_id = dict(zip(map(id, _distinct(layout)), values, strict=True))
        result = [by_id.get(id(t)) if w else None for t, w in zip(layout, wanted, strict=True)]
        return *result, *[None] * (len(operands) - len(result))

    returns = ", ".join(["Tensor"] * (1 + op.saved_count))
    compute, shapes = (functools.partial(forward, f) for f in (op.run_forward, op.empty_outputs))
    define(op.name, f"({arguments}) -> ({returns})", compute, shapes)
    schema = f"(Tensor?[] saved, Tensor grad, bool[] wanted_grads, {arguments}) -> Tensor[]"
    define(f"{op.name}_backward", schema, backward, backward_shapes)
    torch.library.register_autograd(
        f"halfstep::{op.name}", differentiate, setup_context=save, lib=_LIBRARY
    )


def _distinct(tensors: "Tensors") -> list[Tensor]:
    """A registered op may not return one tensor twice."""
    return list({id(tensor): tensor for tensor in tensors if tensor is not None}.values())

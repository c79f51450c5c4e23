"""When, and how, an op steps aside for its spelling in torch's own differentiable ops."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from halfstep.core.tensors import is_plain

_is_transformed = torch._C._functorch.is_functorch_wrapped_tensor


def needs_composite(*tensors: Tensor | None) -> bool:
    """Wrapper subclasses, ``torch.func``, forward AD and the JIT tracer see only torch's ops."""
    if torch.compiler.is_compiling():
        return any(t is not None and hasattr(t, "__tensor_flatten__") for t in tensors)
    for tensor in tensors:
        # A tensor may outlive the transform that wrapped it.
        if tensor is not None and (not is_plain(tensor) or _is_transformed(tensor)):
            return True
    return (
        torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch._C._is_tracing()
    )


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Tensor]:
    """``function.apply`` without its search for what ``needs_composite`` has ruled out."""
    apply: Callable[..., Tensor] = super(torch.autograd.Function, function).apply  # type: ignore[misc]
    return apply


def needs_composite_backward(grad: Tensor) -> bool:
    """Double backward needs a graph; batched gradients and symbolic zeros have no memory."""
    return (
        torch.is_grad_enabled()
        or not is_plain(grad)
        or not torch._C._has_storage(grad)
        or grad._is_zerotensor()
    )


def needs_grad(*tensors: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def differentiate(
    composite: Callable[..., Tensor], inputs: Sequence[Tensor | None], grad: Tensor
) -> list[Tensor | None]:
    """Backpropagate ``grad`` through ``composite(*inputs)``, giving one gradient per input."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views keep apart inputs that are one tensor, or that were computed from each other.
        views = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
        wanted = [view for view in views if view is not None and view.requires_grad]
        grads = iter(
            torch.autograd.grad(composite(*views), wanted, grad, create_graph=create_graph)
        )
    return [next(grads) if view is not None and view.requires_grad else None for view in views]

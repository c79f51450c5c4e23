"""The same values, laid out in memory in the ways that callers hand them over."""

import torch


def _inside(tensor, shape, select):
    # NaN around the values shows a kernel that reads past them.
    filler = float("nan") if tensor.is_floating_point() else 2**40
    return select(tensor.new_full(shape, filler)).copy_(tensor)


LAYOUTS = {
    "offset": lambda t: _inside(t, (t.numel() + 1,), lambda b: b[1:].view(t.shape)),
    "padded": lambda t: _inside(t, (*t.shape[:-1], t.shape[-1] + 3), lambda b: b[..., :-3]),
    "strided": lambda t: _inside(t, (*t.shape[:-1], 2 * t.shape[-1]), lambda b: b[..., ::2]),
    "negated lazily": lambda t: torch._neg_view(-t),
    "transposed": lambda t: t.transpose(0, -1).contiguous().transpose(0, -1),
}


def leaves(*tensors, dtype=None):
    """Fresh leaves that require gradients; with `dtype`, converted copies on the CPU."""
    moved = [t if t is None or dtype is None else t.to("cpu", dtype) for t in tensors]
    return [None if t is None else t.detach().requires_grad_() for t in moved]


def saved_for_backward(run):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        run()
    return saved

"""A likeness of a CUDA graph: the ops and launches of some work, to be run later."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


def pinned(values: Any) -> Any:
    """Aliases that keep today's addresses, even if a tensor's ``.data`` is assigned later."""
    with torch._C.DisableTorchFunction():
        return tree_map_only(torch.Tensor, torch.Tensor.detach, values)


class Recording(TorchDispatchMode):
    """Inside it, no tensor on ``device_type`` is written.

    As in a CUDA graph, a replay reuses the same memory and the same Python numbers.
    """

    under_way: ClassVar["Recording | None"] = None

    def __init__(self, device_type: str) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.steps: list[Callable[[], object]] = []
        self._device_type = device_type

    def __enter__(self) -> "Recording":
        Recording.under_way = self
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, *exception: Any) -> None:
        Recording.under_way = None
        super().__exit__(*exception)  # type: ignore[no-untyped-call]

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        call = functools.partial(op, *args, **kwargs)
        if op.namespace != "aten" or op.is_view or torch.Tag.inplace_view in op.tags:
            return call()
        later = functools.partial(op, *pinned(args), **pinned(kwargs))
        if op._schema.is_mutable:
            if not self._is_on_device(args):
                return call()
            self.steps.append(later)
            return kwargs.get("out", args[0]) if op._schema.returns else None
        result = call()
        outputs = tree_leaves(pinned(result))

        def refill() -> None:
            for old, new in zip(outputs, tree_leaves(later()), strict=True):
                if isinstance(old, torch.Tensor):
                    old.copy_(new)

        if self._is_on_device((args, result)):
            self.steps.append(refill)
        return result

    @torch.no_grad()
    def replay(self) -> None:
        for step in self.steps:
            step()

    def _is_on_device(self, values: object) -> bool:
        tensors = (leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor))
        return any(tensor.device.type == self._device_type for tensor in tensors)

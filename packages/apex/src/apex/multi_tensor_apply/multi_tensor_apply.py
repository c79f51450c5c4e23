"""Calls an ``amp_C`` op with a chunk size."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from torch import Tensor

Result = TypeVar("Result")


class MultiTensorApply:
    available = True

    def __init__(self, chunk_size: int) -> None:
        self.chunk_size = chunk_size

    def __call__(
        self,
        op: Callable[..., Result],
        noop_flag_buffer: Tensor,
        tensor_lists: Sequence[Sequence[Tensor]],
        *args: object,
    ) -> Result:
        return op(self.chunk_size, noop_flag_buffer, tensor_lists, *args)

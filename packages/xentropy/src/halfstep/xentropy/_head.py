"""The three matrix products of a vocabulary's linear layer, outside autograd and autocast."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.core.cpu.cpu_matmul import add_matmul_
from halfstep.core.cuda.alignment import aligned_classes, padded_rows

# A CPU multiplies this many classes at a time for each thread, so that their weights stay in cache.
_CPU_BLOCK_CLASSES = 1024


class Head:
    """The layer on a GPU: rounded to ``dtype``, and padded with zeros to a multiple of 16 bytes."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        width = aligned_classes(weight.shape[0], dtype, weight.device)
        self.weight = padded_rows(weight, width, dtype)
        self.bias = None if bias is None else padded_rows(bias, width, dtype)

    def logits(self, input: Tensor) -> Tensor:
        return F.linear(input, self.weight, self.bias)

    def input_gradient(self, grad: Tensor) -> Tensor:
        """``grad @ weight``, in at least fp32."""
        return _product(grad, self.weight)

    @staticmethod
    def weight_gradient(grad: Tensor, input: Tensor, total: Tensor | None) -> Tensor:
        """``grad.T @ input``, in at least fp32. Given a ``total``, it adds to that in place."""
        if total is None:
            return _product(grad.t(), input)
        if total.dtype == grad.dtype:
            return total.addmm_(grad.t(), input)
        return torch.addmm(total, grad.t(), input, out_dtype=total.dtype, out=total)

    @staticmethod
    def scaled_weight_gradient(grad: Tensor, input: Tensor, factor: Tensor, like: Tensor) -> Tensor:
        """``factor * grad.T @ input``, rounded once, with the shape and dtype of ``like``."""
        product = _product(grad.t(), input)[: like.shape[0]]
        if product.dtype == like.dtype:
            return product.mul_(factor)
        return torch.mul(product, factor, out=like.new_empty(like.shape))


class CpuHead(Head):
    """The layer on a CPU. A 16-bit weight is upcast a block at a time, and never copied whole."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        self.weight, self.bias, self._dtype = weight, bias, dtype

    def logits(self, input: Tensor) -> Tensor:
        logits = input.new_empty(len(input), len(self.weight))
        for block, weight in self._weight_blocks():
            if self.bias is not None:
                logits[:, block] = self.bias[block].to(self._dtype)
            add_matmul_(logits[:, block], input, weight.t(), beta=int(self.bias is not None))
        return logits

    def input_gradient(self, grad: Tensor) -> Tensor:
        total = grad.new_empty(len(grad), self.weight.shape[1])
        for block, weight in self._weight_blocks():
            add_matmul_(total, grad[:, block], weight, beta=int(block.start > 0))
        return total

    @staticmethod
    def weight_gradient(grad: Tensor, input: Tensor, total: Tensor | None) -> Tensor:
        out = input.new_empty(grad.shape[1], input.shape[1]) if total is None else total
        for block in _blocks(len(out)):
            add_matmul_(out[block], grad[:, block].t(), input, beta=int(total is not None))
        return out

    @staticmethod
    def scaled_weight_gradient(grad: Tensor, input: Tensor, factor: Tensor, like: Tensor) -> Tensor:
        out, input = like.new_empty(like.shape), input * factor
        for block in _blocks(len(out)):
            part = out[block]
            wide = part if part.dtype == input.dtype else input.new_empty(part.shape)
            part.copy_(add_matmul_(wide, grad[:, block].t(), input, beta=0))
        return out

    def _weight_blocks(self) -> Iterator[tuple[slice, Tensor]]:
        return ((block, self.weight[block].to(self._dtype)) for block in _blocks(len(self.weight)))


class Bf16CpuHead(CpuHead):
    """The layer on a CPU's bf16 instructions, where torch rounds each product's result to bf16."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__(weight.to(dtype), bias, dtype)

    def input_gradient(self, grad: Tensor) -> Tensor:
        """In one product: blocks would be rounded before their sums cancel."""
        return torch.mm(grad, self.weight).float()

    @staticmethod
    def weight_gradient(grad: Tensor, input: Tensor, total: Tensor | None) -> Tensor:
        shape = grad.shape[1], input.shape[1]
        out = input.new_empty(shape, dtype=torch.float32) if total is None else total
        store = Tensor.copy_ if total is None else Tensor.add_
        for block in _blocks(len(out)):
            store(out[block], torch.mm(grad[:, block].t(), input))
        return out

    @staticmethod
    def scaled_weight_gradient(grad: Tensor, input: Tensor, factor: Tensor, like: Tensor) -> Tensor:
        out = like.new_empty(like.shape)
        for block in _blocks(len(out)):
            torch.mul(torch.mm(grad[:, block].t(), input).float(), factor, out=out[block])
        return out


def head_for(input: Tensor) -> type[Head]:
    """The class for this device and dtype. fp16 products are never a CPU's."""
    if not input.is_cpu or input.dtype == torch.float16:
        return Head
    return Bf16CpuHead if input.dtype == torch.bfloat16 else CpuHead


def _product(left: Tensor, right: Tensor) -> Tensor:
    if left.itemsize > 2:
        return torch.mm(left, right)
    return torch.mm(left, right, out_dtype=torch.float32)


def _blocks(classes: int) -> list[slice]:
    size = _CPU_BLOCK_CLASSES * torch.get_num_threads()
    return [slice(start, start + size) for start in range(0, classes, size)]

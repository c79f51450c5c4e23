"""Attention on halfstep's own kernels: any length on a CPU, and few keys on a GPU."""

from torch import Tensor

from halfstep.core.tensors import sum_dtype
from halfstep.models.layers.attention.route import Gradients, Route, Saved, Settings
from halfstep.models.layers.packing import Packing
from halfstep.models.ops.attention import ATTENTION, AttentionOperands, BoundKernels, bind_kernels


class KernelRoute(Route):
    def __init__(self, kernels: BoundKernels, like: AttentionOperands) -> None:
        self._kernels, self._like = kernels, like

    @staticmethod
    def bind(like: Tensor, packing: Packing, settings: Settings) -> "KernelRoute | None":
        seed = packing.spans[0, :1] if settings.p else None  # any int64 on the device
        operands = settings.operands(like, packing, seed, _context_like(like, packing, settings))
        kernels = bind_kernels(operands)
        return None if kernels is None else KernelRoute(kernels, operands)

    def forward(self, qkv: Tensor, seed: Tensor | None, *context: Tensor) -> tuple[Tensor, Saved]:
        like = self._like.context
        if like is not None and (context[0].shape != like.shape or context[0].dtype != like.dtype):
            raise ValueError(  # the kernels would read past its end
                f"attention's context must be {list(like.shape)} in {like.dtype}, "
                f"got {list(context[0].shape)} in {context[0].dtype}"
            )
        output, log_sums = self._kernels.forward(qkv, seed, *context)
        return output, (qkv, log_sums, *context)

    def backward(
        self, saved: Saved, seed: Tensor | None, grad: Tensor, wants_output: bool
    ) -> Gradients:
        qkv, log_sums, *context = saved
        if not context:
            return self._kernels.backward(qkv, seed, log_sums, grad)[0], None
        grads = self._kernels.backward(qkv, seed, log_sums, grad, saved[2], saved[2].requires_grad)
        return grads[0], None, grads[1]

    def replay(self, qkv: Tensor, saved: Saved, seed: Tensor | None, *context: Tensor) -> Tensor:
        given = context[0] if context else None
        return ATTENTION(self._like._replace(qkv=qkv, context=given, seed=seed))


def _context_like(like: Tensor, packing: Packing, settings: Settings) -> Tensor | None:
    """A tensor with the context's shape and dtype, and one element of memory."""
    if settings.source:
        return like.new_empty(()).expand(settings.source.rows, 2 * like.shape[1])
    if settings.biased:
        entry = like.new_empty((), dtype=sum_dtype(like))
        return entry.expand(settings.heads, 2 * packing.shape[1] - 1)
    return None

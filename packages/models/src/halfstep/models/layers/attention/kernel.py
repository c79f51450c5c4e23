"""Attention on halfstep's own kernels: any length on a CPU, and short sequences on a GPU."""

from torch import Tensor

from halfstep.models.layers.attention.route import Route, Saved, Settings
from halfstep.models.layers.packing import Packing
from halfstep.models.ops.attention import ATTENTION, AttentionOperands, BoundKernels, bind_kernels


class KernelRoute(Route):
    def __init__(self, kernels: BoundKernels, like: AttentionOperands) -> None:
        self._kernels, self._like = kernels, like

    @staticmethod
    def bind(like: Tensor, packing: Packing, settings: Settings) -> "KernelRoute | None":
        if settings.source or settings.biased:
            return None
        seed = packing.spans[0, :1] if settings.p else None  # any int64 on the device
        operands = settings.operands(like, packing, seed)
        kernels = bind_kernels(operands)
        return None if kernels is None else KernelRoute(kernels, operands)

    def forward(self, qkv: Tensor, seed: Tensor | None, *context: Tensor) -> tuple[Tensor, Saved]:
        output, log_sums = self._kernels.forward(qkv, seed)
        return output, (qkv, log_sums)

    def backward(
        self, saved: Saved, seed: Tensor | None, grad: Tensor, wants_output: bool
    ) -> tuple[Tensor, None]:
        return self._kernels.backward(saved[0], seed, saved[1], grad), None

    def replay(self, qkv: Tensor, saved: Saved, seed: Tensor | None, *context: Tensor) -> Tensor:
        return ATTENTION(self._like._replace(qkv=qkv, seed=seed))

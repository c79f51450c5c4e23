"""torch's SyncBatchNorm, under Apex's signature and on a CPU too."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn


class SyncBatchNorm(nn.SyncBatchNorm):
    """Batch norm with the statistics of all ranks of ``process_group``.

    Args:
        channel_last: the channels are the input's last dimension, not its second.
        fuse_relu: apply ReLU to the output.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        channel_last: bool = False,
        fuse_relu: bool = False,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, process_group)
        self.channel_last, self.fuse_relu = channel_last, fuse_relu

    def forward(self, input: Tensor, z: Tensor | None = None) -> Tensor:
        """``z`` is added to the output, before any ReLU."""
        source = input.movedim(-1, 1) if self.channel_last else input
        if source.is_cpu and self.training and dist.is_available() and dist.is_initialized():
            output = self._train_on_cpu(source)
        else:
            output = super().forward(source)
        output = output.movedim(1, -1) if self.channel_last else output
        output = output if z is None else output + z
        return output.relu() if self.fuse_relu else output

    def _train_on_cpu(self, input: Tensor) -> Tensor:
        """The training forward on a CPU, which torch lacks. float64 avoids cancellation."""
        if input.dim() < 2:
            raise ValueError(f"expected at least 2D input (got {input.dim()}D input)")
        values = input.movedim(1, -1).double()
        rows = values.flatten(0, -2)
        sums = torch.stack(
            [rows.sum(0), rows.square().sum(0), rows.new_full(rows.shape[1:], len(rows))]
        )
        total, squares, counts = _SumOverRanks.apply(sums, self.process_group)  # type: ignore[no-untyped-call]
        if counts[0] < 2:
            raise ValueError("training needs more than one value per channel, over all ranks")
        mean = total / counts
        variance = (squares / counts - mean.square()).clamp(min=0)
        if self.track_running_stats:
            self._track(mean.detach(), variance.detach(), counts[0].item())
        output: Tensor = (values - mean) * (variance + self.eps).rsqrt()
        if self.affine:
            output = output * self.weight + self.bias
        return output.to(input.dtype).movedim(-1, 1)

    def _track(self, mean: Tensor, variance: Tensor, count: float) -> None:
        buffers = dict(self.named_buffers())
        batches = buffers["num_batches_tracked"].add_(1).item()
        weight = 1 / batches if self.momentum is None else self.momentum
        unbiased = variance * (count / (count - 1))
        for name, value in (("running_mean", mean), ("running_var", unbiased)):
            buffers[name].lerp_(value.to(buffers[name].dtype), weight)


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Any) -> Tensor:
        ctx.group, total = group, tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _SumOverRanks.apply(grad, ctx.group), None  # type: ignore[no-untyped-call]


def convert_syncbn_model(
    module: nn.Module, process_group: Any = None, channel_last: bool = False
) -> nn.Module:
    """Return ``module`` with a SyncBatchNorm for each batch norm, holding the same parameters."""
    converted: nn.Module = nn.SyncBatchNorm.convert_sync_batchnorm(module, process_group)
    for layer in converted.modules():
        if isinstance(layer, nn.SyncBatchNorm):
            layer.__class__ = SyncBatchNorm
            vars(layer).update(channel_last=channel_last, fuse_relu=False)
    return converted


def create_syncbn_process_group(group_size: int) -> Any:
    """Split the ranks into groups of ``group_size``, and return this rank's. All ranks call it.

    A size of 0 gives None, which stands for all ranks.
    """
    if group_size == 0:
        return None
    if group_size < 0 or (ranks := dist.get_world_size()) % group_size:
        raise ValueError(f"group_size must divide the number of ranks, got {group_size}")
    groups = [dist.new_group(list(range(i, i + group_size))) for i in range(0, ranks, group_size)]
    return groups[dist.get_rank() // group_size]

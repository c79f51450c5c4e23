"""Shows a run's loss scale, skips and gradient sizes in TensorBoard."""

import atexit
import math
import os
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor

from halfstep.amp.forward.wrapping_order import has_process_group
from halfstep.amp.mixed_precision import MixedPrecision
from halfstep.amp.step.stepper import StepResult
from halfstep.core.chunks import chunk_elements
from halfstep.core.cuda import is_capturing
from halfstep.core.tensors import local_shard

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter

# Histograms have a bin for each power of two that fp32 has.
_LOWEST_EXPONENT, _HIGHEST_EXPONENT = -149, 127
_LOWEST_NORMAL_FP16_EXPONENT = -14


class TensorBoardLogger:
    """Attaches to a MixedPrecision, and logs its steps. Needs the ``tensorboard`` extra.

    For each step: ``amp/loss_scale``, ``amp/skipped_steps`` (a running total) and
    ``amp/grad_norm``. Once in ``every`` steps, for each layer's gradients times the loss scale,
    as fp16 had to hold them: ``gradient_exponents``, a histogram of their base-2 exponents;
    ``gradient_underflow``, the share below fp16's normal range; and ``gradient_zeros``.

    Only those steps wait for the device; the others' figures are held back until then, ``close``
    or the end of the process. Only rank 0 writes.

    Args:
        destination: a folder for the event files, or a ``SummaryWriter`` of your own.

    Example::

        TensorBoardLogger(mp, "runs/bert")
    """

    def __init__(
        self,
        mp: MixedPrecision,
        destination: "str | os.PathLike[str] | SummaryWriter",
        every: int = 100,
    ) -> None:
        if not isinstance(mp, MixedPrecision):
            raise TypeError(f"mp must be a MixedPrecision, got {type(mp).__name__}")
        if not isinstance(every, int) or every < 1:
            raise ValueError(f"every must be a whole number of at least 1, got {every!r}")
        self._owns_writer = isinstance(destination, (str, os.PathLike))
        if not (self._owns_writer or hasattr(destination, "add_histogram_raw")):
            raise TypeError(
                f"destination must be a path or a SummaryWriter, got {type(destination).__name__}"
            )
        self._observers = mp._stepper.observers
        self._every = every
        self._model = weakref.ref(
            mp._stepper.model
        )  # atexit keeps this logger alive, but not the model
        self._held_back: list[tuple[int, StepResult]] = []
        self._skipped_steps = 0
        if not _is_rank_zero():
            return
        if isinstance(destination, (str, os.PathLike)):
            destination = _open_writer(destination)
        self._writer = destination
        self._observers.append(self)
        atexit.register(self.close)

    def close(self) -> None:
        """Write what was held back, and detach. A writer that was passed in stays open."""
        if self in self._observers:
            self._observers.remove(self)
            atexit.unregister(self.close)
            self._write_steps()
            if self._owns_writer:
                self._writer.close()

    def see_gradients(
        self, step: int, gradients: Mapping[Tensor, Tensor], scale: Tensor | None
    ) -> None:
        """``scale`` is the one that backward used, if the gradients no longer hold it."""
        if step % self._every or is_capturing() or (model := self._model()) is None:
            return
        layers: dict[Tensor, str] = {
            param: name.rpartition(".")[0] or name for name, param in model.named_parameters()
        }
        by_layer: dict[str, list[Tensor]] = {}
        for param, grad in gradients.items():
            by_layer.setdefault(layers.get(param, "outside_the_model"), []).append(grad)
        factor = 1.0 if scale is None else scale.item()
        for layer, grads in by_layer.items():
            self._write_layer(step, layer, *_count_exponents(grads, factor))

    def see_result(self, step: int, result: StepResult) -> None:
        if is_capturing():
            return
        self._held_back.append((step, result))
        if step % self._every == 0:
            self._write_steps()

    def _write_steps(self) -> None:
        for step, result in self._held_back:
            self._skipped_steps += int(result.skipped)
            self._writer.add_scalar("amp/loss_scale", result.loss_scale.item(), step)
            self._writer.add_scalar("amp/skipped_steps", self._skipped_steps, step)
            if not result.skipped:
                self._writer.add_scalar("amp/grad_norm", result.grad_norm.item(), step)
        self._held_back = []
        self._writer.flush()

    def _write_layer(
        self, step: int, layer: str, counts: dict[int, int], zeros: int, size: int
    ) -> None:
        if size == 0:
            return
        # What underflowed all the way cannot be told from a true zero.
        small = sum(n for exponent, n in counts.items() if exponent < _LOWEST_NORMAL_FP16_EXPONENT)
        self._writer.add_scalar(f"gradient_underflow/{layer}", (small + zeros) / size, step)
        self._writer.add_scalar(f"gradient_zeros/{layer}", zeros / size, step)
        if not counts:
            return
        exponents = range(min(counts), max(counts) + 1)
        self._writer.add_histogram_raw(
            f"gradient_exponents/{layer}",
            min=exponents.start,
            max=exponents.stop,
            num=sum(counts.values()),
            sum=sum(exponent * n for exponent, n in counts.items()),
            sum_squares=sum(exponent**2 * n for exponent, n in counts.items()),
            bucket_limits=[exponent + 1 for exponent in exponents],
            bucket_counts=[counts.get(exponent, 0) for exponent in exponents],
            global_step=step,
        )


def _is_rank_zero() -> bool:
    if has_process_group():
        return dist.get_rank() == 0
    return os.environ.get("RANK", "0") == "0"  # torchrun sets it before there is a process group


def _open_writer(folder: "str | os.PathLike[str]") -> "SummaryWriter":
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError as error:
        raise ImportError(
            "TensorBoardLogger needs TensorBoard. Add the 'tensorboard' extra: "
            'run pip install ".[tensorboard]" in the halfstep checkout.'
        ) from error
    return SummaryWriter(os.fspath(folder))


def _count_exponents(grads: list[Tensor], factor: float) -> tuple[dict[int, int], int, int]:
    """How many finite values have each exponent, how many are zero, and how many there are."""
    bins = _HIGHEST_EXPONENT - _LOWEST_EXPONENT + 1
    counts = torch.zeros(bins, dtype=torch.int64, device="cpu")
    zeros = size = 0
    for grad in map(local_shard, grads):
        values = (grad.values() if grad.is_sparse else grad).detach().reshape(-1)
        for chunk in values.split(chunk_elements(values.device)):
            sizes = chunk.abs().float() * factor
            size += len(sizes)
            zeros += int((sizes == 0).sum())
            exponents = sizes[(sizes > 0) & (sizes < math.inf)].frexp().exponent - 1
            counts += (exponents - _LOWEST_EXPONENT).bincount(minlength=bins).cpu()
    return (
        {n + _LOWEST_EXPONENT: count for n, count in enumerate(counts.tolist()) if count},
        zeros,
        size,
    )

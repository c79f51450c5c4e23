"""Ways to get from scaled 16-bit gradients to new 16-bit weights, with clipping."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from halfstep.amp import LossScaler, MixedPrecision
from tools.benchmark.case import Case, Contender, Setup

LR, DECAY, SCALE = 1e-2, 0.01, 1024.0
Shapes = Sequence[tuple[int, ...]]


class O2Step(NamedTuple):
    setup: Setup
    shapes: Shapes

    def case(self, name: str, contenders: Any, reference: Any, bytes_each: int) -> Case:
        size, count = size_of(self.shapes)
        return Case(name, size, contenders, reference, count * bytes_each)

    def ours(self, make_optimizer: Any) -> Contender:
        weights, grads = self._tensors()
        model = nn.ParameterList(weights)
        params: list[Tensor] = list(model)
        optimizer = make_optimizer(params, lr=LR, weight_decay=DECAY)
        level = "O0" if self.setup.dtype == torch.float32 else "O2"
        dtype = torch.float16 if level == "O0" else self.setup.dtype
        scaler, loss = LossScaler(SCALE, min_scale=SCALE, max_scale=SCALE), params[0].new_ones(())
        mp = MixedPrecision(
            model, optimizer, level, dtype=dtype, loss_scale=scaler, max_grad_norm=1
        )

        def step() -> None:
            scaler.scale(loss)  # so that the step takes these gradients for scaled ones
            for param, grad in zip(params, grads, strict=True):
                param.grad = grad.detach()
            mp.step()

        return stepping(step, params, lambda: [*grads, *_state_of(optimizer)])

    def unfused(self, make_optimizer: Any) -> Contender:
        params, grads = self._tensors()
        masters = [param.to(torch.float32, copy=True) for param in params]
        wide = [torch.empty_like(master) for master in masters]
        for master, grad in zip(masters, wide, strict=True):
            master.grad = grad
        optimizer = make_optimizer(masters, lr=LR, weight_decay=DECAY)
        inverse = torch.tensor(1 / SCALE, device=self.setup.device)
        optimizer.found_inf = torch.zeros_like(inverse)

        def step() -> None:
            torch._foreach_copy_(wide, grads)
            torch._amp_foreach_non_finite_check_and_unscale_(wide, optimizer.found_inf, inverse)
            nn.utils.clip_grad_norm_(masters, 1.0, foreach=True)
            optimizer.step()
            torch._foreach_copy_(params, masters)

        return stepping(step, params, lambda: [*grads, *masters, *wide, *_state_of(optimizer)])

    def without_masters(self, make_optimizer: Any) -> Contender:
        """For bf16, which needs no loss scale. Small updates round away."""
        params, grads = self._tensors()
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad.div_(SCALE)
        optimizer = make_optimizer(params, lr=LR, weight_decay=DECAY)

        def step() -> None:
            nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
            optimizer.step()

        return stepping(step, params, lambda: [*grads, *_state_of(optimizer)])

    def compiled(self, formula: Callable[..., None], states: int) -> Contender:
        """One graph for Inductor to fuse. It has no skip on overflow, which only favours it."""
        params, grads = self._tensors()
        masters = [param.to(torch.float32, copy=True) for param in params]
        state = [[torch.zeros_like(master) for _ in range(states)] for master in masters]
        count = torch.zeros((), device=self.setup.device)

        @torch.compile(fullgraph=True)
        def step() -> None:
            norm = torch.stack([grad.float().square().sum() for grad in grads]).sum().sqrt() / SCALE
            factor = (1 / (norm + 1e-6)).clamp(max=1) / SCALE
            count.add_(1)
            for param, grad, master, own in zip(params, grads, masters, state, strict=True):
                formula(master, grad.float() * factor, count, *own)
                param.copy_(master)

        return stepping(step, params, lambda: [*grads, *masters, *(t for s in state for t in s)])

    def _tensors(self) -> tuple[list[Tensor], list[Tensor]]:
        weights = tensors_of(self.setup, self.shapes, 0, 0.02)
        return weights, tensors_of(self.setup, self.shapes, 10**6, 0.01 * SCALE)


def tensors_of(setup: Setup, shapes: Shapes, seed: int, scale: float) -> list[Tensor]:
    return [setup.randn(*shape, seed=seed + i, scale=scale) for i, shape in enumerate(shapes)]


def size_of(shapes: Shapes) -> tuple[str, int]:
    count = sum(torch.Size(shape).numel() for shape in shapes)
    return f"{count / 1e6:.0f} M parameters", count


def stepping(
    step: Callable[[], object],
    params: Sequence[Tensor],
    others: Callable[[], list[Tensor]] | None = None,
) -> Contender:
    """``others`` lists what it holds between steps, beside the weights."""

    def results() -> list[Tensor]:
        step()
        return [params[0].detach().clone(), params[-1].detach().clone()]

    def bytes_each() -> float:
        held = [*params, *(others() if others else ())]
        return _bytes_of(held) / sum(map(Tensor.numel, params))

    return Contender(step, results, bytes_each if others else None)


def _state_of(optimizer: torch.optim.Optimizer) -> Iterator[Tensor]:
    return (v for state in optimizer.state.values() for v in state.values() if torch.is_tensor(v))


def _bytes_of(tensors: Iterable[Any]) -> int:
    """torchao keeps its codes and scales inside tensor subclasses."""
    return sum(
        _bytes_of(getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        if hasattr(tensor, "__tensor_flatten__")
        else tensor.nbytes
        for tensor in tensors
    )

"""The optimizer's step."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from halfstep.amp import MixedPrecision
from halfstep.optimizers import FusedAdam
from tools.benchmark.case import OURS, Case, Contender, Setup
from tools.benchmark.peers import apex_adam

LR, DECAY, SCALE = 1e-2, 0.01, 1024.0
Shapes = Sequence[tuple[int, ...]]
Builder = Callable[[], Contender]


def optimizer_cases(setup: Setup) -> Iterator[Case]:
    shapes = _shapes(setup, setup.pick(1, 8, 48))
    yield _o2_case(setup, shapes)
    yield _adam_case(setup, shapes)


def kernel_cases(setup: Setup) -> Iterator[Case]:
    """Steps on a few large tensors. With BERT's hundreds of tensors, a GPU waits for Python."""
    shapes = [(setup.pick(16, 2048, 4096),) * 2] * 16
    yield _o2_case(setup, shapes)
    yield _adam_case(setup, shapes)


def cases(setup: Setup) -> Iterator[Case]:
    yield from optimizer_cases(setup)
    # The large case is ten times the CPU's usual one. Memory allows that for only one contender.
    large = _o2_case(setup, _shapes(setup, setup.pick(10, 80, 160)))
    first = next(name for name in OURS if not setup.only or name in setup.only)
    yield large._replace(contenders={first: large.contenders[first]}, reference=None)


def _shapes(setup: Setup, layers: int) -> Shapes:
    """The parameters of BERT-base's layers."""
    width = setup.pick(16, 768, 768)
    matrices = [(width, width)] * 4 + [(4 * width, width), (width, 4 * width)]
    return [*matrices, *[(width,)] * 9, (4 * width,)] * layers


def _tensors(setup: Setup, shapes: Shapes, seed: int, scale: float) -> list[Tensor]:
    return [setup.randn(*shape, seed=seed + i, scale=scale) for i, shape in enumerate(shapes)]


def _size(shapes: Shapes) -> tuple[str, int]:
    count = sum(torch.Size(shape).numel() for shape in shapes)
    return f"{count / 1e6:.0f} M parameters", count


def _contender(step: Callable[[], object], params: Sequence[Tensor]) -> Contender:
    def results() -> list[Tensor]:
        step()
        return [params[0].detach().clone(), params[-1].detach().clone()]

    return Contender(step, results)


def _o2_case(setup: Setup, shapes: Shapes) -> Case:
    """From scaled 16-bit gradients to new 16-bit weights, with clipping."""

    def tensors() -> tuple[list[Tensor], list[Tensor]]:
        return _tensors(setup, shapes, 0, 0.02), _tensors(setup, shapes, 10**6, 0.01 * SCALE)

    def ours() -> Contender:
        weights, grads = tensors()
        model = nn.ParameterList(weights)
        params: list[Tensor] = list(model)
        optimizer = FusedAdam(params, lr=LR, weight_decay=DECAY)
        level = "O0" if setup.dtype == torch.float32 else "O2"
        dtype = torch.float16 if level == "O0" else setup.dtype
        mp = MixedPrecision(model, optimizer, level, dtype=dtype, loss_scale=SCALE, max_grad_norm=1)

        def step() -> None:
            for param, grad in zip(params, grads, strict=True):
                param.grad = grad
            mp.step()

        return _contender(step, params)

    def unfused(make_optimizer: Any) -> Contender:
        params, grads = tensors()
        masters = [param.to(torch.float32, copy=True) for param in params]
        wide = [torch.empty_like(master) for master in masters]
        for master, grad in zip(masters, wide, strict=True):
            master.grad = grad
        optimizer = make_optimizer(masters, lr=LR, weight_decay=DECAY)
        inverse = torch.tensor(1 / SCALE, device=setup.device)
        optimizer.found_inf = torch.zeros_like(inverse)

        def step() -> None:
            torch._foreach_copy_(wide, grads)
            torch._amp_foreach_non_finite_check_and_unscale_(wide, optimizer.found_inf, inverse)
            nn.utils.clip_grad_norm_(masters, 1.0, foreach=True)
            optimizer.step()
            torch._foreach_copy_(params, masters)

        return _contender(step, params)

    def compiled() -> Contender:
        params, grads = tensors()
        masters = [param.to(torch.float32, copy=True) for param in params]
        means, squares = ([torch.zeros_like(master) for master in masters] for _ in range(2))
        count = torch.zeros((), device=setup.device)
        step = torch.compile(_o2_formula, fullgraph=True)
        return _contender(lambda: step(params, grads, masters, means, squares, count), params)

    eager = functools.partial(unfused, functools.partial(torch.optim.AdamW, fused=True))
    contenders: dict[str, Builder] = dict.fromkeys(OURS, ours)
    contenders |= {"eager": eager, "compiled": compiled}
    if adam := apex_adam(setup.device):
        contenders["apex"] = functools.partial(unfused, adam)
    size, count = _size(shapes)
    # Gradients are read twice, weights written once, and masters and moments read and written.
    return Case("O2 step", size, contenders, eager, count * (3 * setup.dtype.itemsize + 24))


def _o2_formula(
    params: list[Tensor],
    grads: list[Tensor],
    masters: list[Tensor],
    means: list[Tensor],
    squares: list[Tensor],
    count: Tensor,
) -> None:
    """The same step for Inductor to fuse. It has no skip on overflow, which only favours it."""
    norm = torch.stack([grad.float().square().sum() for grad in grads]).sum().sqrt() / SCALE
    factor = (1 / (norm + 1e-6)).clamp(max=1) / SCALE
    count += 1
    rate, root = LR / (1 - 0.9**count), (1 - 0.999**count).sqrt()
    for param, grad, master, mean, square in zip(
        params, grads, masters, means, squares, strict=True
    ):
        grad = grad.float() * factor
        mean.lerp_(grad, 0.1)
        square.lerp_(grad * grad, 0.001)
        master.mul_(1 - LR * DECAY).sub_(rate * mean / (square.sqrt() / root + 1e-8))
        param.copy_(master)


def _adam_case(setup: Setup, shapes: Shapes) -> Case:
    wide = setup._replace(dtype=torch.float32)

    def build(make_optimizer: Any, compiled: bool = False) -> Contender:
        params = _tensors(wide, shapes, 0, 0.02)
        for param, grad in zip(params, _tensors(wide, shapes, 10**6, 0.01), strict=True):
            param.grad = grad
        optimizer = make_optimizer(params, lr=LR, weight_decay=DECAY)
        return _contender(torch.compile(optimizer.step) if compiled else optimizer.step, params)

    eager = functools.partial(build, functools.partial(torch.optim.AdamW, fused=True))
    contenders: dict[str, Builder] = {name: functools.partial(build, FusedAdam) for name in OURS}
    contenders |= {"eager": eager, "compiled": functools.partial(build, torch.optim.AdamW, True)}
    if adam := apex_adam(setup.device):
        contenders["apex"] = functools.partial(build, adam)
    size, count = _size(shapes)
    return Case("fp32 Adam step", size, contenders, eager, count * 28)

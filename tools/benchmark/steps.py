"""The optimizer's step."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
from torch import Tensor

from halfstep.optimizers import FusedAdam, FusedLAMB, FusedSGD
from tools.benchmark.case import FULL_STATE, OURS, Case, Contender, Setup
from tools.benchmark.o2_step import DECAY, LR, O2Step, Shapes, size_of, stepping, tensors_of
from tools.benchmark.peers import adams_of_8_bits, apex_adam

Builder = Callable[[], Contender]


def optimizer_cases(setup: Setup) -> Iterator[Case]:
    shapes = _shapes(setup, setup.pick(1, 8, 48))
    yield _o2_case(setup, shapes)
    yield _adam_case(setup, shapes)


def kernel_cases(setup: Setup) -> Iterator[Case]:
    """Steps on a few large tensors. With BERT's hundreds of tensors, a GPU waits for Python."""
    shapes = [(setup.pick(64, 2048, 4096),) * 2] * 16
    yield from (make(setup, shapes) for make in (_o2_case, _adam_case, *_OTHER_CASES))


def cases(setup: Setup) -> Iterator[Case]:
    yield from optimizer_cases(setup)
    shapes = _shapes(setup, setup.pick(1, 8, 48))
    yield from (make(setup, shapes) for make in _OTHER_CASES)
    # The large case is ten times the CPU's usual one. Memory allows that for only one contender.
    large = _o2_case(setup, _shapes(setup, setup.pick(10, 80, 160)))
    first = next(name for name in OURS if not setup.only or name in setup.only)
    yield large._replace(contenders={first: large.contenders[first]}, reference=None)


def _shapes(setup: Setup, layers: int) -> Shapes:
    """The parameters of BERT-base's layers."""
    width = setup.pick(32, 768, 768)
    matrices = [(width, width)] * 4 + [(4 * width, width), (width, 4 * width)]
    return [*matrices, *[(width,)] * 9, (4 * width,)] * layers


def _o2_case(setup: Setup, shapes: Shapes) -> Case:
    step = O2Step(setup, shapes)
    eager = functools.partial(step.unfused, functools.partial(torch.optim.AdamW, fused=True))
    contenders: dict[str, Builder] = dict.fromkeys(OURS, functools.partial(step.ours, FusedAdam))
    contenders |= {"eager": eager, "compiled": functools.partial(step.compiled, _adam_formula, 2)}
    if adam := apex_adam(setup.device):
        contenders["apex"] = functools.partial(step.unfused, adam)
    # Gradients are read twice, weights written once, and masters and moments read and written.
    return step.case("O2 step", contenders, eager, 3 * setup.dtype.itemsize + 24)


def _adam_formula(master: Tensor, grad: Tensor, count: Tensor, *moments: Tensor) -> None:
    mean, square = moments[0].lerp_(grad, 0.1), moments[1].lerp_(grad * grad, 0.001)
    rate, root = LR / (1 - 0.9**count), (1 - 0.999**count).sqrt()
    master.mul_(1 - LR * DECAY).sub_(rate * mean / (square.sqrt() / root + 1e-8))


def _compact_case(setup: Setup, shapes: Shapes) -> Case:
    """In fp16 the 8-bit peers need fp32 masters. In bf16 their users go without."""
    step = O2Step(setup, shapes)
    ours = functools.partial(step.ours, functools.partial(FusedAdam, compact=True))
    eager = functools.partial(step.unfused, functools.partial(torch.optim.AdamW, fused=True))
    contenders: dict[str, Builder] = dict.fromkeys(OURS, ours)
    contenders |= {FULL_STATE: functools.partial(step.ours, FusedAdam), "eager": eager}
    build = step.unfused if setup.dtype == torch.float16 else step.without_masters
    contenders |= {name: functools.partial(build, kind) for name, kind in adams_of_8_bits().items()}
    # Gradients are read twice; weights, remainders and moments are read and written.
    return step.case("compact O2 step", contenders, eager, 14)


def _sgd_case(setup: Setup, shapes: Shapes) -> Case:
    step = O2Step(setup, shapes)
    ours = functools.partial(step.ours, functools.partial(FusedSGD, momentum=0.9))
    torchs = functools.partial(torch.optim.SGD, momentum=0.9, fused=True)
    eager = functools.partial(step.unfused, torchs)
    contenders: dict[str, Builder] = dict.fromkeys(OURS, ours)
    contenders |= {"eager": eager, "compiled": functools.partial(step.compiled, _sgd_formula, 1)}
    return step.case("SGD at O2", contenders, eager, 3 * setup.dtype.itemsize + 16)


def _sgd_formula(master: Tensor, grad: Tensor, count: Tensor, buffer: Tensor) -> None:
    master.sub_(LR * buffer.mul_(0.9).add_(grad + DECAY * master))


def _lamb_case(setup: Setup, shapes: Shapes) -> Case:
    step = O2Step(setup, shapes)
    eager = functools.partial(step.unfused, _EagerLamb)
    contenders: dict[str, Builder] = dict.fromkeys(OURS, functools.partial(step.ours, FusedLAMB))
    contenders |= {"eager": eager, "compiled": functools.partial(step.compiled, _lamb_formula, 2)}
    # As Adam, and then masters and moments are read again.
    return step.case("LAMB at O2", contenders, eager, 3 * setup.dtype.itemsize + 36)


def _lamb_formula(master: Tensor, grad: Tensor, count: Tensor, *moments: Tensor) -> None:
    mean, square = moments[0].lerp_(grad, 0.1), moments[1].lerp_(grad * grad, 0.001)
    root = square.sqrt().div_((1 - 0.999**count).sqrt()).add_(1e-6)
    update = (mean / (1 - 0.9**count)).div_(root).add_(master, alpha=DECAY)
    master.addcmul_(update, master.norm() / update.norm(), value=-LR)


class _EagerLamb(torch.optim.Optimizer):
    """torch has no LAMB. A tensor at a time keeps temporaries in cache, unlike foreach ops."""

    def __init__(self, params: list[Tensor], **defaults: float) -> None:
        super().__init__(params, defaults)
        self.count = params[0].new_zeros(())
        self.state |= {p: {"m": torch.zeros_like(p), "v": torch.zeros_like(p)} for p in params}

    def step(self, closure: Any = None) -> Any:
        self.count += 1
        for param, state in self.state.items():
            _lamb_formula(param, cast(Tensor, param.grad), self.count, *state.values())


def _adam_case(setup: Setup, shapes: Shapes) -> Case:
    wide = setup._replace(dtype=torch.float32)

    def build(make_optimizer: Any, compiled: bool = False) -> Contender:
        params = tensors_of(wide, shapes, 0, 0.02)
        for param, grad in zip(params, tensors_of(wide, shapes, 10**6, 0.01), strict=True):
            param.grad = grad
        optimizer = make_optimizer(params, lr=LR, weight_decay=DECAY)
        return stepping(torch.compile(optimizer.step) if compiled else optimizer.step, params)

    eager = functools.partial(build, functools.partial(torch.optim.AdamW, fused=True))
    contenders: dict[str, Builder] = {name: functools.partial(build, FusedAdam) for name in OURS}
    contenders |= {"eager": eager, "compiled": functools.partial(build, torch.optim.AdamW, True)}
    if adam := apex_adam(setup.device):
        contenders["apex"] = functools.partial(build, adam)
    size, count = size_of(shapes)
    return Case("fp32 Adam step", size, contenders, eager, count * 28)


_OTHER_CASES = (_compact_case, _sgd_case, _lamb_case)

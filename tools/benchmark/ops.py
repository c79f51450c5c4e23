"""The norms and the losses, forward and backward."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.normalization import dropout_add_layer_norm, layer_norm, rms_norm
from halfstep.xentropy import cross_entropy, linear_cross_entropy
from tools.benchmark.case import OURS, Case, Contender, Setup
from tools.benchmark.peers import gpu_peers

EPS, DROPOUT, SMOOTHING, LOSS_SCALE = 1e-5, 0.1, 0.1, 1024.0
Function = Callable[..., Tensor]


class Op(NamedTuple):
    name: str
    size: str
    ours: Function
    eager: Function
    inputs: Callable[[], list[Tensor]]
    matrix_bytes: int
    passes: tuple[int, int]  # the fewest reads and writes of such a matrix: forward, backward


def layer_norm_op(setup: Setup, rows: int, width: int) -> Op:
    return _norm_op(
        setup,
        ("layer norm", rows, width, 1, 2),
        lambda x, w, b: layer_norm(x, width, w, b, EPS),
        lambda x, w, b: F.layer_norm(x, (width,), w, b, EPS),
    )


def rms_norm_op(setup: Setup, rows: int, width: int) -> Op:
    return _norm_op(
        setup,
        ("RMS norm", rows, width, 1, 1),
        lambda x, w: rms_norm(x, width, w, EPS),
        lambda x, w: F.rms_norm(x, (width,), w, EPS),
    )


def dropout_add_op(setup: Setup, rows: int, width: int) -> Op:
    return _norm_op(
        setup,
        ("dropout + add + norm", rows, width, 2, 2),
        lambda x, r, w, b: dropout_add_layer_norm(x, r, width, w, b, EPS, p=DROPOUT),
        lambda x, r, w, b: F.layer_norm(F.dropout(x, DROPOUT) + r, (width,), w, b, EPS),
    )


def _norm_op(
    setup: Setup, form: tuple[str, int, int, int, int], ours: Function, eager: Function
) -> Op:
    name, rows, width, matrices, vectors = form
    shapes: list[tuple[int, ...]] = [(rows, width)] * matrices
    shapes += [(width,)] * vectors

    def inputs() -> list[Tensor]:
        return [setup.randn(*shape, seed=seed) for seed, shape in enumerate(shapes)]

    size, passes = f"{rows:,} x {width:,}", (matrices + 1, 2 * matrices + 1)
    return Op(name, size, ours, eager, inputs, rows * width * setup.dtype.itemsize, passes)


def cross_entropy_op(setup: Setup, rows: int, classes: int) -> Op:
    return Op(
        "cross-entropy",
        f"{rows:,} x {classes:,}",
        lambda x, t: cross_entropy(x, t, label_smoothing=SMOOTHING),
        lambda x, t: F.cross_entropy(x.float(), t, label_smoothing=SMOOTHING),
        lambda: [setup.randn(rows, classes, seed=0, scale=2), _targets(setup, rows, classes, 0)],
        rows * classes * setup.dtype.itemsize,
        (1, 2),
    )


def linear_op(setup: Setup, rows: int, features: int, classes: int, ignored: float = 0) -> Op:
    def inputs() -> list[Tensor]:
        weight = setup.randn(classes, features, seed=1, scale=0.02)
        return [
            setup.randn(rows, features, seed=0),
            weight,
            _targets(setup, rows, classes, ignored),
        ]

    return Op(
        "linear cross-entropy",
        f"{rows:,} x {features:,} x {classes:,}" + (f", {ignored:.0%} ignored" if ignored else ""),
        linear_cross_entropy,
        lambda x, w, t: F.cross_entropy(F.linear(_operand(x), _operand(w)).float(), t),
        inputs,
        0,
        (0, 0),
    )


def _operand(tensor: Tensor) -> Tensor:
    """A CPU's 16-bit products are many times slower, so a fair peer widens first."""
    return tensor.float() if tensor.is_cpu else tensor


def _targets(setup: Setup, rows: int, classes: int, ignored: float) -> Tensor:
    generator = torch.Generator().manual_seed(2)
    target = torch.randint(classes, (rows,), generator=generator)
    return target.masked_fill(torch.rand(rows, generator=generator) < ignored, -100).to(
        setup.device
    )


def cases(setup: Setup) -> Iterator[Case]:
    """Each op at BERT's size, at an LLM's, and at ten times BERT's."""
    pick = setup.pick
    rows, bert, llm = pick(16, 4096, 32768), pick(40, 768, 768), pick(72, 4096, 4096)
    for make in (layer_norm_op, rms_norm_op, dropout_add_op):
        yield _case(make(setup, rows, bert), setup)
        yield _case(make(setup, rows // 2, llm), setup)
        yield _alone(_case(make(setup, rows * 10, bert), setup))

    rows, words, llm_words = pick(16, 1024, 8192), pick(101, 30522, 30522), pick(203, *[128256] * 2)
    yield _case(cross_entropy_op(setup, rows, words), setup)
    yield _case(cross_entropy_op(setup, rows // 4, llm_words), setup)
    yield _alone(_case(cross_entropy_op(setup, rows * 10, words), setup))

    yield _case(linear_op(setup, rows, bert, words), setup)
    yield _case(linear_op(setup, rows, bert, words, ignored=0.85), setup)
    yield _case(linear_op(setup, pick(8, 256, 8192), llm, pick(203, 32000, 128256)), setup)
    yield _alone(_case(linear_op(setup, rows * 10, bert, words, ignored=0.85), setup))
    # A CPU is too slow to time this size, so only its memory is measured. A GPU timed it above.
    if setup.device.type == "cpu":
        case = _case(linear_op(setup, rows * 8, bert, words), setup)
        contenders = {name: case.contenders[name] for name in (*OURS, "eager")}
        yield case._replace(contenders=contenders, reference=None, timed=False)


def one_way_cases(setup: Setup) -> Iterator[Case]:
    """Forward and backward apart, on inputs far larger than any cache."""
    elements = setup.pick(2**13, 2**24, 2**28)
    first_width, *other_widths = (768,) if setup.quick else (768, 1024, 4096, 8192, 16384)

    def norms(width: int) -> list[Op]:
        makers = (layer_norm_op, rms_norm_op, dropout_add_op)
        return [make(setup, max(2, elements // width), width) for make in makers]

    # Every op comes once before the other widths do, in case time runs out.
    ops = norms(first_width)
    for classes in (30522,) if setup.quick else (30522, 128256):
        ops.append(cross_entropy_op(setup, max(2, 2 * elements // classes), classes))
    ops += [op for width in other_widths for op in norms(width)]
    for op in ops:
        yield _case(op, setup, "forward")
        yield _case(op, setup, "backward")


def _case(op: Op, setup: Setup, way: str = "") -> Case:
    functions: dict[str, Function] = dict.fromkeys(OURS, op.ours) | {"eager": op.eager}
    functions["compiled"] = lambda *tensors: _compiled(op.eager)(*tensors)
    if op.ours is linear_cross_entropy and hasattr(F, "linear_cross_entropy"):
        functions["F.linear_cross_entropy"] = _torch_linear_cross_entropy
    functions |= gpu_peers(op.name, setup.device, EPS, SMOOTHING)
    passes = {"forward": op.passes[0], "backward": op.passes[1], "": sum(op.passes)}[way]
    return Case(
        f"{op.name} {way}".strip(),
        op.size,
        {n: functools.partial(_contender, op, f, setup, way) for n, f in functions.items()},
        functools.partial(_contender, op, op.eager, setup, way, widen=True),
        passes * op.matrix_bytes,
    )


@functools.lru_cache(maxsize=1)
def _compiled(function: Function) -> Function:
    return torch.compile(function, fullgraph=True)


def _torch_linear_cross_entropy(input: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    api: Any = torch.nn  # untyped, because the oldest supported torch lacks this function
    loss: Tensor = api.functional.linear_cross_entropy(
        _operand(input), _operand(weight), target, options=api.LinearCrossEntropyOptions()
    )
    return loss


def _alone(case: Case) -> Case:
    return case._replace(contenders={n: case.contenders[n] for n in OURS}, reference=None)


def _contender(
    op: Op, function: Function, setup: Setup, way: str, widen: bool = False
) -> Contender:
    tensors = [t.float() if widen and t.is_floating_point() else t for t in op.inputs()]
    leaves = [tensor.requires_grad_() for tensor in tensors if tensor.is_floating_point()]
    is_loss = not tensors[-1].is_floating_point()
    upstream = torch.tensor(LOSS_SCALE) if is_loss else setup.randn(*tensors[0].shape, seed=9)
    upstream = upstream.to(setup.device, torch.float32 if is_loss else tensors[0].dtype)

    def both_ways() -> list[Tensor]:
        output = function(*tensors)
        return [output.detach(), *torch.autograd.grad(output, leaves, upstream.to(output.dtype))]

    def results() -> Sequence[Tensor]:
        if not op.name.startswith("dropout"):
            return both_ways()
        # Each contender draws its own dropout mask. With an input of zeros, the mask shows only as
        # zeros in the input's gradient, and those are filled in from the residual's gradient.
        values = tensors[0].detach().clone()
        tensors[0].detach().zero_()
        output, masked, unmasked, *others = both_ways()
        tensors[0].detach().copy_(values)
        return [output, masked.where(masked != 0, unmasked / (1 - DROPOUT)), unmasked, *others]

    forward = functools.cache(lambda: function(*tensors))
    runs = {
        "forward": lambda: function(*tensors),
        "backward": lambda: torch.autograd.grad(forward(), leaves, upstream, retain_graph=True),
        "": both_ways,
    }
    return Contender(runs[way], results)

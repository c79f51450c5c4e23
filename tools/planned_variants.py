"""The variants that the shipped launch plans ask for, found by calling the public ops."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from unittest import mock

import torch
from torch import Tensor, nn

from apex.optimizers import FusedAdagrad
from halfstep import set_backend
from halfstep.amp import LossScaler, MixedPrecision
from halfstep.core import backends
from halfstep.core.cuda._gpu import Gpu, Loaded
from halfstep.core.cuda._kernel import Variant
from halfstep.models.layers.activation import Activation
from halfstep.models.layers.head_norms import HeadNorms
from halfstep.models.layers.norm import Norm
from halfstep.models.layers.residual import AddNorm, PreNorm
from halfstep.models.ops.attention import ATTENTION, AttentionOperands
from halfstep.models.ops.column_sums import column_sums
from halfstep.models.ops.rotary import ROTARY, RotaryOperands
from halfstep.models.ops.rows import take_rows
from halfstep.models.ops.softmax import Scoring, bind_softmax
from halfstep.normalization import dropout_add_layer_norm, layer_norm, rms_norm
from halfstep.optimizers import FusedAdam, FusedLAMB, FusedSGD
from halfstep.xentropy import cross_entropy
from halfstep.xentropy.token_scores import token_scores
from tools.emulator import plug_in

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_WIDTHS = (
    *(128, 768, 1024, 4096),  # common models
    *(6136, 8184, 12280, 16376, 32760, 40000),  # ragged, around where the registers run out
    *(7, 1023, 4095, 8191, 16383, 40001),  # not in whole vectors
)
_VOCABULARIES = (2, 100, 1000, 8000, 30522, 128256)


class RecordingGpu(Gpu):
    """Notes each variant, and compiles and runs none."""

    def __init__(self) -> None:
        self.faults = {}
        self.capability, self.multiprocessors = 90, 132
        self.variants: dict[Variant, None] = {}

    def is_capturing(self) -> bool:
        return False

    def allow_sync(self) -> contextlib.nullcontext[None]:  # type: ignore[override]
        return contextlib.nullcontext()

    def load(self, variant: Variant) -> Loaded:
        self.variants[variant] = None
        return Loaded(0, self.multiprocessors)

    def launch(
        self,
        variant: Variant,
        blocks: int,
        tensors: Sequence[Tensor | None],
        scalars: Sequence[float] = (),
    ) -> None:
        self.load(variant)
        self.on_launch(variant, blocks, tensors)

    def on_launch(self, variant: Variant, blocks: int, tensors: Sequence[Tensor | None]) -> None:
        """Does nothing here. A subclass may count what the launch would have done."""


@contextlib.contextmanager
def recording(gpu: RecordingGpu) -> Iterator[None]:
    """Send every op to ``gpu``. Nothing is computed, so the first-use checks are waved through."""
    previous = set_backend("native")
    try:
        with plug_in(lambda: gpu), mock.patch.object(backends, "_agree", return_value=True):
            yield
    finally:
        set_backend(previous)


def record(*calls: Callable[[], object]) -> list[Variant]:
    """The variants that these calls need, those of the first-use checks included."""
    gpu = RecordingGpu()
    with recording(gpu):
        for call in calls:
            call()
    return list(gpu.variants)


def sweep() -> list[Variant]:
    """Every op, over the dtypes, sizes and options that change its plan."""
    return record(
        _call_norms,
        _call_pre_norms,
        _call_elementwise,
        _call_cross_entropy,
        _call_layers,
        _call_head_norms,
        _call_steps,
        _call_optimizers,
    )


def heaviest(variants: Iterable[Variant]) -> list[Variant]:
    """For each kernel, access width and way to hold a row, the variant likeliest to spill."""

    def pressure(variant: Variant) -> tuple[int, ...]:
        values = variant.constants.values()
        return (
            variant.threads,  # they share the block's registers
            _number(variant, "kSlots"),
            sum(value is True for value in values),
            sum(value.itemsize for value in values if isinstance(value, torch.dtype)),
        )

    def plan(variant: Variant) -> object:
        if "kVector" not in variant.constants:
            return variant  # a kernel that picks its width as it runs has few variants
        held = _number(variant, "kSlots") > 0, _number(variant, "kPreNorm")
        return variant.kernel, variant.constants["kVector"], held

    return list({plan(variant): variant for variant in sorted(variants, key=pressure)}.values())


def _number(variant: Variant, name: str) -> int:
    value = variant.constants.get(name, 0)
    return value if isinstance(value, int) else 0


def _leaf(*shape: int, dtype: torch.dtype) -> Tensor:
    return torch.zeros(shape, dtype=dtype, requires_grad=True)


def _call_norms() -> None:
    # The dtypes of the input, and of the residual and weights. Autocast makes the last pair.
    pairs = [*zip(_DTYPES, _DTYPES, strict=True), (torch.float16, torch.float32)]
    for (dtype, others), width in itertools.product(pairs, _WIDTHS):
        input, residual = _leaf(2, width, dtype=dtype), _leaf(2, width, dtype=others)
        weight, bias = _leaf(width, dtype=others), _leaf(width, dtype=others)
        for output in (
            layer_norm(input, (width,), weight, bias),
            rms_norm(input, (width,), weight),
            dropout_add_layer_norm(input, residual, (width,), weight, bias, p=0.1),
            dropout_add_layer_norm(input, input, (width,), weight, bias, p=0.1),  # a fused layer's
        ):
            output.sum().backward()


def _call_pre_norms() -> None:
    # The dtypes of the products, and of the stream and the weights.
    pairs = [(torch.bfloat16, torch.float32), *zip(_DTYPES[::2], _DTYPES[::2], strict=True)]
    seed = torch.zeros(1, dtype=torch.int64)
    for (dtype, wide), width in itertools.product(pairs, _WIDTHS):
        rows, stream = torch.zeros(2, width, dtype=dtype), torch.zeros(2, width, dtype=wide)
        norm = Norm(stream[0].clone(), stream[0].clone(), 1e-5)
        for branch, p in [(None, 0.0), (rows, 0.0), (rows, 0.1)]:
            bound = PreNorm(p, norm).bind(branch, stream, dtype)
            assert bound is not None and norm.bias is not None
            parameters = norm.weight, norm.bias
            *_, saved = bound.forward(branch, stream, parameters, seed)
            bound.backward(saved, parameters, seed, rows, stream, (True, True))


def _call_elementwise() -> None:
    for dtype, width, p in itertools.product(_DTYPES, (128, 14), (0.0, 0.1)):
        rows = torch.zeros(0, width, dtype=dtype)
        for gated in (False, True):
            Activation("gelu", gated, p).bind(rows, None)
        AddNorm(p, None).bind(rows, rows)
        AddNorm(p, None).bind(rows, rows.float())


def _call_cross_entropy() -> None:
    target = torch.zeros(2, dtype=torch.int64)
    for dtype, classes, padding in itertools.product(_DTYPES, _VOCABULARIES, (0, 1)):
        logits = _leaf(2, classes + padding, dtype=dtype)[:, :classes]
        cross_entropy(logits, target).backward()
        cross_entropy(logits, target, torch.ones(classes), label_smoothing=0.1).backward()
        token_scores(torch.zeros(2, 1, dtype=dtype), torch.zeros(classes, 1, dtype=dtype), target)


def _call_layers() -> None:
    spans, index = torch.tensor([[0, 2, 2]]), torch.arange(2)
    for dtype, head_size in itertools.product(_DTYPES, (64, 128, 7)):
        input = _leaf(2, 3 * head_size, dtype=dtype)
        qkv = take_rows(input, index, index)
        plain = AttentionOperands(qkv, None, spans, None, 1, 2, 0.0, 1.0)
        disentangled = plain._replace(
            context=torch.ones(2, 2, 1), positions=index, before=1, after=1, buckets=spans[0] * 0
        )
        (ATTENTION(plain) + ATTENTION(disentangled)).sum().backward()
        table = torch.ones(2, head_size // 2 * 2)
        ROTARY(RotaryOperands(input, table, table, index, 2))
        column_sums(input.detach(), dtype=torch.float32)
    for dtype, buckets in itertools.product(_DTYPES, (None, index[:1])):
        scoring = Scoring(torch.ones(1, 8).bool(), 1, 1, 1.0, 0.0, dtype, 0, buckets, 1)
        softmax, scores = bind_softmax(scoring), torch.ones(1, 8, 8)
        softmax.forward(scores, torch.ones(2, 8, 1), None)
        softmax.backward(scores, torch.ones(2, 8, 1), None, scores)


def _call_head_norms() -> None:
    for dtype, size in itertools.product(_DTYPES, (128, 64, 256, 7)):
        for factors in (torch.float32, dtype):
            norm = Norm(torch.ones(size, dtype=factors), None, 1e-6, centered=False)
            HeadNorms(norm, norm, 2, 1).bind(torch.zeros(0, 4 * size, dtype=dtype))


def _call_steps() -> None:
    options = itertools.product(_DTYPES[:2], ("O1", "O2", "O3"), (FusedAdam, torch.optim.SGD))
    for dtype, level, optimizer in options:
        model = nn.Linear(8, 8)
        mp = MixedPrecision(
            model, optimizer(model.parameters(), lr=1e-3), level, dtype=dtype, max_grad_norm=1.0
        )
        for unscale_first in (False, True):
            mp.backward(model(torch.ones(2, 8)).float().sum())
            if unscale_first:
                mp.unscale_()
            mp.step()
    for dtype, decoupled in itertools.product(_DTYPES, (False, True)):
        parameter = _leaf(8, dtype=dtype)
        parameter.grad = torch.ones_like(parameter)
        FusedAdam([parameter], weight_decay=0.1, adam_w_mode=decoupled).step()
    parameter, scaler = _leaf(8, dtype=torch.float32), LossScaler()
    scaler.scale(parameter.sum()).backward()
    scaler.step(torch.optim.SGD([parameter]))
    scaler.update()


def _call_optimizers() -> None:
    kinds: list[Callable[..., torch.optim.Optimizer]] = [FusedAdagrad, FusedLAMB, FusedSGD]
    kinds += [partial(FusedAdam, compact=True), partial(FusedSGD, momentum=0.9)]
    for optimizer, dtype in itertools.product(kinds, _DTYPES):
        parameter = _leaf(4096, dtype=dtype)
        parameter.grad = torch.ones_like(parameter)
        optimizer([parameter]).step()

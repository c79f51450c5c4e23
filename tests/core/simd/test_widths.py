"""Every kernel at every vector width, and under the sanitizers, against float64."""

import itertools
import re
from functools import partial

import pytest
import torch
from torch import bfloat16, float16, float32

from apex.optimizers import FusedAdagrad
from halfstep.amp.kernels._simd import decide, scaled_norms
from halfstep.amp.step.scale_state import Rules, ScaleState
from halfstep.core.cpu import half_matmul
from halfstep.core.simd._build import SOURCE_ROOT
from halfstep.core.simd._toolchain import WIDTH_FLAGS, vector_width
from halfstep.models.ops.activation import KINDS
from halfstep.normalization import layer_norm
from halfstep.optimizers import FusedLAMB, FusedSGD
from halfstep.optimizers._simd import update
from halfstep.optimizers.adam import Adam
from halfstep.optimizers.formula import Columns, Settings
from halfstep.xentropy import cross_entropy
from tests.core.simd import programs
from tests.core.simd.programs import NATIVE_WIDTHS, as_shipped, portable_avx512, run_on, sanitized
from tests.models import head_norm_cases, low_rank_cases, op_reference, row_reference
from tests.normalization.reference import check_norm
from tests.optimizers.compact import states
from tests.support.backends import use_backend
from tests.support.compare import DTYPES, assert_close
from tests.support.layouts import LAYOUTS
from tests.xentropy.reference import check_cross_entropy, check_scores_of, targets

# Below, at and above one and two vectors of each width.
SIZES = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 65]


def builds():
    extended = pytest.mark.extended  # each takes half a minute to compile
    yield pytest.param(None, id=vector_width())  # the modules that the other tests use too
    for width in WIDTH_FLAGS:
        if width != vector_width() and (width != "avx512" or width in NATIVE_WIDTHS):
            yield pytest.param(partial(as_shipped, width), id=width, marks=extended)
    yield pytest.param(portable_avx512, id="portable_avx512", marks=extended)
    for width in NATIVE_WIDTHS:
        marks = extended if width == vector_width() else pytest.mark.slow
        yield pytest.param(partial(sanitized, width), id=f"asan_ubsan_{width}", marks=marks)
    races = partial(sanitized, vector_width(), "thread")
    yield pytest.param(races, id="tsan", marks=pytest.mark.slow)


@pytest.fixture(params=builds())
def program(request, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    with run_on(request.param()) if request.param else use_backend("simd") as backend:
        yield backend


@pytest.mark.extended
def test_avx512_compiles_on_any_cpu():
    machine_code = programs.compiled(as_shipped("avx512")).read_bytes()
    # vcvtph2ps into a zmm register: EVEX, map 0F38, prefix 66, 512 bits, opcode 13.
    assert re.search(rb"\x62.\x7d\x48\x13", machine_code, re.DOTALL)


def test_the_tests_below_know_every_kernel():
    defined = {
        f"{path.relative_to(SOURCE_ROOT).parts[0]}/{in_kernel or in_formula}"
        for path in SOURCE_ROOT.rglob("*.cpp")
        for in_kernel, in_formula in re.findall(
            r"HALFSTEP_(?:KERNEL\(\w+, (\w+)|(?:\w*FORMULA|MEASURE)\((\w+))", path.read_text()
        )
    }
    assert defined == {
        *("normalization/forward", "normalization/backward", "normalization/weight_grad"),
        *("xentropy/forward", "xentropy/total", "xentropy/backward", "xentropy/scores"),
        *("amp/scaled_norms", "amp/decide", "amp/move_scale", "optimizers/adam"),
        *("optimizers/compact_adam", "optimizers/lamb", "optimizers/gradient_norm"),
        *("optimizers/sgd", "optimizers/momentum_sgd", "optimizers/decayed_adagrad"),
        *("models/attention_forward", "models/attention_backward", "models/rotary"),
        *("models/activation", "models/dropout_add", "models/head_norms"),
        *("models/column_sums", "models/take_rows", "models/product"),
        *("models/low_rank_project", "models/low_rank_add", "models/low_rank_gradient"),
    }


def test_low_rank_products(program):
    for dtype, case in itertools.product(DTYPES, low_rank_cases.CASES):
        low_rank_cases.check_low_rank(program, dtype, *case)


def test_norms(program):
    for width, dtype in itertools.product(SIZES, DTYPES):
        input, (weight, bias) = program.randn(3, width, dtype=dtype), program.randn(2, width)
        check_norm(program, LAYOUTS["offset"](input), weight.to(dtype), bias)
        check_norm(program, input, weight, None, rms=True)
    # Several threads, with several flushes each; then several blocks of sums and of columns.
    for rows, width in [(900, 67), (5, 4096 + 2048 + 3)]:
        input = program.randn(rows, width) + 2000
        check_norm(program, input, *program.randn(2, width, dtype=float16))


def test_dropout_and_residual(program):
    widths = itertools.cycle([*SIZES, 127, 129, 760])
    for dtypes, p in itertools.product(itertools.product(DTYPES, DTYPES), (0.0, 0.1, 0.9)):
        width = next(widths)
        input, residual = (program.randn(5, width, dtype=dtype) for dtype in dtypes)
        check_norm(program, input, None, None, residual=residual, p=p)
    input, residual = program.randn(2, 70, 763, dtype=float16)
    check_norm(program, input, *program.randn(2, 763), residual=residual, p=0.5)


def test_norm_edges(program):
    assert not layer_norm(torch.full((2, 19), 14.0), 19, eps=1e-6).any()

    weight = program.randn(19).requires_grad_()
    layer_norm(torch.empty(3, 0, 19), 19, weight).sum().backward()
    assert torch.equal(weight.grad, torch.zeros(19))

    input = program.randn(3, 19, dtype=float16)
    input[0, 18], input[1, 0] = torch.nan, torch.inf
    assert layer_norm(input, 19).isnan().sum(1).tolist() == [19, 19, 0]
    program.assert_ran("normalization/forward", "normalization/weight_grad")


def test_cross_entropy(program):
    for classes, dtype in itertools.product([*SIZES, 2 * 2048 + 5], DTYPES):
        logits = program.randn(6, classes, dtype=dtype) * 4
        target = torch.tensor([0, classes - 1, -100, classes // 2, 0, classes - 1])
        check_cross_entropy(program, LAYOUTS["padded"](logits), target, reduction="none")
        weight = torch.rand(classes) + 0.5
        check_cross_entropy(program, LAYOUTS["offset"](logits), target, weight, label_smoothing=0.1)
        logits[3, classes // 2] = logits[4, 0] = logits[4, -1] = logits[5, 0] = logits[5, -1] = 30
        check_scores_of(program, logits, target)
    logits = program.randn(50, 1001, dtype=float16)
    check_cross_entropy(program, logits, targets(program, (50,), 1001, 0.3), label_smoothing=0.1)


def test_cross_entropy_edges(program):
    logits, target = program.randn(4, 2100), torch.tensor([2099, 2099, 5, 5])
    logits[0, :2090] = -torch.inf
    logits[1, 2098] = 300
    logits[2] -= 5000
    check_cross_entropy(program, logits, target, reduction="none")

    logits[0, 2095], logits[1, 0], logits[2, 2099] = torch.nan, torch.inf, torch.nan
    losses = cross_entropy(logits, target, reduction="none")
    assert losses.isnan().tolist() == [True, True, True, False]
    assert cross_entropy(logits[:0], target[:0]) == 0
    for stray in (-1, 2100, 2**40):
        with pytest.raises(IndexError, match=str(stray)):
            cross_entropy(logits, torch.tensor([0, 0, 0, stray]))


def test_the_scalars_of_a_step(program):
    norms, scale = program.randn(19), torch.tensor(8.0)
    norm, skipped, _, divisor = decide(norms, None, scale, 0.5)
    assert_close(norm, norms.double().norm())
    assert_close(divisor, (norm.double() + 1e-6) * 16, roundings=3)
    assert not skipped and decide(norms, torch.tensor(torch.nan), None, None)[1]
    state = ScaleState(8.0, Rules(2.0, 0.25, 1, 1.0, 64.0, None))
    for skips, scale in [(False, 16), (True, 4)]:
        assert state.update(torch.tensor(skips), on_kernels=True) == scale
    program.assert_ran("amp/decide", "amp/move_scale")


def test_scaled_norms(program):
    for source_dtype, target_dtype in itertools.product(DTYPES, DTYPES):
        sources = [program.randn(size, dtype=source_dtype) for size in [0, *SIZES, 2**16 + 3]]
        results = [LAYOUTS["offset"](source.to(target_dtype)) for source in sources]
        norms = scaled_norms(sources, results, torch.tensor(0.25))
        exact = [source.double() / 4 for source in sources]
        assert_close(torch.cat(results), torch.cat(exact), terms=0)
        expected = torch.stack([values.norm() for values in exact])
        assert_close(norms, expected, terms=expected)

    huge, broken = torch.full((19,), 1e30), torch.ones(2, 19)
    broken[0, 18], broken[1, 0] = torch.inf, torch.nan
    expected = torch.stack([values.double().norm() for values in (huge, *broken)])
    assert_close(scaled_norms([huge, *broken], [], None), expected)
    program.assert_ran("amp/scaled_norms")


@pytest.mark.parametrize("dtype", [float16, bfloat16])
def test_conversions_are_exact(program, dtype):
    def check(values, dtype):
        converted = torch.empty_like(values, dtype=dtype)
        scaled_norms([values], [converted], None)
        torch.testing.assert_close(converted, values.to(dtype), rtol=0, atol=0, equal_nan=True)

    patterns = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    check(patterns, float32)
    # Every value, every tie between two values, and the fp32 numbers on either side of those.
    bits = patterns.float().view(torch.int32)
    ties = ((patterns.double() + patterns.roll(-1).double()) / 2).float().view(torch.int32)
    overflow = torch.tensor([65520.0, -65520.0]).view(torch.int32)
    exact = torch.cat([bits, ties, overflow])
    check(torch.cat([exact - 1, exact, exact + 1]).view(float32), dtype)
    program.assert_ran("amp/scaled_norms")


def test_adam(program):
    for dtypes in itertools.product(DTYPES, DTYPES, [None, *DTYPES]):
        check_adam(program, SIZES, *dtypes)
    check_adam(program, [0, 2**17 + 3, 5], float32, float16, float16)


def check_adam(program, sizes, weight_dtype, grad_dtype, copy_dtype):
    def column(dtype=float32):
        return [LAYOUTS["offset"](program.randn(size, dtype=dtype)) for size in sizes]

    def joined(tensors):
        return torch.cat(tensors).double()

    weights, grads, means = column(weight_dtype), column(grad_dtype), column()
    squares = [values.abs() + 0.5 for values in column()]
    copies = [weight.to(copy_dtype, copy=True) for weight in weights] if copy_dtype else []
    steps = [torch.tensor(2.0) for _ in sizes]
    w, g, m, v = map(joined, (weights, grads, means, squares))
    if copies:
        copies[-1][-1] = w[-1] = 7.0  # edited from outside, so it overrides its master

    settings = Settings(0.1, grad_scale=4.0, refresh=bool(copies))
    update(
        Columns(weights, grads, [means, squares], copies, steps),
        Adam(0.8, 0.9, 1e-3, 0.2),
        settings,
    )
    m, v = 0.8 * m + 0.2 * g / 4, 0.9 * v + 0.1 * (g / 4) ** 2
    w = w - 0.1 * (m / (1 - 0.8**3) / ((v / (1 - 0.9**3)).sqrt() + 1e-3) + 0.2 * w)
    for actual, expected in [(weights, w), (means, m), (squares, v), *[(copies, w)] * bool(copies)]:
        assert_close(torch.cat(actual), expected)
    assert torch.stack(steps).tolist() == [3] * len(sizes)
    program.assert_ran("optimizers/adam")


def test_compact_adam(program):
    for dtype, size in zip(DTYPES, (4096 + 19, 2**17 + 1, 4096 + 63), strict=True):
        values = program.randn(size) * 10 ** torch.empty(size).uniform_(-7, 0)
        param = torch.nn.Parameter(LAYOUTS["offset"](values.to(dtype)))
        param.grad = LAYOUTS["offset"](values.flip(0).to(dtype))
        states.check_step(states.under_way(program, [param], lr=1e-6))
    program.assert_ran(states.KERNEL)


def test_lamb_and_sgd(program):
    kinds = [FusedLAMB, FusedSGD, partial(FusedSGD, momentum=0.9, nesterov=True)]
    for kind, dtype, masters in itertools.product(kinds, DTYPES, (False, True)):
        sizes = [*SIZES, 2**17 + 3] if masters and dtype == float16 else SIZES
        params = [LAYOUTS["offset"](program.randn(size, dtype=dtype)) for size in sizes]
        twins = [param.double() for param in params]  # which take the PyTorch path
        for param, twin in zip(params, twins, strict=True):
            param.grad = LAYOUTS["offset"](program.randn(len(param), dtype=dtype))
            twin.grad = param.grad.double()
        for each in (params, twins):
            kind(each, lr=0.1, weight_decay=0.1, master_weights=masters).step()
        assert_close(torch.cat(params), torch.cat(twins))
    program.assert_ran("optimizers/lamb", "optimizers/sgd", "optimizers/momentum_sgd")


def test_adagrad(program):
    for dtype in DTYPES:
        params = [LAYOUTS["offset"](program.randn(size, dtype=dtype)) for size in SIZES]
        twins = [param.double() for param in params]
        for param, twin in zip(params, twins, strict=True):
            param.grad = LAYOUTS["offset"](program.randn(len(param), dtype=dtype))
            twin.grad = param.grad.double()
        for each in (params, twins):
            FusedAdagrad(each, 0.1, 0.5, 0.1).step()
        assert_close(torch.cat(params), torch.cat(twins))
    program.assert_ran("optimizers/decayed_adagrad")


def test_attention(program):
    sequences = [(1, 1), (7, 6), (17, 13), (33, 33)]
    for size, dtype in zip((1, 7, 16, 33, 48, 65), itertools.cycle(DTYPES), strict=False):
        op_reference.check_attention(program, sequences, 2, size, dtype, p=0.3 * (size % 2))
    # Several blocks of queries and of keys; then several threads.
    op_reference.check_attention(program, [(131, 70)], 1, 5, float32, p=0.1)
    op_reference.check_attention(program, [(3, 2)] * 30, 3, 41, float16)
    op_reference.check_window(program, [[0] * 9 + [1, 1, 0] * 40], 5, 3, 1, 5, float32, p=0.1)
    masks = [[1] * 107, [0] * 9 + [1, 1, 0] * 7]
    op_reference.check_window(program, masks, 107, 2, 2, 5, float32, p=0.1, biased=True)
    source = [(110, 101), (3, 3)]
    op_reference.check_attention(program, [(5, 5), (70, 70)], 2, 19, float16, 0.1, source=source)
    op_reference.check_grouped(program, [(70, 61), *[(9, 9)] * 11], 6, 2, 21, float16)
    program.assert_ran("models/attention_forward", "models/attention_backward")


def test_head_norms(program):
    for (rows, size), dtype in zip([(2, 3), (3, 16), (100, 37)], DTYPES, strict=True):
        inputs, grad = head_norm_cases.case_of(program, rows, size, dtype)
        expected = head_norm_cases.exact_passes(inputs, grad)
        head_norm_cases.assert_all_close(head_norm_cases.bound_passes(inputs, grad), expected)
    program.assert_ran("models/head_norms")


def test_rotary(program):
    for size, dtype in zip((2, 14, 32, 70), itertools.cycle(DTYPES), strict=False):
        op_reference.check_rotary(program, 5, 2, size, dtype)
    op_reference.check_rotary(program, 300, 3, 40, float16)  # several threads
    program.assert_ran("models/rotary")


def test_activations(program):
    for (rows, width), dtype, kind in zip(
        [*((3, size) for size in SIZES), (64, 515)],
        itertools.cycle(DTYPES),
        itertools.cycle(KINDS),
        strict=False,
    ):
        for gated, p in [(False, 0.0), (True, 0.3)]:
            input = program.randn(rows, width * (1 + gated), dtype=dtype)
            row_reference.check_activation(program, LAYOUTS["offset"](input * 3), kind, gated, p)


def test_residual_sums(program):
    pairs = [*zip(DTYPES, DTYPES, strict=True), (float16, float32), (bfloat16, float32)]
    shapes = [*((3, size) for size in SIZES), (70, 763)]
    for (rows, width), (dtype, wide) in zip(shapes, itertools.cycle(pairs), strict=False):
        branch, stream = (program.randn(rows, width, dtype=each) for each in (dtype, wide))
        norm = row_reference.norm_of(program, width, wide)
        row_reference.check_add(program, branch, stream, 0.3)
        row_reference.check_pre_norm(program, branch, stream, norm, dtype, 0.3)
        row_reference.check_pre_norm(program, None, stream, norm, dtype)


def test_column_sums_and_rows(program):
    for dtype, rows in zip(DTYPES, (0, 17, 70), strict=True):
        first, second = (program.randn(rows, width, dtype=dtype) for width in (19, 515))
        op_reference.check_column_sums(program, first, second)
        op_reference.check_take_rows(program, program.randn(3, 19, dtype=dtype), [2, -1, 0])
    program.assert_ran("models/take_rows")


def test_products(program, monkeypatch):
    monkeypatch.setattr(half_matmul, "has_matrix_hardware", lambda dtype: False)
    shapes = [(1, 1, [1]), (5, 17, [33, 7, 130]), (26, 401, [19]), (390, 3, [9, 8])]
    for shape, dtype in zip(shapes, itertools.cycle([float16, bfloat16]), strict=False):
        op_reference.check_linear(program, *shape, dtype)
        op_reference.check_linear(program, *shape, dtype, float32)
    program.assert_ran("models/product")


def test_products_in_pairs(program, request, monkeypatch):
    """Narrower builds ignore the request. So must the test, if the instructions would trap."""
    build = request.node.callspec.id
    is_real = "avx512" in (vector_width() if build == "tsan" else build) and "portable" not in build
    can_run = not is_real or bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    monkeypatch.setattr(half_matmul, "has_matrix_hardware", lambda dtype: can_run)
    monkeypatch.setattr(half_matmul, "has_bf16_vectors_only", lambda: True)
    # Odd sums, pieces that split a pair, and several blocks of the sum.
    for shape in [(1, 1, [1]), (5, 17, [33, 7, 130]), (26, 803, [19]), (771, 33, [9, 8])]:
        op_reference.check_linear(program, *shape, bfloat16)
        op_reference.check_linear(program, *shape, bfloat16, float32)
    program.assert_ran("models/product")


@pytest.mark.extended
def test_address_sanitizer_reports_a_write_past_the_end():
    with (
        pytest.raises(programs.CrashError, match="heap-buffer-overflow"),
        run_on(sanitized(vector_width())),
    ):
        scaled_norms([torch.ones(33)], [torch.empty(32)], None)


@pytest.mark.extended
def test_undefined_behaviour_sanitizer_reports_a_misaligned_read():
    multiplier = torch.frombuffer(bytearray(5), dtype=float32, offset=1)
    with (
        pytest.raises(programs.CrashError, match="misaligned address"),
        run_on(sanitized(vector_width())),
    ):
        scaled_norms([torch.ones(33)], [], multiplier)


def test_a_missing_tool_is_a_warning_but_fails_in_ci(monkeypatch):
    monkeypatch.setenv("CI", "1")
    with pytest.raises(pytest.fail.Exception, match="apt install its-package"):
        programs.require("no-such-tool", "its-package")
    monkeypatch.delenv("CI")
    with pytest.warns(UserWarning, match="goes untested"), pytest.raises(pytest.skip.Exception):
        programs.require("no-such-tool", "its-package")

import math

import pytest
import torch
from torch import float16, float32

import amp_C
from apex.multi_tensor_apply import multi_tensor_applier
from tests.apex import reference
from tests.apex.models import SHAPES
from tests.apex.reference import exact
from tests.support.compare import assert_close


def tensors(backend, dtype=float32):
    return [backend.randn(*shape, dtype=dtype) for shape in SHAPES]


@pytest.fixture
def flag(backend):
    return torch.zeros(1, dtype=torch.int32, device=backend.device)


@pytest.mark.parametrize(("source", "target"), [(float16, float32), (float32, float16)])
def test_scale(backend, flag, source, target):
    inputs, outputs = tensors(backend, source), tensors(backend, target)
    assert multi_tensor_applier.available
    multi_tensor_applier(amp_C.multi_tensor_scale, flag, [inputs, outputs], 0.3)
    for input, output in zip(inputs, outputs, strict=True):
        assert_close(output, exact(input) * 0.3)
    assert flag.item() == 0
    backend.assert_ran("amp/scaled_norms")


def test_scale_in_place_by_a_tensor(backend, flag):
    whole = backend.randn(6, 10)
    expected = exact(whole)
    expected[:, ::2] /= 4
    grads = [whole[:, ::2]]
    amp_C.multi_tensor_scale(65536, flag, [grads, grads], whole.new_full((1,), 0.25))
    assert torch.equal(exact(whole), expected)
    backend.assert_ran("amp/scaled_norms")


@pytest.mark.parametrize("per_tensor", [False, True])
def test_l2norm(backend, flag, per_tensor):
    inputs = [*tensors(backend), backend.randn(9, dtype=float16) * 10_000, backend.randn(3)]
    total, each = amp_C.multi_tensor_l2norm(65536, flag, [inputs], per_tensor)
    norms = torch.stack([exact(input).norm() for input in inputs])
    assert total.dtype == float32
    assert_close(total, norms.norm()[None])
    assert_close(each, norms if per_tensor else norms[:0], terms=norms if per_tensor else 0)
    assert flag.item() == 0
    backend.assert_ran("amp/scaled_norms")


def test_axpby(backend, flag):
    xs, ys = tensors(backend, float16), tensors(backend)
    expected = [0.3 * exact(x) - 2 * exact(y) for x, y in zip(xs, ys, strict=True)]
    multi_tensor_applier(amp_C.multi_tensor_axpby, flag, [xs, ys, ys], 0.3, -2.0, -1)
    for output, wanted in zip(ys, expected, strict=True):
        assert_close(output, wanted, terms=8)
    assert flag.item() == 0


@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_the_flag_is_set_and_never_cleared(backend, flag, value):
    good, bad, outputs = tensors(backend), tensors(backend), tensors(backend)
    bad[1][-1] = value
    for op, lists, arguments, expected in [
        (amp_C.multi_tensor_scale, [bad, outputs], (0.5,), 1),
        (amp_C.multi_tensor_scale, [bad, outputs], (0.0,), 1),
        (amp_C.multi_tensor_axpby, [bad, good, outputs], (1, 1, 1), 0),
        (amp_C.multi_tensor_axpby, [good, bad, outputs], (1, 1, 0), 0),
        (amp_C.multi_tensor_axpby, [bad, good, outputs], (1, 1, 0), 1),
        (amp_C.multi_tensor_axpby, [good, bad, outputs], (1, 1, 1), 1),
        (amp_C.multi_tensor_axpby, [good, bad, outputs], (1, 1, -1), 1),
        (amp_C.multi_tensor_l2norm, [bad], (False,), 1),
    ]:
        multi_tensor_applier(op, flag.zero_(), lists, *arguments)
        assert flag.item() == expected, (op.__name__, arguments)
    amp_C.multi_tensor_l2norm(65536, flag, [good], False)
    assert flag.item() == 1
    backend.assert_ran("amp/scaled_norms")


@pytest.mark.parametrize("mode", [0, 1])
def test_adam_ignores_the_flag(backend, flag, mode):
    params = tensors(backend)
    moments = [[torch.zeros_like(param) for param in params] for _ in range(2)]
    models = [reference.Adam(p, 0.1, (0.8, 0.9), 1e-3, 0.2, adam_w_mode=mode) for p in params]
    for step in (1, 2, 3):
        grads = tensors(backend)
        arguments = ([grads, params, *moments], 0.1, 0.8, 0.9, 1e-3, step, mode, 1, 0.2)
        multi_tensor_applier(amp_C.multi_tensor_adam, flag.fill_(1), *arguments)
        for model, grad in zip(models, grads, strict=True):
            model.step(grad)
    for model, param, m, v in zip(models, params, *moments, strict=True):
        model.check(param, {"exp_avg": m, "exp_avg_sq": v})
    backend.assert_ran("optimizers/adam")


def test_empty_lists():
    flag = torch.zeros(1, dtype=torch.int32)
    amp_C.multi_tensor_scale(65536, flag, [[], []], 2.0)
    assert amp_C.multi_tensor_l2norm(65536, flag, [[]], True)[0].tolist() == [0]
    assert flag.item() == 0


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        ([], r"must be \[inputs, outputs\]"),
        ([[torch.ones(3)]], "2 inputs, but 1 outputs"),
        ([[torch.ones(3), torch.ones(4)]], r"outputs\[1\] must have shape"),
    ],
)
def test_bad_lists_change_nothing(outputs, message):
    with pytest.raises(ValueError, match=message):
        amp_C.multi_tensor_scale(65536, torch.zeros(1), [[torch.ones(3)] * 2, *outputs], 2.0)
    assert all(tensor.eq(1).all() for column in outputs for tensor in column)

import math

import pytest
import torch
from torch import float16, float32

import amp_C
import apex_C
from apex.multi_tensor_apply import multi_tensor_applier
from tests.apex import reference
from tests.apex.models import tensors, without_syncs
from tests.apex.reference import exact
from tests.support.compare import assert_close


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


def norms_of(inputs):
    each = torch.stack([exact(input).norm() for input in inputs])
    return each.norm().view(1), each


def test_unscale_l2norm_changes_no_input(backend, flag):
    inputs = tensors(backend, float16)
    before, inv_scale = list(map(exact, inputs)), torch.full((1,), 0.3, device=backend.device)
    norms = amp_C.multi_tensor_unscale_l2norm(65536, flag, [inputs], inv_scale, True)
    for actual, expected in zip(norms, norms_of(inputs), strict=True):
        assert_close(actual, expected * exact(inv_scale))
    assert all(map(torch.equal, map(exact, inputs), before)) and flag.item() == 0
    backend.assert_ran("amp/scaled_norms")


@pytest.mark.parametrize("in_place", [False, True])
def test_l2norm_scale_measures_before_it_scales(backend, flag, in_place):
    inputs = tensors(backend)
    outputs = inputs if in_place else tensors(backend, float16)
    before = list(map(exact, inputs))
    norms = amp_C.multi_tensor_l2norm_scale(65536, flag, [inputs, outputs], 0.3, True)
    for actual, expected in zip(norms, norms_of(before), strict=True):
        assert_close(actual, expected)
    for output, input in zip(outputs, before, strict=True):
        assert_close(output, input * 0.3)
    backend.assert_ran("amp/scaled_norms")


def test_l2norm_mp_is_zero_once_the_flag_is_set(backend, flag):
    inputs = tensors(backend)
    assert_close(amp_C.multi_tensor_l2norm_mp(65536, flag, [inputs])[0], norms_of(inputs)[0])
    total, each = amp_C.multi_tensor_l2norm_mp(65536, flag.fill_(1), [inputs], True)
    assert total.tolist() == [0] and each.tolist() == [0, 0, 0]


@pytest.mark.parametrize("shape", [(), (1,)], ids=str)
@pytest.mark.parametrize("start", [1024.0, 2.0**126, 2.0**-126])
def test_update_scale_hysteresis(backend, shape, start):
    """NeMo's scaler gives GradScaler's scalars, beside a tracker and a flag of shape (1,)."""
    scale = torch.full(shape, start, device=backend.device)
    growth = torch.zeros(shape, dtype=torch.int32, device=backend.device)
    patience = torch.full((1,), 3, dtype=torch.int32, device=backend.device)
    expected, good, left = start, 0, 3
    for overflows in [0, 0, 0, 0, 1, 1, 0, 1, 1, 1, 1, 0, 0, 0, 2, 0, 0]:
        found_inf = torch.full((1,), float(overflows), device=backend.device)
        with without_syncs(backend):
            result = amp_C.update_scale_hysteresis(
                scale, growth, patience, found_inf, 3, 0.25, 2, 3
            )
        good, left = (0, left - 1) if overflows else (good + 1, 3)
        if overflows and left <= 0:
            expected = expected / 4 if expected / 4 >= 2.0**-126 else 0
        elif good == 2:
            good, expected = 0, expected * 3 if expected * 3 < 2.0**128 else expected
        assert result is scale
        assert (scale.item(), growth.item(), patience.item()) == (expected, good, left)


def test_update_scale_hysteresis_refuses_a_list_of_flags():
    scale, counter = torch.ones(1), torch.zeros(1, dtype=torch.int32)
    with pytest.raises(ValueError, match="found_inf must have one element"):
        amp_C.update_scale_hysteresis(scale, counter, counter, torch.ones(2), 2.0, 0.5, 1, 1)
    assert (scale.item(), counter.item()) == (1, 0)


def test_flatten_and_unflatten(backend):
    parts = [*tensors(backend), backend.randn(4, 3).T, backend.randn(0, 2)]
    flat = apex_C.flatten(parts)
    assert flat.tolist() == [value for part in parts for value in part.flatten().tolist()]
    views = apex_C.unflatten(flat.neg_(), parts)
    flat.neg_()
    assert all(map(torch.equal, views, parts)) and len(views) == len(parts)
    with pytest.raises(ValueError, match="flat has shape"):
        apex_C.unflatten(flat[1:], parts)

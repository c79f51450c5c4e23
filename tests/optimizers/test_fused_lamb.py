"""FusedLAMB against its formula in float64."""

import copy
import math

import pytest
import torch
from torch import bfloat16, float16, float32, nn

import apex.optimizers
from halfstep.amp import MixedPrecision
from halfstep.optimizers import FusedAdam, FusedLAMB
from tests.amp.models import Weights, exact_gradients
from tests.apex import reference
from tests.optimizers.reference import (
    assert_identical,
    give_gradients,
    make_params,
    snapshot,
    through_a_file,
    wide,
)
from tests.support.compare import DTYPES, assert_close

SHAPES = [(), (3, 0, 5), (3,), (19, 40), (2, 8195)]
OPTIONS = {"lr": 0.1, "betas": (0.8, 0.9), "eps": 1e-3}


def check(optimizer, params, models):
    for param, model in zip(params, models, strict=True):
        if param.numel():
            model.check(optimizer.state[param].get("master", param), optimizer.state[param])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "more",
    [
        {},
        {"adam_w_mode": False},
        {"bias_correction": False, "grad_averaging": False},
        {"use_nvlamb": True, "max_grad_norm": None},
        {"max_grad_norm": 1000.0},
    ],
    ids=str,
)
def test_steps_match_float64(backend, dtype, more):
    """The first group decays and the second does not; both are clipped by one norm."""
    decayed = make_params(backend, [*SHAPES[2:], (), (5,)], dtype)
    decayed[-1].data.zero_()
    others, empty = (make_params(backend, shapes, dtype) for shapes in ([(33,)], SHAPES[1:2]))
    groups = [{"params": decayed + empty}, {"params": others, "weight_decay": 0.0}]
    optimizer = FusedLAMB(groups, **OPTIONS, **more)
    models = [reference.Lamb(param, **OPTIONS, weight_decay=0.01, **more) for param in decayed]
    models += [reference.Lamb(param, **OPTIONS, **more) for param in others]
    for _ in range(3):
        give_gradients(backend, params := decayed + others)
        grads = reference.clipped([param.grad for param in params], more.get("max_grad_norm", 1.0))
        optimizer.step()
        for model, grad in zip(models, grads, strict=True):
            model.step(grad)
    check(optimizer, params, models)
    backend.assert_ran("optimizers/lamb")


def test_many_tensors_and_a_large_one(backend):
    sizes = [2**17 + 77, *(number % 23 + 1 for number in range(500))]
    params = make_params(backend, [(size,) for size in sizes], float16)
    optimizer = FusedLAMB(params, **OPTIONS)
    models = [reference.Lamb(param, **OPTIONS, weight_decay=0.01) for param in params]
    for model, grad in zip(models, reference.clipped([p.grad for p in params], 1.0), strict=True):
        model.step(grad)
    optimizer.step()
    check(optimizer, params, models)


@pytest.mark.parametrize(("own", "amps"), [(1.0, None), (1.0, 0.5), (0.5, 2.0), (None, 0.5)])
@pytest.mark.parametrize("has_hook", [False, True])
def test_under_amp_it_clips_the_true_gradients_by_amps_norm(backend, own, amps, has_hook):
    model = Weights(backend.device, (19, 40), (33,))
    models = [reference.Lamb(param, **OPTIONS, weight_decay=0.01) for param in model]
    optimizer = FusedLAMB(model.parameters(), **OPTIONS, max_grad_norm=own)
    if has_hook:  # which might change the gradients
        optimizer.register_step_pre_hook(lambda *_: None)
    mp = MixedPrecision(model, optimizer, "O2", loss_scale=64.0, max_grad_norm=amps)
    for _ in range(2):
        mp.backward(model(grads := exact_gradients(list(model))))
        mp.step()
        grads = reference.clipped(reference.clipped(grads, amps, 1e-6), own)
        for each, grad in zip(models, grads, strict=True):
            each.step(grad)
    check(optimizer, list(model), models)
    if backend.has_kernels:
        has_measured = any("gradient_norm" in path for path in backend.launches)
        assert has_measured == bool(has_hook and own)


def test_a_gradient_whose_square_overflows_is_clipped(backend):
    (param,) = make_params(backend, [(37,)], bfloat16)
    param.grad *= 1e25
    optimizer = FusedLAMB([param], **OPTIONS)
    model = reference.Lamb(param, **OPTIONS, weight_decay=0.01)
    model.step(*reference.clipped([param.grad], 1.0))
    optimizer.step()
    check(optimizer, [param], [model])


def test_a_mask_counts_in_no_norm(backend):
    (param,) = make_params(backend, [(37,)], float32)
    param.data[::5], param.grad[::5] = -math.inf, 0
    is_finite = param.isfinite().cpu()
    model = reference.Lamb(wide(param)[is_finite], **OPTIONS, weight_decay=0.01)
    model.step(wide(param.grad)[is_finite])
    FusedLAMB([param], **OPTIONS, max_grad_norm=0).step()
    assert param[::5].eq(-math.inf).all()
    assert_close(param.cpu()[is_finite], model.p)


def test_a_finite_mask_whose_square_overflows_spoils_no_weight(backend):
    (param,) = make_params(backend, [(37,)], float32)
    param.data[0], before = torch.finfo(float32).min, wide(param)[1:]
    FusedLAMB([param], **OPTIONS).step()
    assert param[0] < -3e38 and (wide(param)[1:] - before).abs().max() < 0.11


def test_norms_repeat_bit_for_bit_and_on_the_kernels_with_any_threads(backend):
    params = make_params(backend, [(3 * 2**17 + 5,), (700,)], float16)
    results, threads = [], torch.get_num_threads()
    for count in (1, 3) if backend.has_kernels else (threads, threads):
        twins = [nn.Parameter(param.detach().clone()) for param in params]
        for param, twin in zip(params, twins, strict=True):
            twin.grad = param.grad
        optimizer = FusedLAMB(twins, **OPTIONS)
        torch.set_num_threads(count)
        try:
            optimizer.step()
        finally:
            torch.set_num_threads(threads)
        results.append(snapshot(optimizer))
    assert_identical(*results)


@pytest.mark.parametrize("ours_saves", [False, True])
def test_checkpoints_pass_to_and_from_apexs(backend, ours_saves):
    kinds = [FusedLAMB, apex.optimizers.FusedLAMB][:: 1 if ours_saves else -1]
    (param,) = make_params(backend, [(37,)], float32)
    saver = kinds[0]([param], **OPTIONS)
    saver.step()
    loader = kinds[1]([twin := copy.deepcopy(param)])
    loader.load_state_dict(through_a_file(saver.state_dict()))
    param.grad = twin.grad = backend.randn(37)
    saver.step()
    loader.step()
    assert torch.equal(param, twin)
    with pytest.raises(ValueError, match="another optimizer"):
        FusedAdam([twin]).load_state_dict(saver.state_dict())


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"max_grad_norm": -1}, "max_grad_norm"),
        ({"betas": (0.9, 1)}, "betas"),
        ({"eps": -1}, "eps"),
    ],
)
def test_bad_options_are_named(options, text):
    with pytest.raises(ValueError, match=text):
        FusedLAMB([torch.ones(1)], **options)

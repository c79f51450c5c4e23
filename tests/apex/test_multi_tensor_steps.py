"""amp_C's optimizer steps, against their formulas in float64."""

import pytest
import torch
from torch import float16, float32

import amp_C
import fused_adam_cuda
from tests.apex import reference
from tests.apex.models import tensors, without_syncs
from tests.apex.reference import exact
from tests.support.compare import assert_close

CHUNK = 65536
LR, BETAS, EPS, DECAY = 0.1, (0.8, 0.9), 1e-3, 0.2


def zeros(params, dtype=float32):
    return [torch.zeros_like(param, dtype=dtype) for param in params]


def scalar(backend, value, dtype=float32):
    return torch.full((1,), value, dtype=dtype, device=backend.device)


def step_all(models, grads):
    for model, grad in zip(models, grads, strict=True):
        model.step(grad)


def check_all(models, params, *moments):
    for model, param, m, v in zip(models, params, *moments, strict=True):
        model.check(param, {"exp_avg": m, "exp_avg_sq": v})


@pytest.mark.parametrize("has_masters", [False, True])
def test_capturable_adam_skips_unscales_and_counts_on_the_device(backend, flag, has_masters):
    weights = tensors(backend)
    halves, moments = [weight.half() for weight in weights], [zeros(weights), zeros(weights)]
    models = [reference.Adam(weight, LR, BETAS, EPS, DECAY) for weight in weights]
    op = getattr(amp_C, "multi_tensor_adam_capturable" + "_master" * has_masters)
    for step, skips in ((1, 0), (2, 1), (2, 0)):
        grads = tensors(backend, float16 if has_masters else float32)
        true = [exact(grad) / (1 if skips else 4) for grad in grads]
        lists = [grads, halves, *moments, weights] if has_masters else [grads, weights, *moments]
        count = scalar(backend, step, torch.int32)
        options = scalar(backend, LR), *BETAS, EPS, count, 1, 1, DECAY, scalar(backend, 0.25)
        op(CHUNK, flag.fill_(skips), lists, *options)
        step_all(*((), ()) if skips else (models, true))
        for grad, expected in zip(grads, true, strict=True):
            assert_close(grad, expected)
        assert count.item() == step
    check_all(models, weights, *moments)
    assert not has_masters or all(map(torch.equal, halves, [weight.half() for weight in weights]))
    backend.assert_ran("optimizers/adam")


def test_fp16_moments_follow_fp32_ones(backend):
    """OpenNMT-py's Adam has them at O3. In fp16 this second moment is 0, and the step 1e4."""
    weight = backend.randn(40, dtype=float16)
    wide = weight.float()
    moments, model = zeros([weight] * 2, float16), reference.Adam2019(wide, 1e-3)
    for step, size in enumerate((1e-3, 0, 0), 1):
        grad = torch.full_like(weight, size)
        options = 1e-3, 0.9, 0.999, 1e-8, 1.0, step, 1, 1, 0.0
        fused_adam_cuda.adam(wide, torch.tensor([]), *(m.data for m in moments), grad, *options)
        model.step(grad)
    assert_close(wide, model.p)
    assert_close(moments[0], model.m)
    moments[0].zero_()
    fused_adam_cuda.adam(wide, torch.tensor([]), *moments, grad, *options)
    assert_close(wide, model.p)  # the edit was honoured
    backend.assert_ran("optimizers/adam")


@pytest.mark.parametrize("mode", [0, 1])
def test_adagrad(backend, flag, mode):
    params = tensors(backend)
    sums, models = zeros(params), [reference.Adagrad(p, LR, EPS, DECAY, mode) for p in params]
    for _ in range(3):
        grads = tensors(backend)
        amp_C.multi_tensor_adagrad(CHUNK, flag, [grads, params, sums], LR, EPS, mode, DECAY)
        step_all(models, grads)
    for model, param, total in zip(models, params, sums, strict=True):
        assert_close(param, model.p)
        assert_close(total, model.h)
    backend.assert_ran("optimizers/decayed_adagrad")


@pytest.mark.parametrize("has_copies", [False, True])
@pytest.mark.parametrize(
    ("momentum", "dampening", "nesterov", "late"),
    [(0.0, 0.0, False, False), (0.9, 0.3, False, False), (0.9, 0.0, True, True)],
)
def test_sgd(backend, flag, momentum, dampening, nesterov, late, has_copies):
    params = tensors(backend)
    momenta = [torch.full_like(param, torch.nan) for param in params]
    copies = [[param.half() for param in params]] * has_copies
    twins = list(map(exact, params))
    torchs = torch.optim.SGD(twins, LR, momentum, dampening, DECAY * (not late), nesterov)
    for is_first, skips in ((True, 1), (True, 0), (False, 0), (False, 1)):
        grads = tensors(backend, float16)
        options = DECAY, momentum, dampening, LR, nesterov, is_first, late, 0.25
        amp_C.multi_tensor_sgd(
            CHUNK, flag.fill_(skips), [grads, params, momenta, *copies], *options
        )
        for twin, grad in zip(twins, grads, strict=True):
            twin.grad = None if skips else exact(grad) / 4
            twin *= 1 - LR * DECAY * (late and not skips)
        torchs.step()
    for param, twin in zip(params, twins, strict=True):
        assert_close(param, twin, terms=4)
    assert not copies or all(map(torch.equal, copies[0], [param.half() for param in params]))
    backend.assert_ran("optimizers/momentum_sgd" if momentum else "optimizers/sgd")


@pytest.mark.parametrize(
    ("decay", "nvlamb", "max_norm"), [(DECAY, False, 1.0), (0.0, False, 1e4), (0.0, True, 0.0)]
)
@pytest.mark.parametrize("kind", ["whole", "mixed precision", "stages"])
def test_lamb(backend, flag, kind, decay, nvlamb, max_norm):
    params = tensors(backend)
    moments, halves = [zeros(params), zeros(params)], zeros(params, float16)
    models = [reference.Lamb(param, LR, BETAS, EPS, decay, use_nvlamb=nvlamb) for param in params]
    for step in (1, 2, 3):
        grads = tensors(backend)
        step_all(models, reference.clipped(grads, max_norm))
        norm, lists = amp_C.multi_tensor_l2norm(CHUNK, flag, [grads])[0], [grads, params, *moments]
        if kind == "whole":
            options = LR, *BETAS, EPS, step, 1, decay, 1, 1, norm, max_norm, nvlamb
            amp_C.multi_tensor_lamb(CHUNK, flag, lists, *options)
        elif kind == "mixed precision":
            lists = [[grad * 8 for grad in grads], *lists[1:], halves]
            options = scalar(backend, LR), *BETAS, EPS, scalar(backend, step, torch.int32)
            options += 1, decay, 1, 1, norm * 8, scalar(backend, max_norm * 8), nvlamb
            for found_inf in (1.0, 0.0):
                scaling = scalar(backend, found_inf), scalar(backend, 1 / 8)
                amp_C.multi_tensor_lamb_mp(CHUNK, flag, lists, *options, *scaling)
            assert all(map(torch.equal, halves, [param.half() for param in params]))
        else:
            updates, decays = zeros(params), scalar(backend, decay).repeat(len(params))
            options = decays, step - 1, *BETAS, EPS, norm, max_norm
            amp_C.multi_tensor_lamb_stage1_cuda(CHUNK, flag, [*lists, updates], *options)
            norms = [
                amp_C.multi_tensor_l2norm(CHUNK, flag, [t], True)[1] for t in (params, updates)
            ]
            options = *norms, LR, decay, nvlamb
            amp_C.multi_tensor_lamb_stage2_cuda(CHUNK, flag, [params, updates], *options)
    check_all(models, params, *moments)
    backend.assert_ran("optimizers/adam" if kind == "stages" else "optimizers/lamb")


def test_lamb_s_second_stage_always_rescaled_in_its_first_signature():
    flag, params = torch.zeros(1), [torch.ones(2), torch.zeros(2)]
    norms = torch.tensor([6.0, 0.0]), torch.tensor([2.0, 2.0])
    amp_C.multi_tensor_lamb_stage2_cuda(CHUNK, flag, [params, [torch.ones(2)] * 2], *norms, 0.5)
    assert [param.tolist() for param in params] == [[-0.5, -0.5], [-0.5, -0.5]]


@pytest.mark.parametrize("norm_type", [0, 2])
@pytest.mark.parametrize("mode", [0, 1])
def test_novograd(backend, flag, mode, norm_type):
    params = tensors(backend)
    momenta, norms = zeros(params), torch.zeros(len(params), device=backend.device)
    more = {"init_zero": True, "reg_inside_moment": not mode, "norm_type": norm_type}
    models = [reference.NovoGrad(param, LR, BETAS, EPS, DECAY, **more) for param in params]
    for step in (1, 2, 3):
        grads = tensors(backend)
        options = norms, LR, *BETAS, EPS, step, 1, DECAY, 1, mode, norm_type
        with without_syncs(backend):
            amp_C.multi_tensor_novograd(CHUNK, flag, [grads, params, momenta], *options)
        step_all(models, grads)
    for model, param in zip(models, params, strict=True):
        assert_close(param, model.p)
    assert_close(norms, torch.tensor([model.n for model in models], dtype=torch.float64))
    backend.assert_ran("optimizers/momentum_sgd")


def test_a_wrong_number_of_norms_changes_nothing():
    lists = [[torch.ones(3)] for _ in range(3)]
    options = torch.ones(2), LR, *BETAS, EPS, 1, 1, DECAY, 1, 1, 2
    with pytest.raises(ValueError, match=r"grad_norms must have shape \(1,\)"):
        amp_C.multi_tensor_novograd(CHUNK, torch.zeros(1), lists, *options)
    assert all(tensor.eq(1).all() for (tensor,) in lists)

"""MixedPrecision's backward, unscale_ and step, against the same training in float64."""

import copy
import functools
import math

import pytest
import torch
from torch import bfloat16, float16, float32, nn, optim

from halfstep.amp import DivergenceError, LossScaler, MixedPrecision
from halfstep.optimizers import FusedAdam
from tests.amp.models import ADAMS, LEVELS, Net, Run, Weights, exact_gradients
from tests.amp.reference import Twin
from tests.optimizers.reference import assert_identical
from tests.support.compare import assert_close

# So large an eps makes the update depend on the gradients' size, and so on the unscaling.
OPTIONS = {"lr": 0.1, "eps": 0.1, "weight_decay": 0.1}
TORCH_OPTIMIZERS = {
    **{name: getattr(optim, name) for name in ("ASGD", "Adadelta", "Adafactor", "Adagrad", "Adam")},
    **{name: getattr(optim, name) for name in ("Adamax", "NAdam", "RAdam", "RMSprop", "Rprop")},
    "SGD": optim.SGD,
    "SGD with momentum": functools.partial(optim.SGD, momentum=0.9),
    "fused AdamW": functools.partial(optim.AdamW, fused=True),
    "foreach AMSGrad": functools.partial(optim.Adam, amsgrad=True, foreach=True),
}


def setup(backend, level, kind, *, max_grad_norm=None, loss_scale=512.0, **options):
    model = Weights(backend.device, (5, 7), (3,))
    twin = Twin(model, lambda params: optim.AdamW(params, **OPTIONS), max_grad_norm)
    optimizer = kind(model.parameters(), **OPTIONS)
    options.update(max_grad_norm=max_grad_norm, loss_scale=loss_scale)
    return model, optimizer, MixedPrecision(model, optimizer, level, **options), twin


def train(model, mp, twin, steps=1):
    for _ in range(steps):
        grads = exact_gradients(model)
        mp.backward(model(grads))
        mp.step()
        twin.step(grads)


@pytest.mark.parametrize("kind", ADAMS)
@pytest.mark.parametrize("dtype", [float16, bfloat16])
@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("max_grad_norm", [None, 0.5])
def test_accumulated_steps_match_float64(backend, kind, dtype, level, max_grad_norm):
    model, _, mp, twin = setup(backend, level, kind, dtype=dtype, max_grad_norm=max_grad_norm)
    for _ in range(3):
        if level == "O3":  # nothing remembers the digits that rounding drops
            twin.restart_from(model)
        first, second = exact_gradients(model), exact_gradients(model)
        mp.backward(model(first))
        mp.backward(model(second))
        result = mp.step()
        assert_close(result.grad_norm, twin.step(list(map(torch.add, first, second))))
        assert (result.skipped.item(), result.loss_scale.item()) == (False, 512)
        twin.assert_followed_by(model)
        assert all(param.grad is None for param in model)
    assert model[0].dtype == (dtype if level in ("O2", "O3") else float32)
    if level != "O3":
        twin.assert_followed_by(mp.master_params())
    backend.assert_ran("amp/scaled_norms", *["optimizers/adam"] * (kind is FusedAdam))


@pytest.mark.parametrize("name", TORCH_OPTIMIZERS)
@pytest.mark.parametrize("level", ["O1", "O2", "O3"])
def test_any_torch_optimizer_steps_as_in_fp32_and_resumes(backend, name, level):
    def make(model):
        optimizer = TORCH_OPTIMIZERS[name](model.parameters(), lr=0.05)
        return optimizer, MixedPrecision(model, optimizer, level, loss_scale=512.0)

    model = Weights(backend.device, (5, 7), (3,))
    plain = copy.deepcopy(model)
    reference, mp = TORCH_OPTIMIZERS[name](plain.parameters(), lr=0.05), make(model)[1]
    for _ in range(3):
        saved, weights = mp.state_dict(), model.state_dict()
        model = Weights(backend.device, (5, 7), (3,))
        mp = make(model)[1]
        mp.load_state_dict(saved)
        model.load_state_dict(weights)
        if level == "O3":
            plain.load_state_dict(weights)

        grads = exact_gradients(model)
        mp.backward(model(grads))
        mp.step()
        for param, grad in zip(plain, grads, strict=True):
            param.grad = grad
        reference.step()
        assert_identical(list(model), [param.to(model[0].dtype) for param in plain])


@pytest.mark.parametrize("kind", ADAMS)
@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize(
    ("options", "scale_after"),
    [({}, 512), ({"loss_scale": 128}, 128), ({"loss_scale": "dynamic", "dtype": bfloat16}, 1)],
    ids=["dynamic", "static", "bf16"],
)
def test_skipped_step_changes_nothing(backend, kind, level, options, scale_after):
    run = Run(backend.device, level, kind, max_grad_norm=1.0, **options).train([0])
    before = run.state()
    run.mp.backward(run.loss(1))
    run.model.last.bias.grad[-1] = math.nan
    result, after = run.mp.step(), run.state()
    assert result.skipped.item() is True and result.grad_norm.isnan()
    assert result.loss_scale == scale_after
    assert_identical(after["model"], before["model"])
    assert_identical(after["mp"]["optimizer"], before["mp"]["optimizer"])
    run.mp.backward(run.loss(1))
    assert not run.mp.step().skipped


@pytest.mark.parametrize("kind", ADAMS)
def test_divergence_names_the_parameter_and_keeps_the_weights(backend, kind):
    run = Run(backend.device, "O2", kind, loss_scale="dynamic")
    before = run.state()
    with pytest.raises(DivergenceError, match=r"'first.weight' to 'last.bias'.*bfloat16"):
        for _ in range(200):
            run.mp.backward(run.loss(0) * math.nan)
            run.mp.step()
    after = run.state()
    assert (after["mp"]["steps"], after["mp"]["scaler"]["scale"]) == (66, 1)
    assert_identical(after["model"], before["model"])
    assert not torch.equal(run.train([0]).model.last.bias, before["model"]["last.bias"])


@pytest.mark.parametrize("kind", ADAMS)
def test_norm_beyond_fp16_is_finite_and_clips(backend, kind):
    model, _, mp, twin = setup(backend, "O2", kind, max_grad_norm=1.0, loss_scale=4.0)
    grads = [torch.zeros_like(model[0], dtype=float32), None]
    grads[0][0, :4] = 10000  # scaled, 40,000
    mp.backward(model(grads))
    assert mp.step().grad_norm == 20000
    twin.step(grads)
    twin.assert_followed_by(mp.master_params())


@pytest.mark.parametrize("kind", ADAMS)
@pytest.mark.parametrize("level", ["O1", "O2", "O3"])
def test_unscale_then_clip_then_step_divides_once(backend, kind, level):
    model, _, mp, twin = setup(backend, level, kind, loss_scale=2.0**15)
    if level == "O3":
        twin.restart_from(model)
    grads = [grad * 2.0**-25 for grad in exact_gradients(model)]  # unscaled, fp16 would lose them
    mp.backward(model(grads))
    mp.unscale_()
    mp.unscale_()
    assert_identical([master.grad for master in mp.master_params()], grads)
    for master in mp.master_params():
        master.grad.mul_(2.0**25)
    twin.max_grad_norm = 0.5
    nn.utils.clip_grad_norm_(mp.master_params(), 0.5)
    mp.step()
    twin.step([grad * 2.0**25 for grad in grads])
    twin.assert_followed_by(model if level == "O3" else mp.master_params())
    assert all(master.grad is None for master in mp.master_params())


@pytest.mark.parametrize("kind", ADAMS)
def test_clamping_does_not_hide_an_overflow(backend, kind):
    model, _, mp, twin = setup(backend, "O2", kind)
    mp.backward(model([None, 1000.0]))
    mp.unscale_()
    nn.utils.clip_grad_value_(mp.master_params(), 1.0)
    assert mp.step().skipped
    twin.assert_followed_by(mp.master_params())


@pytest.mark.parametrize("kind", ADAMS)
@pytest.mark.parametrize("side", ["model", "master"])
def test_gradient_dropped_after_unscaling_is_not_applied(backend, kind, side):
    model, _, mp, twin = setup(backend, "O2", kind)
    grads = exact_gradients(model)
    mp.backward(model(grads))
    mp.unscale_()
    next(iter(model) if side == "model" else mp.master_params()).grad = None
    assert_close(mp.step().grad_norm, twin.step([None, grads[1]]))
    twin.assert_followed_by(mp.master_params())


@pytest.mark.parametrize("kind", ADAMS)
@pytest.mark.parametrize("unscaled", [False, True])
@pytest.mark.parametrize("through", ["optimizer", "model"])
def test_zero_grad_abandons_a_step(backend, kind, unscaled, through):
    model, optimizer, mp, twin = setup(backend, "O2", kind)
    mp.backward(model([1.0, math.nan]))
    if unscaled:
        mp.unscale_()
    (optimizer if through == "optimizer" else model).zero_grad()
    train(model, mp, twin)
    twin.assert_followed_by(mp.master_params())


def test_fp16_loss_backs_off_and_training_goes_on(backend):
    run = Run(backend.device, loss_scale="dynamic")
    losses, skips = [], []
    for _ in range(20):
        losses.append(run.loss(0).half())
        run.mp.backward(losses[-1])
        skips.append(run.mp.step().skipped.item())
    assert skips[0] and not any(skips[5:])
    assert losses[-1] < losses[0] / 2


@pytest.mark.parametrize("kind", ADAMS)
@pytest.mark.parametrize("steps_before", [0, 2])
def test_added_frozen_and_unused_parameters(backend, kind, steps_before):
    model = Weights(backend.device, (4,), (4,), (4,), (4,))
    used, unused, frozen, added = model
    frozen.requires_grad_(False)
    optimizer = kind([used, unused, frozen], **OPTIONS)
    twin = Twin(model, lambda params: optim.AdamW(params, **OPTIONS))
    mp = MixedPrecision(model, optimizer, "O2", loss_scale=512.0)

    def step(*active):
        grads = [g if on else None for g, on in zip(exact_gradients(model), active, strict=True)]
        mp.backward(model(grads))
        mp.step()
        twin.step(grads)

    for _ in range(steps_before):
        step(True, False, False, False)
    frozen.requires_grad_()
    mp.backward(model([None, None, None, 0.0]))  # also between backward and step
    optimizer.add_param_group({"params": [added]})
    step(True, False, True, True)
    step(True, False, True, True)
    twin.assert_followed_by(mp.master_params())
    twin.assert_followed_by(model)


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("kind", [optim.SGD, optim.SparseAdam])
def test_sparse_embeddings(backend, level, kind):
    model = nn.Embedding(9, 4, sparse=True).to(backend.device)
    plain = copy.deepcopy(model).cpu().double()
    reference = kind(plain.parameters(), 0.1)
    mp = MixedPrecision(model, kind(model.parameters(), 0.1), level, loss_scale=64, max_grad_norm=2)
    indices = torch.tensor([1, 5, 1])
    for factor in (1, math.inf, 1):
        mp.load_state_dict(mp.state_dict())
        mp.backward(model(indices.to(backend.device)).float().sum() * factor)
        result = mp.step()
        assert result.skipped == (factor != 1)
        if factor == 1:
            reference.zero_grad()
            (plain(indices).sum() * 2 / (20**0.5 + 1e-6)).backward()
            reference.step()
            assert result.grad_norm.item() == pytest.approx(20**0.5)
    assert_close(next(mp.master_params()), plain.weight.detach())


def test_complex_parameters_stay_as_they_are(backend):
    model = nn.ParameterList([torch.ones(3, dtype=torch.cfloat, device=backend.device)])
    mp = MixedPrecision(model, optim.SGD(model.parameters(), 0.25), "O2", loss_scale=64)
    mp.backward((model[0].real + 2 * model[0].imag).sum())
    assert mp.step().grad_norm.item() == pytest.approx(15**0.5)
    assert model[0].tolist() == [0.75 - 0.5j] * 3


@pytest.mark.parametrize("kind", ADAMS)
@pytest.mark.parametrize("level", ["O2", "O3"])
def test_weights_edited_through_data_are_honoured(backend, kind, level):
    model, _, mp, twin = setup(backend, level, kind)
    train(model, mp, twin)
    if level == "O3":
        twin.restart_from(model)
    for ours, theirs in zip(model, twin.params, strict=True):
        ours.data[0] = theirs.data[0] = 7.0
    train(model, mp, twin)
    twin.assert_followed_by(model if level == "O3" else mp.master_params())


@pytest.mark.parametrize("kind", ADAMS)
@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_tied_weight_listed_twice_has_one_master(backend, kind):
    model = Weights(backend.device, (4,))
    updates = 1 if kind is FusedAdam else 2  # torch warns, and steps it twice
    twin = Twin(model, lambda params: optim.AdamW(params * updates, **OPTIONS, foreach=False))
    optimizer = kind([{"params": [model[0]] * 2, "foreach": False}], **OPTIONS)
    mp = MixedPrecision(model, optimizer, "O2", loss_scale=512.0)
    train(model, mp, twin)
    mp.load_state_dict(copy.deepcopy(mp.state_dict()))
    train(model, mp, twin)
    twin.assert_followed_by(mp.master_params())


@pytest.mark.parametrize("kind", ADAMS)
@pytest.mark.parametrize("level", ["O0", "O2", "O3"])
def test_step_between_forward_and_backward_is_noticed(backend, kind, level):
    run = Run(backend.device, level, kind)
    loss = run.loss(0)
    run.train([1])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        run.mp.backward(loss)


@pytest.mark.parametrize("kind", ADAMS)
def test_optimizer_that_has_already_stepped(backend, kind):
    model = Weights(backend.device, (5, 7), (3,))
    twin = Twin(model, lambda params: optim.AdamW(params, **OPTIONS))
    optimizer, grads = kind(model.parameters(), **OPTIONS), exact_gradients(model)
    model(grads).backward()
    optimizer.step()
    twin.step(grads)
    mp = MixedPrecision(model, optimizer, "O2", loss_scale=512.0)
    train(model, mp, twin)
    twin.assert_followed_by(mp.master_params())


@pytest.mark.parametrize("kind", ADAMS)
@pytest.mark.parametrize("levels", ["O2 O1", "O2 O2", "O2 O3", "O3 O2", "O1 O2"])
def test_changing_level_and_dtype_mid_run_loses_no_digits(backend, kind, levels):
    first, then = levels.split()
    model, optimizer, mp, twin = setup(backend, first, kind)
    train(model, mp, twin)
    mp = MixedPrecision(model, optimizer, then, dtype=bfloat16)
    if "O3" in levels:
        twin.restart_from(mp.master_params())
    train(model, mp, twin)
    twin.assert_followed_by(model if then == "O3" else mp.master_params())


def test_two_models_share_a_scaler(backend):
    scaler = LossScaler(4.0, growth_interval=1)
    runs = [setup(backend, "O2", kind, loss_scale=scaler) for kind in ADAMS]
    grads = exact_gradients(runs[0][0])
    for model, _, mp, _ in runs:
        mp.backward(model(grads))
    for _, _, mp, twin in runs:  # the first one moves the scale
        mp.step()
        twin.step(grads)
        twin.assert_followed_by(mp.master_params())
    assert scaler.get_scale() == 16


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", ADAMS)
@pytest.mark.parametrize("built", ["before", "after"])
def test_scheduler_does_not_warn_after_a_skipped_first_step(backend, kind, built):
    model = Net().to(backend.device)
    optimizer = kind(model.parameters(), lr=1.0)
    if built == "before":
        scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    mp = MixedPrecision(model, optimizer, "O2")
    if built == "after":
        scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    mp.backward(model(backend.randn(2, 6)).sum() * math.inf)
    assert mp.step().skipped
    scheduler.step()
    assert optimizer.param_groups[0]["lr"] == 0.5


def test_parameters_on_one_storage_are_refused_masters_that_would_lose_updates(backend):
    base = torch.ones(8, dtype=torch.float16, device=backend.device)
    model = nn.ParameterList([base, base[2:]])
    with pytest.raises(ValueError, match=r"share memory.*b\.weight = a\.weight"):
        MixedPrecision(model, torch.optim.AdamW(model.parameters()), "O2")
    for views in ([base[:4], base[4:]], [base[::2], base[1::2]]):
        model = nn.ParameterList(views)
        MixedPrecision(model, torch.optim.AdamW(model.parameters()), "O2")


@pytest.mark.parametrize("kind", ADAMS)
@pytest.mark.parametrize("second", [slice(None), slice(2, None)], ids=["the same", "a part"])
def test_fp32_parameters_on_one_storage_get_both_updates_at_o2(backend, kind, second):
    base = torch.ones(8, device=backend.device)
    model = nn.ParameterList([base, base[second]])
    options = {} if kind is FusedAdam else {"foreach": False}  # torch's own threads would race
    optimizer = kind(model.parameters(), lr=0.125, weight_decay=0, **options)
    if kind is not FusedAdam:
        with pytest.raises(ValueError, match="share memory"):
            MixedPrecision(model, optimizer, "O3")
    mp = MixedPrecision(model, optimizer, "O2", loss_scale=1)
    for _ in range(2):
        mp.backward(sum(param.float().sum() for param in model))
        mp.step()
    assert model[0].tolist() == [0.75] * (second.start or 0) + model[1].tolist()
    assert model[1].eq(0.5).all()

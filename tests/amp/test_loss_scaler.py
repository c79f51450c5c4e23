import copy
import math
import pickle

import pytest
import torch
from torch import bfloat16, float16, nn

from halfstep.amp import DivergenceError, LossScaler
from halfstep.optimizers import FusedAdam
from tests.amp.models import ADAMS, Weights, exact_gradients
from tests.amp.reference import Twin
from tests.optimizers.reference import assert_identical, check_step, snapshot, under_way


def step(scaler, model, optimizer, grads):
    optimizer.zero_grad()
    scaler.scale(model(grads)).backward()
    scaler.step(optimizer)
    scaler.update()


def filled(model, value):
    return [torch.full_like(param, value, dtype=torch.float32) for param in model]


@pytest.fixture
def model(backend):
    return Weights(backend.device, (5, 7), (3,))


@pytest.mark.parametrize("kind", ADAMS)
def test_trains_and_moves_the_scale_as_grad_scaler_does(backend, model, kind):
    options = {"growth_factor": 4.0, "backoff_factor": 0.25, "growth_interval": 2}
    ours, theirs = LossScaler(256.0, **options), torch.amp.GradScaler("cpu", 256.0, **options)
    twin = Twin(model, lambda params: torch.optim.AdamW(params, 0.1, eps=0.1))
    optimizer = kind(model.parameters(), 0.1, eps=0.1, weight_decay=0.01)
    other = Weights("cpu", (1,))
    for overflows in (0, 1, 0, 0, 0, 1, 1, 0, 0, 0, 0):
        grads = filled(model, math.inf) if overflows else exact_gradients(model)
        step(ours, model, optimizer, grads)
        step(theirs, other, torch.optim.SGD(other), filled(other, math.inf if overflows else 1))
        if not overflows:
            twin.step(grads)
        assert ours.get_scale() == theirs.get_scale()
    twin.assert_followed_by(model)
    backend.assert_ran("amp/scaled_norms")


@pytest.mark.parametrize("dtype", [float16, bfloat16])
def test_fused_adam_takes_16_bit_gradients(backend, model, dtype):
    optimizer, scaler = under_way(model.to(dtype).parameters()), LossScaler(4096.0)
    scaler.scale(model(filled(model, 1e-8))).backward()
    check_step(optimizer, lambda: scaler.step(optimizer), divisor=4096)
    backend.assert_ran("amp/scaled_norms", "optimizers/adam")


@pytest.mark.parametrize("dtype", [float16, bfloat16])
@pytest.mark.parametrize("method", ["unscale_", "step"])
def test_16_bit_gradients_are_never_unscaled_in_place(model, dtype, method):
    model[1].data = model[1].data.to(dtype)
    optimizer, scaler = torch.optim.SGD(model.named_parameters()), LossScaler(4.0)
    scaler.scale(model(filled(model, 1))).backward()
    with pytest.raises(ValueError, match=r"of '1' is .*MixedPrecision"):
        getattr(scaler, method)(optimizer)
    assert all(param.grad.eq(4).all() for param in model)


@pytest.mark.parametrize("kind", ADAMS)
def test_unscale_then_clip_then_step_divides_once(model, kind):
    twin = Twin(model, lambda params: torch.optim.AdamW(params, 0.1, eps=1.0), max_grad_norm=0.5)
    optimizer, scaler = kind(model.parameters(), 0.1, eps=1.0, weight_decay=0.01), LossScaler()
    grads = exact_gradients(model)
    scaler.scale(model(grads)).backward()
    scaler.unscale_(optimizer)
    assert_identical([param.grad for param in model], grads)
    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    scaler.step(optimizer)
    twin.step(grads)
    twin.assert_followed_by(model)


@pytest.mark.parametrize("kind", ADAMS)
def test_endless_nan_stops_at_the_floor_and_names_a_parameter(model, kind):
    optimizer, scaler = kind(model.named_parameters()), LossScaler()
    before, raised = snapshot(optimizer), []
    for number in range(1, 201):
        try:
            step(scaler, model, optimizer, [None, filled(model, math.nan)[1]])
        except DivergenceError as error:
            raised.append(number)
            assert "gradient of '1'" in str(error) and "try a lower learning rate" in str(error)
    assert raised == [66, 116, 166]  # 16 halvings, then every 50 skips
    assert scaler.get_scale() == 1
    assert_identical(snapshot(optimizer), before)


def test_a_good_step_restarts_the_count_and_none_never_raises(model):
    optimizer = FusedAdam(model.parameters())
    limited, unlimited = (LossScaler(1.0, max_skipped_steps=limit) for limit in (3, None))
    for value in (math.nan, math.nan, 1.0, math.nan, math.nan):
        step(limited, model, optimizer, filled(model, value))
    with pytest.raises(DivergenceError, match=r"2 gradients .* parameter 0 of group 0"):
        step(limited, model, optimizer, filled(model, math.nan))
    for _ in range(60):
        step(unlimited, model, optimizer, filled(model, math.nan))
    assert unlimited.state_dict()["stalled_steps"] == 60


@pytest.mark.parametrize("kind", ADAMS)
def test_gradient_that_overflows_once_unscaled_is_skipped(model, kind):
    optimizer, scaler = kind(model.parameters()), LossScaler(0.25, min_scale=1e-4)
    model[1].grad = torch.zeros_like(model[1])
    model[1].grad[1] = 3e38
    before = snapshot(optimizer)
    scaler.step(optimizer)
    scaler.update()
    assert_identical(snapshot(optimizer), before)
    assert scaler.get_scale() == 0.125


def test_floor_that_fp32_rounds_is_still_a_floor(model):
    optimizer = FusedAdam(model.parameters())
    scaler = LossScaler(1.5e-4, min_scale=1e-4, max_skipped_steps=1)
    step(scaler, model, optimizer, filled(model, math.nan))
    scaler.load_state_dict(scaler.state_dict())
    with pytest.raises(DivergenceError):
        step(scaler, model, optimizer, filled(model, math.nan))


def test_scale_stops_at_the_ceiling(model):
    optimizer, scaler = FusedAdam(model.parameters()), LossScaler(growth_interval=1)
    for _ in range(20):
        step(scaler, model, optimizer, filled(model, 1e-20))
    assert scaler.get_scale() == 2**24
    assert optimizer.state[model[0]]["step"] == 20


def test_each_optimizer_has_its_own_verdict(model):
    first, second, scaler = FusedAdam([model[0]]), torch.optim.SGD([model[1]]), LossScaler(8.0)
    before = copy.deepcopy(list(model))
    scaler.scale(model([filled(model, 1)[0], filled(model, math.inf)[1]])).backward()
    scaler.step(first)
    scaler.step(second)
    scaler.update()
    assert [torch.equal(*pair) for pair in zip(model, before, strict=True)] == [False, True]
    assert scaler.get_scale() == 4


def test_scales_in_fp32(backend):
    loss = torch.tensor(3.0, dtype=float16, device=backend.device)
    first, (second,) = LossScaler().scale([loss, (loss.double(),)])
    assert_identical(
        [first, second], [torch.tensor(3.0 * 2**16), torch.tensor(3.0 * 2**16).double()]
    )


def test_calls_out_of_order_are_refused(model):
    optimizer, scaler = FusedAdam(model.parameters()), LossScaler()
    with pytest.raises(RuntimeError, match="needs a step"):
        scaler.update()
    scaler.scale(model(filled(model, 1))).backward()
    scaler.unscale_(optimizer)
    with pytest.raises(RuntimeError, match=r"unscale_\(\) was already called"):
        scaler.unscale_(optimizer)
    with pytest.raises(ValueError, match="closure"):
        scaler.step(optimizer, lambda: 0.0)
    scaler.step(optimizer)
    for method in (scaler.step, scaler.unscale_):
        with pytest.raises(RuntimeError, match=r"step\(\) was already called"):
            method(optimizer)
    scaler.update(torch.tensor(32.0))
    assert scaler.get_scale() == 32


@pytest.mark.parametrize("scale", [0, -1.0, math.nan, math.inf])
@pytest.mark.parametrize("source", [LossScaler, lambda: torch.amp.GradScaler("cpu")])
def test_bad_scale_is_refused_given_or_loaded(scale, source):
    scaler = LossScaler(8.0)
    for name in ("init_scale", "min_scale", "max_scale"):
        with pytest.raises(ValueError, match=name):
            LossScaler(**{name: scale})
    with pytest.raises(ValueError, match="new_scale"):
        scaler.update(scale)
    with pytest.raises(ValueError, match="saved scale"):
        scaler.load_state_dict({**source().state_dict(), "scale": scale})
    assert scaler.state_dict() == LossScaler(8.0).state_dict()


@pytest.mark.parametrize(
    "options",
    [
        {"growth_factor": 0.5},
        {"backoff_factor": 1},
        {"growth_interval": 0},
        {"max_skipped_steps": 2.5},
        {"min_scale": 2.0**25},
        {"init_scale": 0.5},
    ],
    ids=str,
)
def test_bad_settings_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        LossScaler(**options)


def test_state_moves_between_scalers(model):
    scaler = LossScaler(64.0, growth_interval=5, max_scale=512.0)
    step(scaler, model, FusedAdam(model.parameters()), filled(model, 1))
    state, loaded, theirs = scaler.state_dict(), LossScaler(), torch.amp.GradScaler("cpu")
    assert (state["scale"], state["_growth_tracker"]) == (64, 1)
    loaded.load_state_dict(state)
    for other in (loaded, copy.deepcopy(scaler), pickle.loads(pickle.dumps(scaler))):
        assert other.state_dict() == state

    theirs.load_state_dict(state)
    loaded = LossScaler(max_scale=512.0, init_scale=2.0)
    loaded.load_state_dict(theirs.state_dict())
    assert loaded.state_dict() == state
    with pytest.raises(ValueError, match="version 2"):
        loaded.load_state_dict({"version": 2})
    with pytest.raises(ValueError, match="lacks 'min_scale'"):
        loaded.load_state_dict({key: state[key] for key in state.keys() - {"min_scale"}})


def test_a_pickle_that_holds_only_the_count_of_skips_diverges_on_time(model):
    """The first release's pickles have nothing of what the host knows about that count."""
    optimizer, scaler = FusedAdam(model.parameters()), LossScaler(1.0, max_skipped_steps=3)
    step(scaler, model, optimizer, filled(model, math.nan))
    del scaler._state._most_stalled
    scaler = pickle.loads(pickle.dumps(scaler, 2).replace(b"amp.step.scale_", b"amp.scale_"))
    step(scaler, model, optimizer, filled(model, math.nan))
    with pytest.raises(DivergenceError):
        step(scaler, model, optimizer, filled(model, math.nan))


def test_the_settings_can_be_read_and_changed_as_a_grad_scaler_s():
    def scales_of(scaler):
        param, scales = torch.ones(1, requires_grad=True), []
        optimizer = torch.optim.SGD([param])
        (
            scaler.set_growth_factor(4.0),
            scaler.set_backoff_factor(0.25),
            scaler.set_growth_interval(2),
        )
        for factor in (1, 1, torch.inf, 1, 1):
            scaler.scale(param.sum() * factor).backward()
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
            scales.append(scaler.get_scale())
        settings = scaler.get_growth_factor(), scaler.get_backoff_factor()
        return scales, settings, scaler.get_growth_interval(), scaler.is_enabled()

    assert scales_of(LossScaler(16.0)) == scales_of(torch.amp.GradScaler("cpu", 16.0))


def test_a_shorter_interval_counts_the_steps_so_far_and_bad_settings_change_nothing():
    scaler, optimizer = LossScaler(16.0), torch.optim.SGD([torch.ones(1)])
    for step in range(4):
        if step == 3:
            scaler.set_growth_interval(2)
        scaler.step(optimizer), scaler.update()
    before = scaler.state_dict()
    for name in ("growth_factor", "backoff_factor", "growth_interval"):
        with pytest.raises(ValueError, match=name):
            getattr(scaler, f"set_{name}")(0)
    assert scaler.state_dict() == before and scaler.get_scale() == 32

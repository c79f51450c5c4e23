"""Compact state is small in a file, resumes exactly, and goes to and from full state."""

import copy
import io

import pytest
import torch
from torch import float32, nn

import apex.optimizers
from halfstep.optimizers import FusedAdam
from tests.optimizers.compact.states import (
    HALVES,
    SIZE,
    exact,
    moments,
    parameter,
    place_of,
    under_way,
)
from tests.optimizers.reference import (
    assert_identical,
    give_gradients,
    snapshot,
    through_a_file,
    wide,
)
from tests.support.compare import DTYPES, assert_close
from tests.support.layouts import LAYOUTS

SHAPES = [(65, 64), (4097,), (5,)]


def make(backend, dtype):
    return [parameter(backend, *shape, dtype=dtype) for shape in SHAPES]


def twins_of(params):
    return [nn.Parameter(param.detach().clone()) for param in params]


@pytest.mark.parametrize("shape", [(SIZE,), (SIZE + 1,), (SIZE, 1), (3, 1367), (2**17 + 1,)])
@pytest.mark.parametrize("dtype", HALVES)
def test_a_parameter_takes_under_7_2_bytes(shape, dtype):
    param = nn.Parameter(torch.randn(shape).to(dtype))
    optimizer, param.grad = FusedAdam([param], compact=True), torch.ones_like(param)
    optimizer.step()
    for state in (optimizer.state[param], optimizer.state_dict()["state"][0]):
        held = sum(t.untyped_storage().nbytes() for t in (param, param.grad, *state.values()))
        assert held < 7.13 * param.numel()
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    assert file.tell() < 3.13 * param.numel() + 3000


@pytest.mark.parametrize("dtype", DTYPES)
def test_resuming_is_bit_for_bit_in_place_and_shares_nothing(backend, dtype):
    params = make(backend, dtype)
    optimizer, twins = under_way(backend, params), twins_of(params)
    resumed = FusedAdam(twins, compact=True)
    places = [tensor.data_ptr() for tensor in resumed.state[twins[0]].values()]
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    resumed.load_state_dict(optimizer.state_dict())
    assert [tensor.data_ptr() for tensor in resumed.state[twins[0]].values()] == places
    for _ in range(2):
        give_gradients(backend, params)
        for param, twin in zip(params, twins, strict=True):
            twin.grad = param.grad
        optimizer.step()
        resumed.step()
    assert_identical(snapshot(resumed), snapshot(optimizer))


def test_only_compact_state_has_the_new_version(backend):
    params = make(backend, float32)
    saved = [FusedAdam(params, compact=compact).state_dict() for compact in (False, True)]
    assert [each["version"] for each in saved] == [1, 2]
    assert saved[0]["param_groups"] == saved[1]["param_groups"]
    assert FusedAdam(params[2:], compact=True).state_dict()["version"] == 1


FULL = {
    "ours": FusedAdam,
    "Apex's": lambda params: apex.optimizers.FusedAdam(params, master_weights=True),
}


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("kind", FULL)
@pytest.mark.parametrize("weights_come", ["first", "last"])
def test_compact_state_loads_whole_into_full_state(backend, dtype, kind, weights_come):
    params = make(backend, dtype)
    compact = under_way(backend, params)
    twins = twins_of(params) if weights_come == "first" else make(backend, dtype)
    twins[0].data = LAYOUTS["transposed"](twins[0].data)
    full = FULL[kind](twins)
    full.load_state_dict(through_a_file(compact.state_dict()))
    for param, twin in zip(params, twins, strict=True):
        twin.data.copy_(param)
        twin.grad = torch.zeros_like(twin)
    full.param_groups[0]["lr"] = 0.0
    full.step()
    for param, twin in zip(params[:2], twins, strict=False):
        state, ((first, _), (second, _)) = full.state[twin], moments(compact.state[param])
        assert state.keys() - {"step"} == {"exp_avg", "exp_avg_sq", "master"}
        assert_close(state["master"], exact(param, compact.state[param]), terms=0, roundings=2)
        assert_close(state["exp_avg"], first * 0.9, terms=first.abs())
        assert_close(state["exp_avg_sq"], second * 0.999, terms=second)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", [*FULL, "torch's"])
def test_full_state_loads_into_compact_state(backend, dtype, kind):
    params = make(backend, float32 if kind == "torch's" else dtype)
    full = FULL.get(kind, torch.optim.AdamW)(params)
    for _ in range(3):
        give_gradients(backend, params)
        full.step()
    twins = [nn.Parameter(param.detach().to(dtype, copy=True)) for param in params]
    compact = under_way(backend, twins)
    compact.load_state_dict(through_a_file(full.state_dict()))
    for param, twin in zip(params[:2], twins, strict=False):
        twin.data.copy_(param)
        saved, state = full.state[param], compact.state[twin]
        (first, _), (second, _) = moments(state)
        assert state["step"] == 3
        assert (second / wide(saved["exp_avg_sq"]) - 1).abs().max() <= 2**-5
        ratios = first / second.sqrt(), wide(saved["exp_avg"] / saved["exp_avg_sq"].sqrt())
        assert (ratios[0] - ratios[1]).abs().max() < 0.03 * ratios[1].abs().max()
        master = wide(saved.get("master", twin))
        assert ((exact(twin, state) - master).abs() <= place_of(master, dtype) / 256).all()


@pytest.mark.parametrize("compact", [False, True])
def test_torchs_set_state_dict_goes_between_the_two_kinds(compact):
    from torch.distributed.checkpoint import state_dict as helpers

    model = nn.Linear(64, 64, bias=False).bfloat16()
    saver, model.weight.grad = FusedAdam([model.weight], compact=not compact), model.weight.data
    saver.step()
    loader, direct = (FusedAdam([model.weight], compact=compact) for _ in range(2))
    options = helpers.StateDictOptions(full_state_dict=True)
    saved = helpers.get_optimizer_state_dict(model, saver, options=options)
    helpers.set_optimizer_state_dict(model, loader, saved, options=options)
    direct.load_state_dict(saver.state_dict())
    assert_identical(loader.state_dict()["state"], direct.state_dict()["state"])


@pytest.mark.parametrize("compact", [False, True])
def test_a_saved_state_that_is_put_in_place_as_by_zero_goes_on(backend, compact):
    saver = under_way(backend, [param := parameter(backend, 65, 65)])
    twins = twins_of([param] * 2)
    placed, loaded = (FusedAdam([twin], 0.05, weight_decay=0.1, compact=compact) for twin in twins)
    placed.state[twins[0]] = copy.deepcopy(saver.state_dict()["state"][0])
    loaded.load_state_dict(saver.state_dict())
    for twin, optimizer in zip(twins, (placed, loaded), strict=True):
        twin.grad = param.grad
        optimizer.step()
    assert_identical(snapshot(placed), snapshot(loaded))


def test_torchs_adamw_continues_by_way_of_full_state(backend):
    params = make(backend, float32)
    compact, twins = under_way(backend, params), twins_of(params)
    full, adamw = FusedAdam(twins), torch.optim.AdamW(twins)
    full.load_state_dict(compact.state_dict())
    adamw.load_state_dict(full.state_dict())
    for param, twin in zip(params, twins, strict=True):
        twin.grad = param.grad
    compact.step()
    adamw.step()
    for param, twin in zip(params, twins, strict=True):
        assert_close(param, wide(twin))


@pytest.mark.parametrize("compact", [False, True])
@pytest.mark.parametrize(
    ("key", "change", "text"),
    [
        ("moments", lambda t: None, "lacks 'moments'"),
        ("step", lambda t: None, "lacks 'step'"),
        ("moments", torch.Tensor.float, "must be uint8 and int64"),
        ("moments", lambda t: t[1:], "moments of parameter 1 has shape"),
        ("moment_scales", lambda t: t[1:], r"moment_scales of parameter 1 .* needs \(65,\)"),
        ("remainder", torch.Tensor.half, "must be int8 or uint8"),
    ],
)
def test_a_damaged_state_is_refused_before_anything_changes(backend, compact, key, change, text):
    params = make(backend, HALVES[0])
    saved = copy.deepcopy(under_way(backend, params).state_dict())
    saved["state"][1][key] = change(saved["state"][1][key])
    optimizer = FusedAdam(params, compact=compact)
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=text):
        optimizer.load_state_dict(saved)
    assert_identical(snapshot(optimizer), before)

"""Single steps on compact state, against float64."""

import copy
import math
import pickle
from unittest import mock

import pytest
import torch
from torch import bfloat16, float16, float32, float64, nn
from torch.testing._internal.two_tensor import TwoTensor

from halfstep.optimizers import FusedAdam
from tests.optimizers.compact.states import (
    HALVES,
    KERNEL,
    SIZE,
    check_step,
    exact,
    parameter,
    under_way,
)
from tests.optimizers.reference import assert_identical, give_gradients, snapshot, wide
from tests.support.compare import DTYPES
from tests.support.layouts import LAYOUTS

# Whole blocks, a ragged vector, and several tiles with a ragged block.
SHAPES = [(SIZE,), (17, 241), (2, 8210)]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"adam_w_mode": False, "bias_correction": False},
        {"master_weights": False},
        {"betas": (0.0, 0.0), "eps": 1e-12, "lr": torch.tensor([0.02])},
    ],
    ids=str,
)
def test_step_matches_float64(backend, dtype, options):
    params = [parameter(backend, *shape, dtype=dtype) for shape in SHAPES]
    optimizer = under_way(backend, params, **options)
    check_step(optimizer)
    has_remainder = dtype in HALVES and options.get("master_weights", True)
    keys = {"step", "moments", "moment_scales", *["remainder"] * has_remainder}
    assert all(state.keys() == keys for state in optimizer.state.values())
    backend.assert_ran(KERNEL)


def test_weights_in_fp16s_subnormal_range(backend):
    param = nn.Parameter(backend.randn(SIZE, dtype=float16) * 2**-22)
    check_step(under_way(backend, [param], lr=2e-8))
    backend.assert_ran(KERNEL)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("size", [0.0, 2**-70, 2**-63, 2**-20, 2**-14, 2**-14 + 2**-24, 4.0, 2**15])
def test_a_rare_weight_alone_in_each_lane(backend, dtype, size):
    """A kernel may take a short cut unless it sees one, before the step or after it."""
    param = nn.Parameter(torch.full((2, 64, 65), 0.5, dtype=dtype, device=backend.device))
    optimizer = under_way(backend, [param], lr=2**-22)
    param.data[0, :, 0], param.data[1, :, 0] = size, -size
    for _ in range(2):
        check_step(optimizer)
    backend.assert_ran(KERNEL)


@pytest.mark.parametrize("dtype", HALVES)
def test_a_usual_weight_that_lands_among_the_smallest(backend, dtype):
    param = nn.Parameter(torch.full((64, 65), 0.5, dtype=dtype, device=backend.device))
    param.data[:, 0], param.grad = 2**-12, torch.ones_like(param)
    optimizer = FusedAdam([param], lr=2**-12 - 2**-20 - 2**-26, compact=True)
    check_step(optimizer)
    backend.assert_ran(KERNEL)


def test_a_tensor_larger_than_a_chunk_and_more_tensors_than_a_launch(backend):
    params = [parameter(backend, size) for size in (2**17 + 77, *[SIZE] * 70)]
    check_step(under_way(backend, params))
    if backend.is_cuda:
        assert backend.launches[f"{KERNEL}.cu"] == 3 * 2


@pytest.mark.parametrize("dtype", HALVES)
def test_every_backend_draws_the_same_bits(backend, dtype):
    """Only fp32's own rounding differs, which seldom tips an element to the next code."""
    ours = parameter(backend, 3, 4001, dtype=dtype)
    twin = nn.Parameter(ours.detach().to("cpu", copy=True))
    optimizers = [FusedAdam([param], compact=True) for param in (ours, twin)]
    give_gradients(backend, [ours])
    twin.grad = ours.grad.cpu()
    optimizers[0].step()
    backend.assert_ran(KERNEL)
    with mock.patch("halfstep.core.backends.backend_for", return_value="torch"):
        optimizers[1].step()
    for key in ("moments", "remainder"):
        differs = optimizers[0].state[ours][key].cpu() != optimizers[1].state[twin][key]
        assert differs.float().mean() < 0.01


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("overflow", [False, True])
def test_a_scale_divides_and_a_skip_changes_nothing(backend, dtype, overflow):
    optimizer = under_way(backend, [parameter(backend, 4100, dtype=dtype)])
    optimizer.grad_scale = torch.tensor(3.0, device=backend.device)
    optimizer.found_inf = torch.tensor(2.0 * overflow, device=backend.device)
    before = snapshot(optimizer)
    optimizer.step() if overflow else check_step(optimizer, divisor=3.0)
    if overflow:
        assert_identical(snapshot(optimizer), before)


def test_small_float64_and_wrapped_tensors_keep_full_state(backend):
    small, double, large = (parameter(backend, size) for size in (SIZE - 1, SIZE, SIZE))
    wrapped = nn.Parameter(TwoTensor(large.detach().clone(), large.detach().clone()))
    optimizer = FusedAdam([small, double, wrapped, large], lr=0.5, compact=True)
    for step in range(2):
        for param in (small, double, wrapped, large):
            param.grad = torch.ones_like(param)
        before = wide(double)
        optimizer.step()
        if step == 0:
            double.data = double.data.to(float64)
    has_full = ["exp_avg" in state for state in optimizer.state.values()]
    assert has_full == [True, True, True, False] and "moments" not in optimizer.state[double]
    assert (before - wide(double) - 0.5).abs().max() < 0.01  # its moments came along


def test_small_fp16_gradients_follow_fp32_adam(backend):
    param = nn.Parameter(torch.ones(SIZE, dtype=float16, device=backend.device))
    twin = nn.Parameter(wide(param))
    ours, theirs = FusedAdam([param], compact=True), torch.optim.Adam([twin])
    for value in (1e-3, 0.0, 0.0, 0.0):
        param.grad = torch.full_like(param, value)
        twin.grad = wide(param.grad)
        ours.step()
        theirs.step()
    assert (exact(param, ours.state[param]) - twin).abs().max() < 3e-5  # of a path of 2.6e-3


def test_steps_below_bf16s_resolution_add_up(backend):
    param = nn.Parameter(torch.ones(SIZE, dtype=bfloat16, device=backend.device))
    optimizer, param.grad = FusedAdam([param], lr=1e-3, compact=True), torch.ones_like(param)
    for _ in range(100):
        optimizer.step()
    assert (exact(param, optimizer.state[param]) - 0.9).abs().max() < 2e-3


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("decoupled", [False, True])
def test_masks_and_broken_gradients_do_not_reach_their_neighbours(backend, dtype, decoupled):
    param = parameter(backend, dtype=dtype)
    twin, is_plain = nn.Parameter(param.detach().clone()), torch.arange(SIZE) % 8 > 3
    param.data[::8] = -math.inf
    options = {"lr": 0.01, "weight_decay": 0.1, "adam_w_mode": decoupled}
    optimizer = FusedAdam([param, twin], **options, compact=True)
    for _ in range(3):
        give_gradients(backend, [twin])
        param.grad = twin.grad.clone()
        param.grad[1::8], param.grad[2::8], param.grad[3::8] = math.nan, math.inf, 0
        optimizer.step()
    assert param[::8].eq(-math.inf).all() and param[1::8].isnan().all()
    assert param[2::8].isnan().all() and param[3::8].isfinite().all()
    moved = [exact(each, optimizer.state[each])[is_plain] for each in (param, twin)]
    assert (moved[0] - moved[1]).abs().max() < 0.003  # of a path of 0.03


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("of", ["param", "grad"])
def test_any_layout_gives_the_bits_of_a_contiguous_one(backend, layout, of):
    values, grad = backend.randn(2, 19, 12, 18, dtype=float16)
    plain = nn.Parameter(values.clone())
    param = nn.Parameter(LAYOUTS[layout](values) if of == "param" else values)
    plain.grad, param.grad = grad, LAYOUTS[layout](grad) if of == "grad" else grad
    memory = param.detach().new_empty(0).set_(param.untyped_storage())
    filler, optimizer = memory.isnan(), FusedAdam([plain, param], lr=0.01, compact=True)
    for _ in range(2):
        optimizer.step()
    assert_identical(optimizer.state[param], optimizer.state[plain])
    assert torch.equal(param, plain) and torch.equal(memory.isnan(), filler)
    backend.assert_ran(KERNEL)


@pytest.mark.parametrize("dtype", HALVES)
def test_edited_weights_are_honoured_and_the_others_keep_their_digits(backend, dtype):
    param = parameter(backend, dtype=dtype)
    optimizer = under_way(backend, [param])
    before = exact(param, optimizer.state[param])
    param.data[::4], param.data[1::4] = 8.0, 0.0
    optimizer.param_groups[0]["lr"] = 0.0
    optimizer.step()
    after = exact(param, optimizer.state[param])
    assert param[::4].eq(8).all() and after[1::4].eq(0).all()
    assert torch.equal(after[2::4], before[2::4])
    optimizer.param_groups[0]["lr"] = 0.05
    check_step(optimizer)


@pytest.mark.parametrize(("first", "then"), [(float32, float16), (float16, float32), HALVES])
def test_model_cast_after_the_optimizer_was_made(backend, first, then):
    model = nn.ParameterList([parameter(backend, dtype=first)])
    optimizer = under_way(backend, list(model))
    model.to(then)
    optimizer.step()
    assert ("remainder" in optimizer.state[model[0]]) == (then in HALVES)
    check_step(optimizer)


def test_a_tied_weight_gets_one_update_and_a_twin_gets_two(backend):
    param = parameter(backend)
    with pytest.warns(UserWarning, match="duplicate"):
        optimizer = under_way(backend, [param, param])
    check_step(optimizer)

    first = nn.Parameter(torch.ones(SIZE, dtype=bfloat16, device=backend.device))
    second = nn.Parameter(first.data)
    optimizer = FusedAdam([first, second], lr=1e-3, compact=True)
    first.grad = second.grad = torch.ones_like(first)
    for _ in range(20):
        optimizer.step()
    assert (exact(first, optimizer.state[first]) - 0.96).abs().max() < 1e-3


def test_step_between_forward_and_backward_is_noticed(backend):
    optimizer = under_way(backend, [param := parameter(backend)])
    loss = param.square().sum()
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_are_independent_and_step_alike(backend, duplicate):
    optimizer = under_way(backend, [param := parameter(backend)])
    twin = duplicate(optimizer)
    twin.param_groups[0]["params"][0].grad = param.grad
    twin.step()
    optimizer.step()
    assert twin.compact
    assert_identical(snapshot(twin), snapshot(optimizer))


def test_lazy_meta_frozen_and_added_parameters(backend):
    lazy, meta = nn.LazyLinear(64, device=backend.device), nn.Linear(64, 64, device="meta")
    frozen = parameter(backend).requires_grad_(False)
    optimizer = FusedAdam([lazy.weight, meta.weight, frozen], compact=True)
    optimizer.add_param_group({"params": [added := parameter(backend)]})
    lazy(backend.randn(2, 64)).sum().backward()
    meta(torch.empty(2, 64, device="meta")).sum().backward()
    optimizer.step()
    assert frozen not in optimizer.state and optimizer.state[added]["step"] == 0
    assert optimizer.state[lazy.weight]["moments"].any()
    meta.weight.grad = None
    torch.utils.swap_tensors(meta.weight, parameter(backend, 64, 64))
    give_gradients(backend, [meta.weight])
    optimizer.step()
    assert optimizer.state[meta.weight]["moments"].any()


@pytest.mark.parametrize(
    ("key", "change", "error", "text"),
    [
        ("grad", torch.Tensor.to_sparse, TypeError, "sparse gradient"),
        ("moments", lambda t: t[:2], ValueError, "moments .* must be 16-bit integers of shape"),
        ("moments", torch.Tensor.half, ValueError, "moments .* must be 16-bit integers"),
        ("moment_scales", lambda t: t[1:], ValueError, r"moment_scales .* of shape \(64,\)"),
        ("remainder", lambda t: t[:1].expand(SIZE), ValueError, "remainder .* contiguous"),
    ],
)
def test_a_bad_step_is_refused_before_anything_changes(backend, key, change, error, text):
    good, bad = parameter(backend), parameter(backend)
    optimizer = FusedAdam([{"params": [good]}, {"params": [bad]}], compact=True)
    give_gradients(backend, [good, bad])
    if key == "grad":
        bad.grad = change(bad.grad)
    else:
        optimizer.state[bad][key] = change(optimizer.state[bad][key])
    with pytest.raises(error, match=text):
        optimizer.step()
    assert optimizer.state[good]["step"] == 0 and not +backend.launches


def test_betas_that_leave_the_updates_unbounded_are_refused():
    with pytest.raises(ValueError, match=r"compact=True needs betas\[0\] \*\* 2 <= betas\[1\]"):
        FusedAdam([torch.ones(SIZE)], betas=(0.9, 0.5), compact=True)

import copy
import math
import pickle
from unittest import mock

import pytest
import torch
from torch import bfloat16, float16, float32, float64, nn
from torch.testing._internal.two_tensor import TwoTensor

from halfstep.optimizers import FusedAdam
from tests.optimizers.reference import (
    assert_identical,
    check_step,
    give_gradients,
    make_params,
    snapshot,
    under_way,
    wide,
)
from tests.support.compare import DTYPES, assert_close
from tests.support.layouts import LAYOUTS

HALVES = [float16, bfloat16]
# A scalar, an empty tensor, less than a vector, a ragged tile, and several tiles.
SHAPES = [(), (3, 0, 5), (3,), (19, 40), (2, 8195)]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"adam_w_mode": False},
        {"bias_correction": False},
        {"master_weights": False},
        {"betas": (0.0, 0.0), "eps": 0.5, "weight_decay": 0.0},
        {"betas": (0.999, 0.99999)},
        {"lr": torch.tensor([0.02])},
    ],
    ids=str,
)
def test_step_matches_float64(backend, dtype, options):
    optimizer = under_way(make_params(backend, SHAPES, dtype), **options)
    check_step(optimizer)
    backend.assert_ran("optimizers/adam", *(["optimizers/advance"] if backend.is_cuda else []))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("peer", [torch.optim.AdamW, torch.optim.Adam])
def test_follows_torch_in_float64_from_the_start(backend, dtype, peer):
    (param,) = make_params(backend, [(301,)], dtype)
    twin = nn.Parameter(wide(param))
    options = {"lr": 0.01, "eps": 1e-2, "weight_decay": 0.1}
    ours = FusedAdam([param], adam_w_mode=peer is torch.optim.AdamW, **options)
    theirs = peer([twin], **options)
    for _ in range(10):
        give_gradients(backend, [param])
        twin.grad = wide(param.grad)
        ours.step()
        theirs.step()
    assert_close(ours.state[param].get("master", param), twin.detach(), roundings=10)
    backend.assert_ran("optimizers/adam")


def test_many_tensors_share_a_launch(backend):
    params = make_params(backend, [(number % 23,) for number in range(500)], float16)
    check_step(under_way(params))
    launches = {path.rpartition(".")[0]: count for path, count in backend.launches.items()}
    if backend.is_cuda:
        assert launches == {"optimizers/advance": 2, "optimizers/adam": 7}
    elif backend.has_kernels:
        assert launches["optimizers/adam"] == 1


def test_tensor_larger_than_a_chunk(backend):
    check_step(under_way(make_params(backend, [(5,), (2**19 + 77,), (9,)], float16)))


def test_groups_of_mixed_dtypes_with_their_own_options(backend):
    first, second = (
        [make_params(backend, [(37,)], dtype)[0] for dtype in DTYPES] for _ in range(2)
    )
    groups = [{"params": first}, {"params": second, "lr": 0.3, "adam_w_mode": False}]
    check_step(under_way(groups))


def test_float64_parameters_keep_their_digits(backend):
    (param,) = make_params(backend, [(37,)], float64)
    twin = nn.Parameter(wide(param))
    twin.grad = wide(param.grad)
    FusedAdam([param], weight_decay=0.01).step()
    torch.optim.AdamW([twin]).step()
    torch.testing.assert_close(param.cpu(), twin, rtol=1e-14, atol=1e-16)
    assert not +backend.launches


def test_wrapper_subclasses_take_the_pytorch_path(backend):
    plain = make_params(backend, [(37,), (37,)], float16)
    wrapped = nn.Parameter(TwoTensor(*(param.detach().clone() for param in plain)))
    wrapped.grad = TwoTensor(*(param.grad for param in plain))
    optimizer = FusedAdam([wrapped], lr=0.1)
    optimizer.step()
    assert not +backend.launches
    master = optimizer.state[wrapped]["master"]
    for half, param in zip((master.a, master.b), plain, strict=True):
        grad = wide(param.grad)
        assert_close(half, wide(param) - 0.1 * grad / (grad.abs() + 1e-8))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("master_weights", [True, False])
@pytest.mark.parametrize("overflow", [False, True])
def test_pytorch_path_of_an_accelerator(dtype, master_weights, overflow):
    """Off a CPU the scale, the flag and the lr stay tensors."""
    params = [nn.Parameter(torch.randn(shape).to(dtype)) for shape in SHAPES]
    for param in params:
        param.grad = torch.randn_like(param)
    optimizer = under_way(params, lr=torch.tensor(0.05), master_weights=master_weights)
    optimizer.grad_scale, optimizer.found_inf = torch.tensor(3.0), torch.tensor(2.0 * overflow)
    before = snapshot(optimizer)
    with mock.patch.object(torch.Tensor, "is_cpu", False):
        optimizer.step() if overflow else check_step(optimizer, divisor=3.0)
    if overflow:
        assert_identical(snapshot(optimizer), before)


def test_small_fp16_gradients_follow_fp32_adam(backend):
    param = nn.Parameter(torch.ones(9, dtype=float16, device=backend.device))
    twin = nn.Parameter(wide(param))
    ours, theirs = FusedAdam([param]), torch.optim.Adam([twin])
    for value in (1e-3, 0.0, 0.0, 0.0):
        param.grad = torch.full_like(param, value)
        twin.grad = wide(param.grad)
        ours.step()
        theirs.step()
        assert_close(param, twin.detach())


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("decay", [0.0, 0.1])
@pytest.mark.parametrize("decoupled", [False, True])
def test_weight_of_minus_infinity_stays_a_mask(backend, dtype, decay, decoupled):
    (param,) = make_params(backend, [(37,)], dtype)
    twin = nn.Parameter(param.detach().clone())
    param.data[::5], param.grad[::10] = -math.inf, 0
    twin.grad = param.grad
    optimizer = FusedAdam([param, twin], lr=0.1, weight_decay=decay, adam_w_mode=decoupled)
    for _ in range(2):
        optimizer.step()
    assert param[::5].eq(-math.inf).all() and not param.isnan().any()
    assert torch.equal(param[1::5], twin[1::5])
    backend.assert_ran("optimizers/adam")


def test_a_second_moment_that_is_subnormal_counts_beside_a_tiny_eps(backend):
    param = nn.Parameter(torch.zeros(37, device=backend.device))
    param.grad = torch.full_like(param, 1e-19)
    FusedAdam([param], lr=1e-3, eps=1e-30).step()
    assert param.tolist() == pytest.approx([-1e-3] * 37, rel=1e-3)  # 1e-41 has four digits
    backend.assert_ran("optimizers/adam")


@pytest.mark.parametrize("key", ["step", "exp_avg", "exp_avg_sq", "master", "lr", "grad_scale"])
def test_state_and_scalars_with_a_lazy_sign(backend, key):
    (param,) = make_params(backend, [(37,)], float16)
    optimizer = under_way([param], lr=torch.tensor(0.05, device=backend.device))
    optimizer.grad_scale = torch.tensor(2.0, device=backend.device)
    places = {"lr": optimizer.param_groups[0], "grad_scale": vars(optimizer)}
    place = places.get(key, optimizer.state[param])
    place[key] = LAYOUTS["negated lazily"](place[key])
    check_step(optimizer, divisor=2.0)
    backend.assert_ran("optimizers/adam")


@pytest.mark.parametrize("dtype", HALVES)
def test_steps_below_the_dtype_s_resolution_add_up(backend, dtype):
    lr = torch.finfo(dtype).eps / 8  # about 1e-3 for bf16
    params = [nn.Parameter(torch.ones(9, dtype=dtype, device=backend.device)) for _ in range(2)]
    optimizers = FusedAdam(params[:1], lr), FusedAdam(params[1:], lr, master_weights=False)
    for param, optimizer in zip(params, optimizers, strict=True):
        param.grad = torch.ones_like(param)
        for _ in range(100):
            optimizer.step()
    assert_close(params[0], torch.full((9,), 1 - 100 * lr, dtype=float64))
    assert params[1].eq(1).all()


@pytest.mark.parametrize("dtype", [float16, float32])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("of", ["param", "grad", "both"])
def test_any_layout(backend, dtype, layout, of):
    values, grad = backend.randn(2, 7, 9, 12, dtype=dtype)
    param = nn.Parameter(values if of == "grad" else LAYOUTS[layout](values))
    param.grad = grad if of == "param" else LAYOUTS[layout](grad)
    memory = param.detach().new_empty(0).set_(param.untyped_storage())
    filler = memory.isnan()
    check_step(under_way([param]))
    assert torch.equal(memory.isnan(), filler)
    backend.assert_ran("optimizers/adam")


@pytest.mark.parametrize("dtype", [float16, float32])
def test_channels_last_and_expanded_gradients(backend, dtype):
    plain, turned, summed = params = make_params(backend, [(4, 3, 5, 5)] * 3, dtype)
    plain.grad = plain.grad.contiguous(memory_format=torch.channels_last)
    summed.grad = backend.randn(dtype=dtype).expand(summed.shape)
    optimizer = under_way(params)
    turned.data = turned.data.contiguous(memory_format=torch.channels_last)
    check_step(optimizer)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("edit", ["in place", "through data", "new data", "load"])
def test_edited_weights_are_honoured(backend, dtype, edit):
    model = nn.ParameterList(make_params(backend, [(40,)], dtype))
    (param,) = model
    optimizer = under_way([param])
    optimizer.step()
    master = optimizer.state[param]["master"]
    expected = master.clone()
    expected[::3] = 7.0
    if edit == "in place":
        param.detach()[::3] = 7.0
    elif edit == "through data":
        param.data[::3] = 7.0
    elif edit == "new data":
        param.data = expected.to(dtype)
    else:
        model.load_state_dict({"0": expected})
    optimizer.param_groups[0]["lr"] = 0.0
    optimizer.step()
    assert torch.equal(master, expected)  # the others keep their unrounded digits
    assert torch.equal(param, expected.to(dtype))


@pytest.mark.parametrize(("first", "then"), [(float32, float16), (float16, float32)])
def test_model_cast_after_the_optimizer_was_made(backend, first, then):
    model = nn.ParameterList(make_params(backend, [(40,)], first))
    optimizer = under_way(model.parameters())
    model.to(then)
    optimizer.step()
    assert ("master" in optimizer.state[model[0]]) == (then == float16)
    check_step(optimizer)


@pytest.mark.parametrize("dtype", [float16, float32])
def test_tied_weight_gets_one_update(backend, dtype):
    (param,) = make_params(backend, [(40,)], dtype)
    with pytest.warns(UserWarning, match="duplicate"):
        optimizer = under_way([param, param])
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    check_step(optimizer)


@pytest.mark.parametrize("dtype", DTYPES)
def test_step_between_forward_and_backward_is_noticed(backend, dtype):
    (param,) = make_params(backend, [(40,)], dtype)
    loss = param.square().sum()
    FusedAdam([param]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_frozen_unused_and_added_parameters(backend):
    used, unused, frozen, added = make_params(backend, [(11,)] * 4, float16)
    unused.grad = frozen.grad = None
    optimizer = under_way([used, unused, frozen.requires_grad_(False)])
    before = snapshot(optimizer)
    check_step(optimizer)
    after = snapshot(optimizer)
    assert_identical(after["params"][1:], before["params"][1:])
    assert_identical(after["state"][1], before["state"][1])
    assert frozen not in optimizer.state

    optimizer.add_param_group({"params": [added], "lr": 0.2})
    give_gradients(backend, [frozen.requires_grad_()])
    optimizer.step()
    assert [optimizer.state[p]["step"].item() for p in (used, frozen, added)] == [2, 1, 1]
    check_step(optimizer)


def test_lazy_and_meta_parameters(backend):
    lazy, meta = nn.LazyLinear(3, device=backend.device), nn.Linear(5, 3, device="meta")
    optimizer = FusedAdam([*lazy.parameters(), *meta.parameters()], lr=0.5)
    lazy(backend.randn(2, 5)).sum().backward()
    meta(torch.empty(2, 5, device="meta")).sum().backward()
    before = wide(lazy.bias)
    optimizer.step()
    assert_close(lazy.bias, before - 0.5)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("master_weights", [True, False])
def test_copies_are_independent_and_step_alike(backend, duplicate, master_weights):
    (param,) = make_params(backend, [(40,)], float16)
    optimizer = under_way([param], master_weights=master_weights)
    optimizer.step()
    twin = duplicate(optimizer)
    twin.param_groups[0]["params"][0].grad = param.grad
    before = snapshot(optimizer)
    twin.step()
    assert_identical(snapshot(optimizer), before)
    optimizer.step()
    assert_identical(snapshot(twin), snapshot(optimizer))


def test_closure_and_hooks(backend):
    param = nn.Parameter(backend.randn(5))
    optimizer, calls = FusedAdam([param], lr=0.5, eps=0.0), []
    optimizer.register_step_post_hook(lambda *_: calls.append(wide(param)))
    expected = wide(param) - 0.5

    def closure():
        param.sum().backward()
        return 12.5

    with torch.no_grad():
        assert optimizer.step(closure) == 12.5
    assert_close(calls[0].float(), expected)


@pytest.mark.parametrize("fault", ["sparse", "shape", "lr"])
def test_bad_step_is_refused_before_anything_changes(backend, fault):
    good, bad = make_params(backend, [(4, 3)] * 2, float16)
    optimizer = under_way([{"params": [good]}, {"params": [bad]}])
    if fault == "sparse":
        bad.grad, error, text = bad.grad.to_sparse(), TypeError, "sparse gradient"
    elif fault == "shape":
        bad.grad.data, error, text = bad.grad[:2], ValueError, "the gradient .* must have shape"
    else:
        optimizer.param_groups[1]["lr"], error, text = math.inf, ValueError, "lr must be finite"
    before = snapshot(optimizer)
    with pytest.raises(error, match=text):
        optimizer.step()
    assert_identical(snapshot(optimizer), before)
    assert not +backend.launches


@pytest.mark.parametrize(
    ("key", "change", "error", "text"),
    [
        ("exp_avg", lambda t: t[:2], ValueError, "exp_avg .* must have shape"),
        ("exp_avg_sq", lambda t: t.half(), TypeError, "exp_avg_sq .* must be torch.float32"),
        ("exp_avg_sq", lambda t: t.to("meta"), ValueError, "exp_avg_sq .* is on meta"),
        ("step", lambda t: t.expand(2), ValueError, "step .* must have shape"),
    ],
)
def test_damaged_state_never_reaches_a_kernel(backend, key, change, error, text):
    (param,) = make_params(backend, [(4, 3)], float32)
    optimizer = FusedAdam([param])
    optimizer.state[param][key] = change(optimizer.state[param][key])
    with pytest.raises(error, match=text):
        optimizer.step()
    assert not +backend.launches


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"lr": -1.0}, ValueError, "lr"),
        ({"lr": math.nan}, ValueError, "lr"),
        ({"lr": "0.1"}, TypeError, "lr"),
        ({"lr": torch.ones(2)}, ValueError, "lr"),
        ({"betas": 0.9}, ValueError, "betas"),
        ({"betas": (0.9, 1.0)}, ValueError, r"betas\[1\]"),
        ({"eps": -1e-8}, ValueError, "eps"),
        ({"weight_decay": math.inf}, ValueError, "weight_decay"),
        ({"amsgrad": True}, ValueError, "amsgrad"),
        ({"params": [nn.Parameter(torch.ones(2, dtype=torch.cfloat))]}, TypeError, "complex"),
    ],
)
def test_bad_group_is_refused(options, error, text):
    optimizer = FusedAdam([nn.Parameter(torch.ones(2))])
    with pytest.raises(error, match=text):
        optimizer.add_param_group({"params": [nn.Parameter(torch.ones(2))], **options})
    assert len(optimizer.param_groups) == len(optimizer.state) == 1

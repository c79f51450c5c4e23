"""Compact state under MixedPrecision."""

import copy
import functools
import gc
import pickle

import pytest
import torch
from torch import bfloat16, float16, float32, nn

import apex.amp
from halfstep.amp import LossScaler, MixedPrecision
from halfstep.optimizers import FusedAdam
from tests.amp.models import LEVELS, Weights
from tests.optimizers.compact.states import HALVES, KERNEL, check_step, exact, place_of
from tests.optimizers.reference import assert_identical, through_a_file, wide
from tests.support.compare import assert_close
from tools.benchmark.runner import peak_bytes

COMPACT = functools.partial(FusedAdam, compact=True)
ORDERS = [("model", "mp"), ("mp", "model")]


class Run:
    def __init__(self, device, level="O2", optimizer=COMPACT, seed=0, **options):
        torch.manual_seed(seed)
        self.model = Weights(device, (65, 64), (4099,), (7,))
        self.start = [wide(param) for param in self.model]
        self.optimizer = optimizer(self.model.parameters(), lr=0.01)
        options.setdefault("loss_scale", LossScaler(256.0, growth_interval=3))
        self.mp = MixedPrecision(self.model, self.optimizer, level, cast_inputs=False, **options)

    def backward(self, step, factor=1.0):
        generator = torch.Generator().manual_seed(step)
        grads = [torch.randn(p.shape, generator=generator).to(p.device) for p in self.model]
        self.mp.backward(self.model(grads) * factor)

    def train(self, steps):
        for step in steps:
            self.backward(step, torch.inf if step == 1 else 1.0)
            assert self.mp.step().skipped == (step == 1)
        return self

    def state(self):
        return through_a_file({"model": self.model.state_dict(), "mp": self.mp.state_dict()})

    def load(self, state, order=ORDERS[0]):
        for key in order:
            getattr(self, key).load_state_dict(state[key])
        return self

    def weights(self):
        return torch.cat([wide(value).flatten() for value in self.mp.fp32_state_dict().values()])


def assert_has_24_bits(actual, expected, dtype):
    bound = (place_of(expected, dtype) / 256).clamp(min=2**-25)
    assert ((wide(actual) - expected).abs() <= bound).all()


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("unscales", [False, True])
def test_a_step_unscales_and_clips(backend, dtype, unscales):
    model = Weights(backend.device, (65, 64), (4099,))
    optimizer = COMPACT(model.parameters(), lr=0.01, eps=0.01)
    mp = MixedPrecision(model, optimizer, "O2", dtype=dtype, loss_scale=8.0, max_grad_norm=2.0)

    def step():
        if unscales:
            mp.unscale_()
        mp.step()

    for _ in range(2):
        mp.backward(model([backend.randn(*param.shape) for param in model]))
        norm = torch.cat([wide(param.grad).flatten() for param in model]).norm()
        check_step(optimizer, step, divisor=norm / 2)
    backend.assert_ran("amp/scaled_norms", KERNEL)


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("order", ORDERS)
def test_a_skip_changes_nothing_and_resuming_is_bit_for_bit(backend, level, order):
    run = Run(backend.device, level, max_grad_norm=1.0).train([0])
    before, saved = run.state(), run.train([1]).state()
    assert_identical(saved["model"], before["model"])
    assert_identical(saved["mp"]["optimizer"], before["mp"]["optimizer"])
    assert saved["mp"]["version"] == 2
    resumed = Run(backend.device, level, seed=1, max_grad_norm=1.0).load(saved, order)
    assert_identical(resumed.train([2, 3]).state(), run.train([2, 3]).state())
    backend.assert_ran(KERNEL)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    ("level", "kind"), [("O2", FusedAdam), ("O2", torch.optim.AdamW), ("O1", COMPACT)]
)
def test_a_compact_checkpoint_goes_on_with_every_digit(backend, dtype, order, level, kind):
    run = Run(backend.device, dtype=dtype).train(range(3))
    resumed = Run(backend.device, level, kind, seed=1, dtype=dtype).load(run.state(), order)
    assert torch.equal(resumed.weights(), run.weights())
    before = run.weights()
    moved = [each.train([3]).weights() - before for each in (resumed, run)]
    assert (moved[0] - moved[1]).norm() < 0.02 * moved[1].norm()
    assert resumed.state()["mp"]["version"] == (2 if kind is COMPACT else 1)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("kind", [FusedAdam, torch.optim.AdamW])
def test_a_full_checkpoint_goes_on_compact(backend, order, kind):
    run = Run(backend.device, optimizer=kind).train(range(3))
    resumed = Run(backend.device, seed=1).load(run.state(), order)
    assert_has_24_bits(resumed.weights(), before := run.weights(), float16)
    moved = [each.train([3]).weights() - before for each in (resumed, run)]
    assert (moved[0] - moved[1]).norm() < 0.03 * moved[1].norm()


@pytest.mark.parametrize("dtype", HALVES)
def test_every_way_to_fp32_includes_the_remainder(backend, dtype):
    run = Run(backend.device, dtype=dtype)
    param = run.model[0]
    assert_has_24_bits(run.mp.fp32_state_dict()["0"], run.start[0], dtype)
    expected, before = exact(param, run.train([0]).optimizer.state[param]), run.state()

    views = [run.mp.fp32_state_dict()["0"], next(run.mp.master_params()).clone()]
    views.append(copy.deepcopy(next(run.mp.master_params())))
    with run.mp.fp32_model():
        views.append(param.detach().clone())
    assert_identical(run.state(), before)
    run.mp.release()
    for view in (*views, param):
        assert view.dtype == float32
        assert_close(view, expected, terms=0, roundings=2)
    assert "remainder" not in run.optimizer.state[param]


@pytest.mark.parametrize("edit", ["fp32_model", "load_state_dict", "master_params"])
def test_an_edit_in_fp32_keeps_24_bits(backend, edit):
    run = Run(backend.device, dtype=bfloat16)
    held = next(run.mp.master_params())
    run.train([0])
    assert torch.equal(held, run.mp.fp32_state_dict()["0"])  # it follows the steps
    values = backend.randn(65, 64)
    if edit == "fp32_model":
        with run.mp.fp32_model():
            run.model[0].data.copy_(values)
    elif edit == "load_state_dict":
        run.model.load_state_dict({"0": values}, strict=False)
    else:
        held.data[:].copy_(values)
    assert torch.equal(run.model[0], values.bfloat16())
    assert_has_24_bits(run.mp.fp32_state_dict()["0"], wide(values), bfloat16)


@pytest.mark.parametrize(("level", "kind"), [("O2", COMPACT), ("O3", COMPACT), ("O3", FusedAdam)])
def test_masters_that_are_kept_clip_at_every_step(backend, level, kind):
    run = Run(backend.device, level, kind)
    masters = list(run.mp.master_params())
    for step in range(3):
        run.backward(step)
        run.mp.unscale_()
        nn.utils.clip_grad_norm_(masters, 1.0)
        assert run.mp.step().grad_norm.item() == pytest.approx(1, abs=1e-4)


def test_masters_have_their_values_in_a_step_hook_in_fp32_model_and_in_a_copy(backend):
    run, seen = Run(backend.device), []
    held = next(run.mp.master_params())
    twin = copy.deepcopy(run)
    with run.mp.fp32_model():
        assert torch.equal(held, run.model[0])
    run.optimizer.register_step_post_hook(
        lambda *_: seen.extend([held.clone(), next(run.mp.master_params()).clone()])
    )
    assert_identical(seen, [run.train([0]).mp.fp32_state_dict()["0"]] * 2)
    next(twin.mp.master_params()).copy_(values := backend.randn(65, 64))
    assert_has_24_bits(twin.mp.fp32_state_dict()["0"], wide(values), float16)


def test_a_resized_weight_keeps_the_digits_of_its_old_rows(backend):
    run = Run(backend.device).train([0])
    expected = run.mp.fp32_state_dict()["0"]
    run.model[0].data = torch.cat([run.model[0].data, run.model[0].data[:3]])
    run.mp.release()
    assert torch.equal(run.model[0][:65], expected)


def test_an_unfrozen_weight_takes_its_digits_from_the_host(backend):
    model = Weights(backend.device, (4096,), (4096,))
    start = wide(model[1].requires_grad_(False))
    optimizer = COMPACT(model.parameters(), lr=0.0)
    mp = MixedPrecision(model, optimizer, "O2", dtype=bfloat16)
    model[1].requires_grad_()
    mp.backward(model([backend.randn(4096)] * 2))
    mp.step()
    assert_has_24_bits(exact(model[1], optimizer.state[model[1]]), start, bfloat16)


@pytest.mark.parametrize(
    ("kind", "level", "dtype"),
    [
        (None, "O2", float16),
        (None, "O2", bfloat16),
        (None, "O1", float16),
        (FusedAdam, "O2", bfloat16),
        (COMPACT, "O2", float16),
        (COMPACT, "O2", bfloat16),
        (torch.optim.SGD, "O2", float16),
    ],
)
@pytest.mark.parametrize("is_gone", [False, True])
def test_wrapping_again_keeps_the_digits(backend, kind, level, dtype, is_gone):
    run = Run(backend.device).train([0])
    expected = run.weights()
    if is_gone:
        del run.mp
        gc.collect()
    optimizer = run.optimizer if kind is None else kind(run.model.parameters(), lr=0.1)
    run.mp = MixedPrecision(run.model, optimizer, level, dtype=dtype)
    assert_has_24_bits(run.weights(), expected, dtype)


def test_a_pickle_in_mid_step_goes_on_alike(backend):
    run = Run(backend.device).train([0])
    twin = pickle.loads(pickle.dumps(run))
    for each in (run, twin):
        each.backward(2)
        each.mp.unscale_()
        nn.utils.clip_grad_norm_(each.mp.master_params(), 0.5)
        each.mp.step()
    assert_identical(twin.state(), run.state())


@pytest.mark.extended
@pytest.mark.parametrize("kind", [COMPACT, FusedAdam])
def test_unscaling_and_a_step_can_be_compiled(kind):
    torch.compiler.reset()
    run, eager = (Run("cpu", "O2", kind) for _ in range(2))

    def finish(mp):
        mp.unscale_()
        mp.step()

    for each, call in [(run, torch.compile(finish, backend="eager")), (eager, finish)]:
        each.backward(0)
        call(each.mp)
    assert_identical(run.state(), eager.state())


def test_under_apex_amp_the_weights_follow_their_masters(backend):
    model = nn.Linear(64, 64, bias=False, device=backend.device)
    optimizer = COMPACT(model.parameters(), lr=0.25)
    apex.amp.initialize(model, optimizer, opt_level="O2", loss_scale=1.0, verbosity=0)
    for _ in range(2):
        model.weight.data.fill_(1.0)
        output = model(torch.ones(1, 64, device=backend.device))
        with apex.amp.scale_loss(output.sum(), optimizer) as loss:
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        assert (model.weight - 0.75).abs().max() < 0.01
    backend.assert_ran(KERNEL)


@pytest.mark.extended
@pytest.mark.parametrize("backend", ["torch", "simd"], indirect=True)
def test_no_fp32_copy_is_made_to_wrap_step_or_load(backend):
    size, tensors = 2**20, 8
    made = {}

    def build():
        made["model"] = model = Weights("cpu", *[(size,)] * tensors)
        made["optimizer"] = COMPACT(model.parameters())

    def build_and_wrap():
        build()
        made["mp"] = MixedPrecision(made["model"], made["optimizer"], "O2", max_grad_norm=1.0)

    cpu, chunk = torch.device("cpu"), 10 * 2**20 * max(1, torch.get_num_threads() // 2)
    # Memory that is freed during a measurement counts only if it was also allocated during it.
    unwrapped = peak_bytes(build, cpu)
    made.clear()
    assert peak_bytes(build_and_wrap, cpu) - unwrapped < chunk

    model, mp = made["model"], made["mp"]
    mp.backward(sum(param.float().mean() for param in model))
    assert peak_bytes(mp.step, cpu) < chunk
    twin = Weights("cpu", *[(size,)] * tensors)
    full = MixedPrecision(twin, FusedAdam(twin.parameters()), "O2")
    for source, target in [(mp, mp), (full, mp), (mp, full)]:
        load = functools.partial(target.load_state_dict, source.state_dict())
        remainders = size * tensors * (target is full)  # which wait for the weights' own load
        assert peak_bytes(load, cpu) < chunk + remainders
    assert peak_bytes(lambda: list(mp.master_params()), cpu) < 1000

    made.clear()
    peak = peak_bytes(lambda: build_and_wrap() or made["mp"].release(), cpu)
    assert peak < 7.13 * size * tensors + chunk  # which is what a step takes

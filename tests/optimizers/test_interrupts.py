"""Ctrl-C inside a step leaves a whole step or none, or else the next use says so."""

import contextlib
import copy
import functools
import itertools
import linecache
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch import nn

from apex import optimizers as apex
from apex.contrib import optimizers as contrib
from halfstep.amp import MixedPrecision
from halfstep.core.optimizer_state.interrupts import whole_step
from halfstep.optimizers import FusedAdam
from halfstep.optimizers.update import Update
from tests.optimizers.reference import assert_identical

KINDS = {
    "FusedAdam": FusedAdam,
    "apex": apex.FusedAdam,
    "2019": contrib.FusedAdam,
    "lamb": apex.FusedLAMB,
    "sgd": functools.partial(apex.FusedSGD, momentum=0.9),
    "fp16": lambda groups, lr: contrib.FP16_Optimizer(torch.optim.AdamW(groups, lr=lr)),
}
pytestmark = pytest.mark.usefixtures("default_sigint")
each_kind = pytest.mark.parametrize("kind", KINDS)


def ctrl_c(times=1):
    for _ in range(times):
        signal.raise_signal(signal.SIGINT)


class Run:
    def __init__(self, kind="FusedAdam", device="cpu"):
        self.params = [nn.Parameter(torch.ones(3, device=device).half()) for _ in range(2)]
        self.optimizer = KINDS[kind]([{"params": [param]} for param in self.params], lr=0.1)
        for param in self.params:
            param.grad = torch.ones_like(param)

    def state(self):
        return copy.deepcopy([[p.detach() for p in self.params], self.optimizer.state_dict()])

    def step(self, at=None, strike=None):
        """Call ``strike`` before line number ``at`` of those that our packages run. Count them."""
        lines = itertools.count()

        def trace(frame, event, _):
            if not frame.f_globals.get("__name__", "").startswith(("halfstep.", "apex.")):
                return None
            # Raising from a tracer at the end of a `with` skips __exit__, as no signal can.
            source = linecache.getline(frame.f_code.co_filename, frame.f_lineno).lstrip()
            if event == "line" and not source.startswith("with ") and next(lines) == at:
                strike()
            return trace

        earlier = sys.gettrace()
        sys.settrace(trace)
        try:
            self.optimizer.step()
        finally:
            sys.settrace(earlier)
        return next(lines)


def unbroken(kind, device="cpu"):
    """The states before and after a step, and its number of lines once caches are filled."""
    Run(kind, device).optimizer.step()
    run = Run(kind, device)
    lines = run.step()
    return Run(kind, device).state(), run.state(), lines


def points_among(lines, config):
    """With --slow every line. Else the ends, where the handler is swapped, and some between."""
    stride = 1 if config.getoption("--slow") else lines // 15
    return {*range(20), *range(0, lines, stride), *range(lines - 12, lines)}


def is_identical(first, second):
    try:
        assert_identical(first, second)
    except AssertionError:
        return False
    return True


@each_kind
def test_ctrl_c_at_any_line_leaves_a_whole_step_or_none(backend, kind, pytestconfig):
    before, after, lines = unbroken(kind, backend.device)
    for at in points_among(lines, pytestconfig):
        run = Run(kind, backend.device)
        with pytest.raises(KeyboardInterrupt):
            run.step(at, ctrl_c)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        assert torch.is_grad_enabled()
        if not is_identical(run.state(), after):
            assert_identical(run.state(), before)
            run.optimizer.step()
            assert_identical(run.state(), after)


@each_kind
@pytest.mark.filterwarnings("ignore:the last step was stopped")
def test_a_second_ctrl_c_stops_the_step_and_the_next_one_says_so(kind, pytestconfig):
    before, after, lines = unbroken(kind)
    torn = 0
    for at in points_among(lines, pytestconfig):
        run = Run(kind)
        with pytest.raises(KeyboardInterrupt):
            run.step(at, lambda: ctrl_c(2))
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        assert torch.is_grad_enabled()
        if not any(is_identical(run.state(), whole) for whole in (before, after)):
            torn += 1
            with pytest.raises(RuntimeError, match=r"by KeyboardInterrupt, .* load a checkpoint"):
                run.optimizer.step()
    assert torn


def tear(run, kind, error=torch.OutOfMemoryError):
    def fail():
        raise error

    with pytest.raises(error):
        run.step(unbroken(kind)[2] // 2, fail)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "fp16"])
@pytest.mark.parametrize("error", [torch.OutOfMemoryError, MemoryError, SystemExit])
def test_after_a_torn_step_saving_warns_and_one_step_raises(kind, error):
    tear(run := Run(kind), kind, error)
    with pytest.warns(RuntimeWarning, match=f"stopped by {error.__name__}"):
        run.state()
    with pytest.raises(RuntimeError, match="or step again"):
        run.optimizer.step()
    run.optimizer.step()
    assert all((param < 1).all() for param in run.state()[0])


@each_kind
@pytest.mark.parametrize("share", [0.3, 0.9])
def test_a_failed_cpu_allocation_tears_the_step(kind, share):
    run = Run(kind)
    with pytest.raises(RuntimeError, match="allocate"):
        run.step(int(unbroken(kind)[2] * share), lambda: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(RuntimeError, match="stopped by RuntimeError"):
        run.optimizer.step()


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "fp16"])
@pytest.mark.parametrize("error", [RuntimeError, ValueError])
def test_any_error_after_the_first_write_tears_the_step(kind, error):
    run, calls, update = Run(kind), itertools.count(), Update.run

    def fail_the_second(self):
        if next(calls):
            raise error
        update(self)

    with mock.patch.object(Update, "run", fail_the_second), pytest.raises(error):
        run.optimizer.step()
    assert run.params[0][0] < 1 == run.params[1][0]
    with pytest.raises(RuntimeError, match=f"stopped by {error.__name__}"):
        run.optimizer.step()


def under_amp(kind, level):
    model = nn.Linear(2, 1)
    optimizer = kind([{"params": [param]} for param in model.parameters()], lr=0.1)
    mp = MixedPrecision(model, optimizer, level, loss_scale=8)
    mp.backward(model(torch.ones(2)).sum())
    return optimizer, mp


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_any_error_in_another_librarys_step_tears_it(level):
    optimizer, mp = under_amp(torch.optim.AdamW, level)
    optimizer.param_groups[1]["eps"] = None  # it fails after it has updated the first group
    with pytest.raises(TypeError):
        mp.step()
    with pytest.warns(RuntimeWarning, match="stopped by TypeError"):
        mp.state_dict()
    with pytest.raises(RuntimeError, match="stopped by TypeError"):
        mp.step()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", [FusedAdam, apex.FusedLAMB])
def test_a_step_refused_under_amp_is_not_torn(kind):
    optimizer, mp = under_amp(kind, "O2")
    optimizer.param_groups[1]["eps"] = -1
    with pytest.raises(ValueError, match="eps"):
        mp.step()
    optimizer.param_groups[1]["eps"] = 1e-8
    assert not mp.step().skipped


@each_kind
def test_loading_mends_a_torn_step(kind):
    (weights, saved), after, _ = unbroken(kind)
    tear(run := Run(kind), kind)
    run.optimizer.load_state_dict(saved)
    for param, weight in zip(run.params, weights, strict=True):
        param.data.copy_(weight)
    run.optimizer.step()
    assert_identical(run.state(), after)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "fp16"])
def test_ctrl_c_stops_a_closure_at_once(kind):
    before, after, _ = unbroken(kind)
    run = Run(kind)
    with pytest.raises(KeyboardInterrupt):
        run.optimizer.step(ctrl_c)
    assert_identical(run.state(), before)
    run.optimizer.step()
    assert_identical(run.state(), after)


def test_a_refused_step_is_not_torn():
    run = Run()
    run.optimizer.param_groups[1]["eps"] = -1
    with pytest.raises(ValueError, match="eps"):
        run.optimizer.step()
    run.optimizer.param_groups[1]["eps"] = 1e-8
    run.optimizer.step()
    assert_identical(run.state(), unbroken("FusedAdam")[1])


def test_the_outermost_step_delivers_the_signal():
    first, second = Run(), Run()
    _, after, lines = unbroken("FusedAdam")

    def step_both():
        with whole_step(first.optimizer):
            first.step(lines // 2, ctrl_c)
            second.step()

    with pytest.raises(KeyboardInterrupt):
        step_both()
    assert_identical([first.state(), second.state()], [after, after])


@pytest.mark.parametrize("inside_a_step", [False, True])
def test_another_thread_steps_and_leaves_the_handler_alone(inside_a_step):
    run = Run()
    with whole_step(Run().optimizer) if inside_a_step else contextlib.nullcontext():
        handler = signal.getsignal(signal.SIGINT)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(run.optimizer.step).result()
        assert signal.getsignal(signal.SIGINT) is handler
    assert_identical(run.state(), unbroken("FusedAdam")[1])


@pytest.mark.parametrize("times", [1, 2, 3])
def test_a_program_s_own_handler_gets_every_signal(times):
    seen = []
    signal.signal(signal.SIGINT, handler := lambda number, frame: seen.append(number))
    with whole_step(Run().optimizer):
        ctrl_c(times)
        assert len(seen) == times - 1
    assert seen == [signal.SIGINT] * times
    assert signal.getsignal(signal.SIGINT) is handler


def test_any_exception_from_a_second_signal_tears_the_step():
    def stop(number, frame):
        raise StopIteration

    signal.signal(signal.SIGINT, stop)
    run = Run()
    with pytest.raises(StopIteration), whole_step(run.optimizer):
        ctrl_c(2)
    with pytest.raises(RuntimeError, match="stopped by StopIteration"):
        run.optimizer.step()


def test_a_torn_step_does_not_leave_gradients_off():
    def stop_inside_no_grad():
        torch.set_grad_enabled(False)
        ctrl_c(2)

    with torch.enable_grad():
        with pytest.raises(KeyboardInterrupt), whole_step(Run().optimizer):
            stop_inside_no_grad()
        assert torch.is_grad_enabled()


def test_an_ignored_signal_stays_so_and_a_handler_set_in_a_step_is_kept():
    run = Run()
    with whole_step(run.optimizer):
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    with whole_step(run.optimizer):
        ctrl_c(2)
    assert signal.getsignal(signal.SIGINT) is signal.SIG_IGN

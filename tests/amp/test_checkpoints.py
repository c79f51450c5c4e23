"""Saving and resuming a MixedPrecision run."""

import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import bfloat16, float32, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from halfstep.amp import LossScaler, MixedPrecision
from halfstep.optimizers import FusedAdam
from tests.amp.models import ADAMS, LEVELS, Net, Run, Weights, exact_gradients
from tests.optimizers.reference import assert_identical, through_a_file
from tests.support.backends import use_backend
from tests.support.compare import assert_close

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.mark.parametrize("kind", ADAMS)
@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("order", [("model", "mp"), ("mp", "model")], ids="-".join)
@pytest.mark.parametrize("stop", [0, 3])
def test_resumes_bit_for_bit(backend, kind, level, order, stop):
    unbroken = Run(backend.device, level, kind, max_grad_norm=1.0).train(range(stop), overflow_at=1)
    saved = through_a_file(unbroken.state())
    resumed = Run(backend.device, level, kind, seed=1, max_grad_norm=1.0).train([9])
    resumed.mp.backward(resumed.loss(9))  # loading drops this
    resumed.load(saved, order)
    assert_identical(resumed.state(), saved)
    for run in (unbroken, resumed):
        run.train(range(stop, 6))
    assert_identical(resumed.state(), unbroken.state())
    backend.assert_ran("amp/scaled_norms")


RESUME = """
import sys, torch
from tests.amp.models import ADAMS, Run
from tests.support.backends import use_backend

with use_backend(sys.argv[1]) as backend:
    states = torch.load(sys.argv[2], weights_only=True)
    runs = [Run(backend.device, "O2", kind, seed=1).load(s) for kind, s in zip(ADAMS, states)]
    torch.save([run.train(range(5, 10)).state() for run in runs], sys.argv[2])
"""


@pytest.mark.extended
def test_resumes_in_a_new_process(backend, tmp_path, pytestconfig):
    runs, file = [Run(backend.device, "O2", kind) for kind in ADAMS], tmp_path / "run.pt"
    torch.save([run.train(range(5), overflow_at=2).state() for run in runs], file)
    command = [sys.executable, "-c", RESUME, backend.name, file]
    subprocess.run(command, check=True, cwd=pytestconfig.rootpath)
    expected = [run.train(range(5, 10)).state() for run in runs]
    assert_identical(torch.load(file, weights_only=True), expected)


def one_more_step(state, device, kind):
    """The masters after a step whose gradients do not depend on the device."""
    run = Run(device, "O2", kind, seed=1).load(state)
    run.mp.backward(run.loss(0))
    torch.manual_seed(2)
    for param in run.model.parameters():
        param.grad = exact_gradients([param])[0].to(param.dtype)
    assert not run.mp.step().skipped
    return torch.cat([master.detach().flatten() for master in run.mp.master_params()])


@pytest.mark.parametrize("saved_by", ADAMS)
@pytest.mark.parametrize("loaded_by", ADAMS)
def test_moves_between_backends_and_adams(backend, saved_by, loaded_by):
    saved = through_a_file(Run(backend.device, "O2", saved_by).train(range(2)).state())
    here = one_more_step(saved, backend.device, loaded_by)
    with use_backend("torch"):
        there = one_more_step(saved, "cpu", saved_by)
        saved = through_a_file(Run("cpu", "O2", saved_by).train(range(2)).state())
        expected = one_more_step(saved, "cpu", saved_by)
    assert_close(here, there.double())
    assert_close(one_more_step(saved, backend.device, loaded_by), expected.double())


@pytest.mark.parametrize("kind", ADAMS)
def test_loading_shares_no_tensor(kind):
    source, loaded = Run("cpu", "O2", kind).train([0]), Run("cpu", "O2", kind, seed=1)
    loaded.load({"model": source.model.state_dict(), "mp": source.mp.state_dict()})
    before = loaded.state()
    source.train([1])
    assert_identical(loaded.state(), before)


@pytest.mark.parametrize("kind", ADAMS)
def test_frozen_and_unused_parameters_resume(kind):
    model = Weights("cpu", (4,), (4,), (4,))
    mp = MixedPrecision(model, kind(model.parameters()), "O2", loss_scale=4)
    mp.backward(model([1.0, 1.0, None]))
    mp.step()
    model[0].requires_grad_(False)
    fresh = Weights("cpu", (4,), (4,), (4,))
    fresh[0].requires_grad_(False)
    resumed = MixedPrecision(fresh, kind(fresh.parameters()), "O2", loss_scale=4)
    resumed.load_state_dict(through_a_file(mp.state_dict()))
    fresh.load_state_dict(model.state_dict())
    for weights, trainer in ((model, mp), (fresh, resumed)):
        weights[0].requires_grad_()
        trainer.backward(weights([0.5, 0.5, 0.5]))
        trainer.step()
    assert_identical(resumed.state_dict(), mp.state_dict())


@pytest.mark.parametrize("kind", ADAMS)
@pytest.mark.parametrize(("level", "dtype"), [("O1", torch.float16), ("O2", bfloat16)])
def test_resumes_at_another_level_or_dtype(kind, level, dtype):
    source = Run("cpu", "O2", kind).train(range(2))
    resumed = Run("cpu", level, kind, seed=1, dtype=dtype, loss_scale="dynamic")
    resumed.load({"model": source.mp.fp32_state_dict(), "mp": source.mp.state_dict()})
    assert_identical(list(resumed.mp.master_params()), list(source.mp.master_params()))
    assert resumed.state()["mp"]["scaler"]["scale"] == (1 if dtype == bfloat16 else 1024)
    assert resumed.train([2]).state()["mp"]["optimizer"]["state"]["0"]["step"] == 3


def last_state(saved):
    return saved["optimizer"]["state"]["5"]


DAMAGE = {
    "version 3, but .* upgrade": lambda s: s.update(version=3),
    "lacks 'version'": lambda s: s.pop("version"),
    "lacks 'scaler'": lambda s: s.pop("scaler"),
    "saved steps": lambda s: s.update(steps=-1),
    "saved scale": lambda s: s["scaler"].update(scale=0.0),
    "scaler's state has version 7": lambda s: s["scaler"].update(version=7),
    "lacks 'param_groups'": lambda s: s["optimizer"].pop("param_groups"),
    "'shapes' must be a list": lambda s: s.update(shapes=None),
    r"sizes \[5\], but these have \[6\]": lambda s: s["optimizer"]["param_groups"][0][
        "params"
    ].pop(),
    r"'last.bias' was saved with shape \(4,\)": lambda s: s["shapes"].__setitem__(5, (4,)),
    "lacks the state of 'last.bias'": lambda s: s["optimizer"]["state"].pop("5"),
    "'last.bias' lacks 'exp_avg'": lambda s: last_state(s).pop("exp_avg"),
    "exp_avg_sq of 'last.bias' has shape": lambda s: last_state(s).update(exp_avg_sq=torch.ones(1)),
    "master of 'last.bias' has shape": lambda s: last_state(s).update(master=torch.ones(1)),
}


@pytest.mark.parametrize("kind", ADAMS)
@pytest.mark.parametrize("text", DAMAGE)
def test_state_that_does_not_fit_is_refused_by_name(kind, text):
    saved = Run("cpu", "O2", kind).train(range(4)).state()["mp"]
    DAMAGE[text](saved)
    run = Run("cpu", "O2", kind, seed=1).train([0])
    before = run.state()
    with pytest.raises((ValueError, TypeError), match=text):
        run.mp.load_state_dict(saved)
    assert_identical(run.state(), before)


@pytest.mark.parametrize(
    ("saved_by", "loaded_by", "text"),
    [
        (FusedAdam, torch.optim.SGD, "another optimizer than SGD"),
        (FusedAdam, torch.optim.RMSprop, "lacks 'square_avg'"),
        (torch.optim.RMSprop, FusedAdam, "lacks 'exp_avg'"),
        (torch.optim.SGD, FusedAdam, "lacks 'betas'"),
    ],
)
def test_state_of_another_kind_of_optimizer_is_refused(saved_by, loaded_by, text):
    saved, run = Run("cpu", "O2", saved_by).train([0]).state(), Run("cpu", "O2", loaded_by)
    before = run.state()
    with pytest.raises(ValueError, match=text):
        run.mp.load_state_dict(saved["mp"])
    assert_identical(run.state(), before)


TORCH_OPTIMIZERS = [
    kind
    for kind in vars(torch.optim).values()
    if isinstance(kind, type) and kind not in (torch.optim.Optimizer, torch.optim.LBFGS)
]


@pytest.mark.parametrize("kind", TORCH_OPTIMIZERS)
def test_state_before_the_first_step_has_its_later_form_and_runs_no_hook(kind):
    def form(state):
        return {key: getattr(value, "shape", None) for key, value in state["state"]["0"].items()}

    model, steps = nn.Embedding(3, 2, sparse=kind is torch.optim.SparseAdam), []
    optimizer = kind(model.named_parameters())
    mp = MixedPrecision(model, optimizer, "O2", loss_scale=1)
    optimizer.register_step_post_hook(lambda *_: steps.append("own"))
    with register_optimizer_step_post_hook(lambda *_: steps.append("global")):
        before = mp.state_dict()
        mp.backward(model(torch.tensor([1])).sum())
        mp.step()
        mp.load_state_dict(after := mp.state_dict())
    assert form(before["optimizer"]) == form(after["optimizer"])
    assert steps == ["own", "global"]


class Subclass(torch.optim.AdamW):
    """Stands for an optimizer from another library."""


def test_optimizer_from_elsewhere_resumes():
    run = Run("cpu", "O2", Subclass)
    for step in range(2):
        resumed = Run("cpu", "O2", Subclass, seed=1).load(through_a_file(run.state()))
        assert_identical(resumed.train([step]).state(), run.train([step]).state())


@pytest.mark.parametrize("kind", ADAMS)
@pytest.mark.parametrize("level", ["O1", "O2", "O3"])
def test_fp32_export(backend, kind, level):
    run = Run(backend.device, level, kind).train(range(2))
    run.model.twin = run.model.last
    run.model.norm.bias.data[0] = 7.0
    exported = run.mp.fp32_state_dict()
    plain = Net()
    plain.twin = plain.last
    plain.load_state_dict(exported)
    assert {value.dtype for value in exported.values()} == {float32}
    assert exported["twin.bias"].data_ptr() == exported["last.bias"].data_ptr()
    assert plain.norm.bias[0] == 7
    assert_identical(list(plain.parameters()), list(run.mp.master_params()))
    assert torch.equal(plain.last.weight, plain.last.weight.half().float()) == (level == "O3")
    if level != "O1":  # there the weights themselves are exported, as by state_dict
        before = copy.deepcopy(exported)
        run.train([2])
        assert_identical(exported, before)


@pytest.mark.parametrize("kind", ADAMS)
def test_version_1_checkpoints_load_and_continue(backend, kind):
    """The files are never rewritten: they stand for what users have on disk."""
    saved = torch.load(FIXTURES / f"v1_{kind.__name__}.pt", weights_only=True)
    model = nn.Linear(3, 2, device=backend.device)
    mp = MixedPrecision(model, kind(model.parameters()), "O2")
    model.load_state_dict(saved["model"])
    mp.load_state_dict(saved["mp"])
    assert_identical(mp.state_dict()["optimizer"]["state"], saved["mp"]["optimizer"]["state"])

    mp.backward(model(torch.ones(1, 3, device=backend.device)).sum())
    assert mp.step().loss_scale == 512  # it grows at this step
    for master, expected in zip(mp.master_params(), saved["next_masters"], strict=True):
        assert_close(master, expected)


def test_version_1_optimizer_and_scaler_load():
    saved = torch.load(FIXTURES / "v1_parts.pt", weights_only=True)
    optimizer, scaler = FusedAdam(nn.Linear(3, 2).half().parameters()), LossScaler()
    optimizer.load_state_dict(saved["optimizer"])
    scaler.load_state_dict(saved["scaler"])
    assert_identical(optimizer.state_dict(), saved["optimizer"])
    assert scaler.state_dict() == saved["scaler"]


def test_a_resumed_run_keeps_the_limits_that_it_was_given():
    saved = Run("cpu").train(range(2)).state()
    scaler = LossScaler(1.0, min_scale=1e-4, max_scale=64, max_skipped_steps=None)
    state = Run("cpu", loss_scale=scaler).load(saved).state()["mp"]["scaler"]
    keys = ("min_scale", "max_skipped_steps", "scale", "growth_interval")
    assert [state[key] for key in keys] == [1e-4, None, 64, 3]
    default = Run("cpu", loss_scale="dynamic").load(
        {**saved, "mp": {**saved["mp"], "scaler": state}}
    )
    assert default.state()["mp"]["scaler"] == state

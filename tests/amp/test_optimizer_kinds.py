"""A saved state loads into an optimizer that can continue it. Any other refuses it whole."""

import copy
import functools
import math

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam, AdamW, SparseAdam

from apex import fp16_utils
from apex import optimizers as apex
from halfstep.amp import MixedPrecision
from halfstep.core.optimizer_state.optimizer_kind import check_same_kind
from halfstep.optimizers import FusedAdam
from tests.amp.test_checkpoints import TORCH_OPTIMIZERS
from tests.optimizers.reference import assert_identical

KINDS = {kind.__name__: kind for kind in (*TORCH_OPTIMIZERS, FusedAdam)} | {
    "AdamW": functools.partial(AdamW, weight_decay=0),
    "momentum": functools.partial(SGD, momentum=0.9),
    "ApexAdam": apex.FusedAdam,
    "ApexSGD": functools.partial(apex.FusedSGD, momentum=0.9),
    "ApexLAMB": apex.FusedLAMB,
}
FAMILIES = [{"Adam", "AdamW", "FusedAdam", "ApexAdam"}, {"SGD", "momentum", "ApexSGD"}]


class Run:
    def __init__(self, kind, steps=0, level="O2", **options):
        torch.manual_seed(0)
        self.model = nn.Embedding(3, 2, sparse=kind is SparseAdam)
        self.optimizer = kind(self.model.parameters(), **{"lr": 0.01, **options})
        self.mp = MixedPrecision(self.model, self.optimizer, level, loss_scale=4)
        self.train(steps)

    def train(self, steps):
        for _ in range(steps):
            self.mp.backward(self.model(torch.tensor([0, 2])).float().square().sum())
            self.mp.step()
        return self

    def state(self):
        return copy.deepcopy({"model": self.model.state_dict(), "mp": self.mp.state_dict()})

    def load(self, state):
        self.mp.load_state_dict(state["mp"])
        self.model.load_state_dict(state["model"])
        return self

    def refuses(self, state, text=None):
        before = self.state()
        with pytest.raises(ValueError, match=text):
            self.load(state)
        assert_identical(self.state(), before)

    def continues(self, source):
        self.load(source.state()).train(2)
        torch.testing.assert_close(*(run.mp.fp32_state_dict() for run in (self, source.train(2))))


def are_alike(first, second):
    return first == second or any({first, second} <= family for family in FAMILIES)


@pytest.mark.extended
@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("saved_by", KINDS)
def test_each_pair_continues_or_is_refused(saved_by, steps):
    saved = Run(KINDS[saved_by], steps).state()
    for loaded_by, kind in KINDS.items():
        run = Run(kind, steps, lr=0.5)
        if saved_by == "ApexAdam" and loaded_by in ("Adam", "AdamW"):  # it counts by group
            run.refuses(saved, "lacks 'step'")
        elif are_alike(saved_by, loaded_by):
            run.continues(Run(KINDS[saved_by], steps))
        else:
            run.refuses(saved, "lacks|another optimizer")


def plain(kind, steps, **options):
    param = nn.Parameter(torch.ones(3, 2))
    optimizer = kind([param], **{"lr": 0.01, **options})
    for _ in range(steps):
        param.grad = torch.ones(3, 2).to_sparse() if kind is SparseAdam else torch.ones(3, 2)
        optimizer.step()
    return optimizer


@pytest.mark.parametrize("steps", [0, 1])
def test_each_pair_of_plain_states(steps):
    optimizers = {name: plain(kind, steps) for name, kind in KINDS.items()}
    for saved_by, source in optimizers.items():
        for loaded_by, optimizer in optimizers.items():
            if are_alike(saved_by, loaded_by):
                check_same_kind(source.state_dict(), optimizer)
                continue
            with pytest.raises(ValueError, match=r"another optimizer .* load only the model's"):
                check_same_kind(source.state_dict(), optimizer)
            if loaded_by.startswith(("Fused", "Apex")):
                before = copy.deepcopy(optimizer.state_dict())
                with pytest.raises(ValueError, match=r"lacks|another optimizer"):
                    optimizer.load_state_dict(source.state_dict())
                assert_identical(optimizer.state_dict(), before)


def test_fp16_optimizer_refuses_another_kind():
    source, loaded = (fp16_utils.FP16_Optimizer(plain(kind, 0)) for kind in (SGD, AdamW))
    with pytest.raises(ValueError, match="than AdamW, with the options of SGD"):
        loaded.load_state_dict(source.state_dict())
    assert "betas" in loaded.param_groups[0]


DECAYS = {
    "Adam": (Adam, False),
    "AdamW": (AdamW, True),
    "fused": (FusedAdam, True),
    "fused_l2": (functools.partial(FusedAdam, adam_w_mode=False), False),
    "apex": (apex.FusedAdam, True),
    "apex_l2": (functools.partial(apex.FusedAdam, adam_w_mode=False), False),
}


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("loaded_by", DECAYS)
@pytest.mark.parametrize("saved_by", ["Adam", "AdamW", "fused", "fused_l2"])
def test_weight_decay_keeps_its_mode(saved_by, loaded_by, steps):
    (saver, saved_mode), (loader, mode) = DECAYS[saved_by], DECAYS[loaded_by]
    source, run = Run(saver, steps, weight_decay=0.5), Run(loader)
    takes_saved_mode = loaded_by.startswith("fused") or (saved_by, loaded_by) == ("AdamW", "Adam")
    if saved_mode == mode or takes_saved_mode:
        run.continues(source)
    else:
        run.refuses(source.state(), f"weight decay of 0.5.* adam_w_mode={saved_mode}")


@pytest.mark.parametrize("kind", [AdamW, apex.FusedAdam])
def test_a_mode_that_made_no_difference_is_not_kept(kind):
    run = Run(kind).load(Run(FusedAdam, 1, adam_w_mode=False).state())
    run.optimizer.param_groups[0]["weight_decay"] = 0.5
    Run(kind).continues(run)
    Run(FusedAdam).continues(run)


def test_torch_cannot_continue_without_bias_correction():
    Run(AdamW).refuses(Run(FusedAdam, 1, bias_correction=False).state(), "bias_correction=False")


class SignDescent(torch.optim.Optimizer):
    """Stands for another library's optimizer. A step adds options that torch's have too."""

    def __init__(self, params, lr, **options):
        super().__init__(params, {"lr": lr, **options})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group.update(d=1.0, rho=0.5)
            for param in group["params"]:
                average = self.state[param].setdefault("exp_avg", torch.zeros_like(param))
                param.sub_(average.lerp_(param.grad, 0.1).sign(), alpha=group["lr"])


ADAM_LIKE = {"betas": (0.9, 0.99), "eps": 1e-8, "weight_decay": 0.1}


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize(
    "options", [{}, ADAM_LIKE, ADAM_LIKE | {"amsgrad": False}, {"eps": None}, {"floor": math.nan}]
)
def test_an_unknown_optimizer_loads_its_own_state(options, steps):
    Run(SignDescent, **options).continues(Run(SignDescent, steps, **options))


def test_an_unknown_optimizer_and_a_plainly_different_one_refuse_each_other():
    Run(SignDescent).refuses(Run(AdamW).state(), "than SignDescent")
    Run(AdamW).refuses(Run(SignDescent, betas=(0.9, 0.99)).state(), "than AdamW")
    with pytest.raises(ValueError, match="than AdamW"):
        check_same_kind(plain(SignDescent, 1, **ADAM_LIKE).state_dict(), plain(AdamW, 0))


def test_an_adam_of_another_library_continues_in_torch():
    source = Run(AdamW, 2)
    saved = source.state()
    (group,) = saved["mp"]["optimizer"]["param_groups"]
    for key in group.keys() - {"params", "lr", *ADAM_LIKE}:
        del group[key]
    resumed = Run(AdamW).load(saved).train(1)
    assert_identical(resumed.state(), source.train(1).state())


NAN = math.nan
BROKEN_OPTIONS = [
    *(("lr", value) for value in (NAN, math.inf, -math.inf, torch.tensor(NAN))),
    *(("betas", value) for value in ((NAN, 0.9), [0.9, NAN], (torch.tensor(NAN),) * 2)),
    *((key, NAN) for key in ("eps", "weight_decay", "momentum", "initial_lr", "max_lr")),
    ("lr", torch.tensor([math.inf])),
    ("initial_lr", math.inf),
    ("step", NAN),
    ("step", -1),
]


@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize("name", KINDS)
def test_a_broken_option_is_refused(name, steps):
    run, good = Run(KINDS[name], 1), Run(KINDS[name], steps).state()
    for key, value in BROKEN_OPTIONS:
        saved = copy.deepcopy(good)
        (group,) = saved["mp"]["optimizer"]["param_groups"]
        if key != "betas" or key in group:
            group[key] = value
            run.refuses(saved, key)


@pytest.mark.parametrize("step", [NAN, -1, torch.tensor(NAN), torch.tensor(-2.0)], ids=str)
@pytest.mark.parametrize("name", ["AdamW", "FusedAdam", "ApexAdam", "Adafactor", "SparseAdam"])
def test_a_broken_step_count_is_refused(name, step):
    saved = Run(KINDS[name], 2).state()
    saved["mp"]["optimizer"]["state"]["0"]["step"] = step
    Run(KINDS[name], 1).refuses(saved, "step .* not negative")

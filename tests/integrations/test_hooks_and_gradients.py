"""Code that runs between backward and the step sees, and edits, the true gradients."""

import functools

import pytest
import torch
from torch import float16, nn

from tests.integrations.compare import assert_moved_alike, weights
from tests.integrations.trainer_runs import Trainer, bert, train, transformers
from tests.optimizers.reference import assert_identical


def replace(model, head):
    head.weight.grad = head.weight.grad * 3


EDITS = {
    "clip": lambda model, head: nn.utils.clip_grad_norm_(model.parameters(), 0.1),
    "add": lambda model, head: head.weight.grad.add_(head.weight.detach()),
    "replace": replace,
    "backward": lambda model, head: head.weight.float().square().sum().backward(),
}

# At O2, a plain backward is refused; a test below has that.
CASES = pytest.mark.parametrize(
    ("level", "edit"),
    [(None, edit) for edit in EDITS] + [("O2", edit) for edit in ("clip", "add", "replace")],
)


def looking_and(edit, norms):
    """The norms are taken after the edit, so that it meets gradients which nothing has read."""

    def act(model, head):
        EDITS[edit](model, head)
        norms.append(head.weight.grad.float().norm().item())

    return act


def assert_follows(run, start, edit):
    """``run`` takes whether to use halfstep, and what to do. It returns the trained model."""
    norms = [], []
    # The stock run goes first: on transformers 4.57, it would inherit fp16 from ours.
    stock, ours = run(False, looking_and(edit, norms[1])), run(True, looking_and(edit, norms[0]))
    assert norms[0] and norms[0] == pytest.approx(norms[1], rel=20 * torch.finfo(float16).eps)
    assert_moved_alike(weights(ours), weights(stock), weights(start), float16)


def in_transformers(device, level, folder, place, is_ours, act):
    def hook(*args, **kwargs):
        act(model, model.classifier)

    def training_step(self, *args):
        loss = base.training_step(self, *args)
        hook()
        return loss

    model, base = bert(), Trainer if is_ours else transformers.Trainer
    kind, keywords = base, {"opt_level": level, "loss_scale": 1024.0} if is_ours else {}
    if place == "training_step":
        kind = type("Own", (base,), {place: training_step})
    else:
        keywords["callbacks"] = [type("Own", (transformers.TrainerCallback,), {place: hook})]
    train(model, folder, device, kind, keywords, fp16=is_ours, max_steps=3)
    return model


@pytest.mark.extended
@CASES
@pytest.mark.parametrize("place", ["training_step", "on_substep_end", "on_pre_optimizer_step"])
def test_in_transformers(backend, level, place, edit, tmp_path):
    run = functools.partial(in_transformers, backend.device, level, tmp_path, place)
    assert_follows(run, bert(), edit)


def in_lightning(device, level, optimizer, place, is_ours, act):
    from tests.integrations import test_lightning as runs

    def hook(self, *args, **kwargs):
        act(self, self.head)

    def training_step(self, batch, index):
        self.optimizers().zero_grad()
        for half in batch.chunk(2):
            self.manual_backward(self.loss(half))
            if place == "by hand":
                hook(self)
        self.optimizers().step()
        if place != "by hand":
            hook(self)

    is_manual = place.startswith("by hand")
    members = {"training_step": training_step} if is_manual else {place: hook}
    module = type("Own", (runs.Regressor,), members)(getattr(runs, optimizer))
    module.automatic_optimization = not is_manual
    plugin = runs.HalfstepPrecision(level, loss_scale=1024.0) if is_ours else None
    runs.fit(module, device, plugin, max_epochs=1, **({} if is_manual else runs.clipped()))
    return module


def assert_lightning_follows(edit, *options):
    from tests.integrations.test_lightning import Regressor

    assert_follows(functools.partial(in_lightning, *options), Regressor(), edit)


@pytest.mark.extended
@CASES
@pytest.mark.parametrize("optimizer", ["FUSED", "ADAMW"])
@pytest.mark.parametrize(
    "place",
    ["on_after_backward", "on_before_optimizer_step", "configure_gradient_clipping", "by hand"],
)
def test_in_lightning(backend, level, place, optimizer, edit):
    assert_lightning_follows(edit, backend.device, level, optimizer, place)


@pytest.mark.parametrize("optimizer", ["FUSED", "ADAMW"])
@pytest.mark.parametrize("place", ["on_train_batch_end", "by hand, after the step"])
def test_lightning_s_step_leaves_the_clipped_gradients(backend, place, optimizer):
    assert_lightning_follows("replace", backend.device, None, optimizer, place)


@pytest.mark.parametrize("trainer", ["transformers", "lightning"])
def test_at_o2_a_plain_backward_raises_before_a_weight_moves(trainer, tmp_path):
    def act(model, head):
        seen.setdefault(model, weights(model))
        EDITS["backward"](model, head)

    seen = {}
    with pytest.raises(RuntimeError, match=r"a plain backward\(\)"):
        if trainer == "transformers":
            in_transformers("cpu", "O2", tmp_path, "training_step", True, act)
        else:
            in_lightning("cpu", "O2", "FUSED", "on_after_backward", True, act)
    ((model, before),) = seen.items()
    assert_identical(weights(model.half()), before)

"""Users' code around the fused optimizer step sees and changes what it would in fairseq."""

import functools
import inspect
import textwrap

import fairseq.trainer
import pytest
from fairseq.optim import FP16Optimizer
from fairseq.optim.adam import Adam
from fairseq.trainer import Trainer

from halfstep.integrations.fairseq._optimizer import fuse_optimizer
from tests.cross_package.clients.fairseq_optimizers import (
    WITH_MASTERS,
    Criterion,
    Model,
    Task,
    assert_same,
    assert_same_step,
    config_of,
    grads_of,
    on_each_backend,
    pair,
    plain_fairseq,  # noqa: F401
    precision_of,
    sample,
    take_step,
)


def look_and_edit(optimizer):
    """Keeps the gradients that the optimizer has, and then changes one."""
    params = list(optimizer.params)
    vars(optimizer).setdefault("seen", []).append(grads_of(params))
    params[0].grad.data.mul_(3)


def looking_at(method):
    def looking(optimizer, *args, **kwargs):
        look_and_edit(optimizer)
        return method(optimizer, *args, **kwargs)

    return functools.wraps(method)(looking)


class SteppingTask(Task):
    def optimizer_step(self, optimizer, model, update_num):
        look_and_edit(optimizer)
        optimizer.step()
        optimizer.seen.append([param.detach().clone() for param in optimizer.params])


class ClippingTask(Task):
    def train_step(self, sample, model, criterion, optimizer, update_num, ignore_grad=False):
        result = super().train_step(sample, model, criterion, optimizer, update_num, ignore_grad)
        optimizer.multiply_grads(0.5)
        look_and_edit(optimizer)
        if not hasattr(optimizer, "_grad_scaler"):  # which unscales only once a step
            optimizer.seen.append(optimizer.clip_grad_norm(1e3))
        look_and_edit(optimizer)
        return result


class ClippingTrainer(Trainer):
    def clip_grad_norm(self, clip_norm):
        look_and_edit(self.optimizer)
        return super().clip_grad_norm(clip_norm)


def edited_trainer(line="look_and_edit(self.optimizer)"):
    """As in a copy of fairseq with a line added to its trainer.py."""
    source, mark = textwrap.dedent(inspect.getsource(Trainer.train_step)), "# clip grads"
    assert mark in source
    names = {**vars(fairseq.trainer), "look_and_edit": look_and_edit}
    exec(source.replace(mark, line), names)
    return type("Trainer", (Trainer,), {"train_step": names["train_step"]})


@on_each_backend(among=("emulator", "cuda"))  # no backend has a part in this choice
@pytest.mark.parametrize(
    "place",
    ["optimizer_step", "train_step", "subclass", "edited", "hook", "instance", "patched class"],
)
def test_user_code_sees_and_changes_what_it_would_in_fairseq(
    backend, precision, place, monkeypatch
):
    task = {"optimizer_step": SteppingTask, "train_step": ClippingTask}.get(place, Task)
    kind = edited_trainer() if place == "edited" else ClippingTrainer
    kind = kind if place in ("subclass", "edited") else Trainer
    ours, plain = pair(backend, precision, 8.0, kind, task)
    for optimizer in (ours.optimizer, plain.optimizer):
        if place == "hook":
            optimizer.optimizer.register_step_pre_hook(lambda *_, o=optimizer: look_and_edit(o))
        elif place == "instance":
            optimizer.step = functools.partial(looking_at(type(optimizer).step), optimizer)
    if place == "patched class":
        stock = type(plain.optimizer)
        monkeypatch.setattr(stock, "step", looking_at(stock.step))
    for seed in range(2):
        assert_same_step(ours, plain, precision, sample(seed))
    assert_same(ours.optimizer.seen, plain.optimizer.seen, precision_of(precision))
    backend.assert_ran("amp/scaled_norms", "optimizers/adam")


@on_each_backend("fp32", "amp", among=("emulator", "cuda"))
def test_a_trainer_that_multiplies_twice(backend, precision):
    kind = edited_trainer("self.optimizer.multiply_grads(0.5)")
    assert_same_step(*pair(backend, precision, 8.0, kind), precision, sample(0))


@on_each_backend("fp16", among=("emulator", "cuda"))
@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (Adam, "step"),
        (fairseq.utils, "clip_grad_norm_"),
        (fairseq.optim.FairseqOptimizer, "multiply_grads"),
        (FP16Optimizer, "_sync_fp32_params_to_fp16"),
    ],
    ids=["adam", "clipping", "multiplying", "masters"],
)
def test_a_patch_of_what_the_kernels_replace_still_runs(
    backend, precision, owner, name, monkeypatch
):
    calls, function = [], getattr(owner, name)
    patch = functools.wraps(function)(lambda *args: calls.append(1) or function(*args))
    monkeypatch.setattr(owner, name, patch)
    cfg = config_of(backend.device.type, precision, ())
    trainer = Trainer(cfg, Task(cfg.task), Model(), Criterion(None))
    reason = fuse_optimizer(trainer)
    take_step(trainer, sample(0))
    assert calls
    assert f".{name} has been patched" in reason


@on_each_backend(*WITH_MASTERS)
def test_the_masters_gradients_are_made_for_whoever_asks(backend, precision):
    ours, plain = pair(backend, precision, 8.0)

    def through_fp32_params(optimizer):
        masters = optimizer.fp32_params
        return masters.values() if isinstance(masters, dict) else masters

    for seed, masters_of in enumerate([through_fp32_params, lambda optimizer: optimizer.params]):
        assert_same_step(ours, plain, precision, sample(seed, unused=1))
        assert_same(*(grads_of(masters_of(each.optimizer)) for each in (ours, plain)))
    assert_same_step(ours, plain, precision, sample(2))
    for trainer in (ours, plain):
        trainer.zero_grad()
    assert_same(*(grads_of(each.optimizer.params) for each in (ours, plain)))


@on_each_backend("fp32", "fp16", "flat-fp16")
def test_changes_between_steps_count_as_in_fairseq(backend, precision):
    def edit_a_weight(trainer):  # which a master overwrites
        trainer.get_model().weights[0].data.fill_(2)

    def replace_a_masters_memory(trainer):
        master = trainer.optimizer.optimizer.param_groups[0]["params"][0]
        master.data = master.data * 0.5

    def clear_the_state(trainer):
        trainer.optimizer.optimizer.state.clear()

    def freeze_the_last_weight(trainer):
        trainer.get_model().weights[-1].requires_grad_(False)

    def swap_adam(trainer):
        trainer.optimizer.optimizer = Adam(list(trainer.optimizer.params), lr=0.1, eps=0.1)

    ours, plain = pair(backend, precision, 8.0)
    assert_same_step(ours, plain, precision, sample(0))
    changes = edit_a_weight, replace_a_masters_memory, clear_the_state, freeze_the_last_weight
    for seed, change in enumerate([*changes, swap_adam], 1):
        change(ours), change(plain)
        assert_same_step(ours, plain, precision, sample(seed))


@on_each_backend("fp16")
def test_a_users_own_wrapper_is_left_as_it_is(backend, precision, monkeypatch):
    own = type("Own", (FP16Optimizer,), {})
    monkeypatch.setattr(fairseq.optim, "FP16Optimizer", own)
    ours, plain = pair(backend, precision, 8.0)
    assert_same_step(ours, plain, precision, sample(0))
    assert type(ours.optimizer) is own
    backend.assert_ran("optimizers/adam")

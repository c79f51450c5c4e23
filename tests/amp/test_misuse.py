"""Whatever is done with a wrapped model either trains it, or raises an error with the cure."""

import copy
import pickle
import signal

import pytest
import torch
from torch import bfloat16, nn, optim
from torch.nn.utils import parametrizations, parametrize

from halfstep.amp import DivergenceError, LossScaler, MixedPrecision
from halfstep.optimizers import FusedAdam
from tests.amp.models import ADAMS, LEVELS, Run, Weights
from tests.amp.test_fp32_model import tiny_bert
from tests.optimizers.reference import assert_identical

USE_MP = r"mp\.backward.*mp\.step"
WRAP_AGAIN = r"mp\.release\(\), then build a new optimizer"


def plain_step(run):
    run.loss(0).backward()
    run.optimizer.step()
    run.optimizer.zero_grad()


@pytest.mark.parametrize("kind", ADAMS)
@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize(
    "options",
    [{}, {"dtype": bfloat16}, {"dtype": bfloat16, "loss_scale": 4}, {"max_grad_norm": 0.1}],
    ids=["fp16", "bf16", "scaled bf16", "clipped"],
)
def test_a_plain_step_is_right_or_refused(backend, kind, level, options):
    options = {"loss_scale": "dynamic", **options}
    run, expected = (Run(backend.device, level, kind, **options) for _ in range(2))
    needs_no_scale = level == "O0" or options.get("dtype") == bfloat16
    has_nothing_else = options["loss_scale"] == "dynamic" and "max_grad_norm" not in options
    if needs_no_scale and has_nothing_else and (kind is FusedAdam or level in ("O0", "O1")):
        plain_step(run)
        expected.train([0])
    else:
        with pytest.raises(RuntimeError, match=USE_MP):
            plain_step(run)
    assert_identical(run.mp.fp32_state_dict(), expected.mp.fp32_state_dict())


@pytest.mark.parametrize("kind", ADAMS)
@pytest.mark.parametrize("scaler_class", [LossScaler, torch.amp.GradScaler])
def test_a_scaler_of_the_user_s_own_may_step_at_o1(backend, kind, scaler_class):
    run, expected = (Run(backend.device, "O1", kind) for _ in range(2))
    device = {} if scaler_class is LossScaler else {"device": backend.device.type}
    scaler = scaler_class(init_scale=1024.0, **device)
    scaler.scale(run.loss(0)).backward()
    scaler.step(run.optimizer)
    assert_identical(run.state()["model"], expected.train([0]).state()["model"])


@pytest.mark.parametrize("kind", ADAMS)
def test_a_plain_step_with_no_gradients_does_nothing(kind):
    run = Run("cpu", "O2", kind)
    run.optimizer.step()
    assert_identical(run.state(), Run("cpu", "O2", kind).state())
    with pytest.raises(RuntimeError, match=USE_MP):
        run.optimizer.step(lambda: run.loss(0).backward())


def test_a_plain_step_that_is_allowed_notices_replaced_parameters():
    run = Run("cpu", dtype=bfloat16, loss_scale="dynamic")
    load_with_assign(run.model)
    with pytest.raises(RuntimeError, match=WRAP_AGAIN):
        plain_step(run)


@pytest.mark.extended
def test_a_step_can_be_compiled():
    run, eager = (Run("cpu", "O2", optim.AdamW) for _ in range(2))
    run.mp.backward(run.loss(0))
    torch.compile(run.mp.step, backend="eager")()
    torch.testing.assert_close(run.mp.fp32_state_dict(), eager.train([0]).mp.fp32_state_dict())


def test_a_scaler_cannot_step_masters():
    run, scaler = Run("cpu", "O2", optim.AdamW), LossScaler()
    scaler.scale(run.loss(0)).backward()
    for call in (scaler.step, scaler.unscale_):
        with pytest.raises(RuntimeError, match=USE_MP):
            call(run.optimizer)


@pytest.mark.parametrize("kind", ADAMS)
@pytest.mark.parametrize("level", ["O1", "O2", "O3"])
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda parts: pickle.loads(pickle.dumps(parts))])
@pytest.mark.parametrize("order", [1, -1])
def test_a_model_and_optimizer_that_were_pickled_can_be_wrapped_again(kind, level, clone, order):
    run, whole = (Run("cpu", level, kind, loss_scale=512.0).train([0]) for _ in range(2))
    for _ in range(2):
        run.model, run.optimizer = clone([run.model, run.optimizer][::order])[::order]
    with pytest.raises(RuntimeError, match=USE_MP):
        plain_step(run)
    run.optimizer.zero_grad()
    run.mp = MixedPrecision(run.model, run.optimizer, level, loss_scale=512.0)
    assert_identical(run.train([1]).mp.fp32_state_dict(), whole.train([1]).mp.fp32_state_dict())


@pytest.mark.parametrize("kind", ADAMS)
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_an_optimizer_that_was_pickled_apart_from_its_model_is_refused(kind, level):
    run = Run("cpu", level, kind).train([0])
    run.model, run.optimizer = copy.deepcopy(run.model), copy.deepcopy(run.optimizer)
    run.mp = MixedPrecision(run.model, run.optimizer, level)
    with pytest.raises(RuntimeError, match=f"'first.weight' would not train.*{WRAP_AGAIN}"):
        run.train([1])


@pytest.mark.parametrize("kind", ADAMS)
@pytest.mark.parametrize("level", ["O1", "O2", "O3"])
def test_either_of_two_wrappers_trains(backend, kind, level):
    run, whole = (Run(backend.device, level, kind, loss_scale=512.0) for _ in range(2))
    wrappers = run.mp, MixedPrecision(run.model, run.optimizer, level, loss_scale=512.0)
    for step in range(3):
        run.mp = wrappers[step % 2]
        run.train([step])
    assert_identical(run.mp.fp32_state_dict(), whole.train(range(3)).mp.fp32_state_dict())


def test_a_wrapper_with_no_loss_scale_refuses_a_model_that_is_now_in_fp16():
    run = Run("cpu", dtype=bfloat16, loss_scale="dynamic")
    MixedPrecision(run.model, run.optimizer, "O2")
    with pytest.raises(RuntimeError, match="a later MixedPrecision"):
        run.train([0])


def load_with_assign(model):
    model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)


def load_fp32_with_assign(model):
    model.load_state_dict({k: v.float() + 0 for k, v in model.state_dict().items()}, assign=True)


def replace_the_head(model):
    model.last = copy.deepcopy(model.last)


REPLACEMENTS = [
    load_with_assign,
    load_fp32_with_assign,
    replace_the_head,
    lambda model: parametrizations.weight_norm(model.last),
]


@pytest.mark.parametrize("kind", ADAMS)
@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("replace", REPLACEMENTS)
def test_replaced_parameters_are_refused_and_the_cure_works(kind, level, steps, replace):
    run = Run("cpu", level, kind).train(range(steps))
    replace(run.model)
    with pytest.raises(RuntimeError, match=f"has replaced a parameter.*{WRAP_AGAIN}"):
        run.train([0])
    with pytest.raises(RuntimeError, match=f"has replaced a parameter.*{WRAP_AGAIN}"):
        MixedPrecision(run.model, run.optimizer, level)
    run.mp.release()
    before = copy.deepcopy(list(run.model.parameters()))
    run.mp = MixedPrecision(run.model, kind(run.model.parameters()), level, loss_scale=512.0)
    run.train([0])
    assert not any(map(torch.equal, run.mp.master_params(), before))


def test_a_new_head_may_have_a_plain_optimizer_of_its_own():
    run = Run("cpu", "O1", dtype=bfloat16, loss_scale="dynamic")
    old = run.model.last
    replace_the_head(run.model)
    old.requires_grad_(False)  # the first optimizer still holds it
    optimizer, before = optim.SGD(run.model.last.parameters(), 0.1), run.state()["model"]
    run.train([0]), optimizer.step()
    assert not any(map(torch.equal, run.model.parameters(), before.values()))


def test_a_new_layer_in_fp32_names_the_cure():
    run = Run("cpu")
    run.model.last = nn.Linear(16, 3)
    with pytest.raises(RuntimeError, match=r"dtype.*call mp\.release\(\) and wrap again"):
        run.loss(0)


def test_a_frozen_bf16_base_in_an_fp16_run_names_the_cure():
    class Prompted(nn.Module):
        def __init__(self):
            super().__init__()
            self.words = nn.Embedding(4, 3, dtype=bfloat16).requires_grad_(False)
            self.prompt = nn.Parameter(torch.ones(2, 3))

        def forward(self, tokens):
            return torch.cat([self.prompt.to(bfloat16), self.words(tokens)])

    model = Prompted()
    MixedPrecision(model, optim.SGD([model.prompt], 0.1), opt_level="O1", dtype=torch.float16)
    with pytest.raises(RuntimeError, match="cannot combine fp16 and bf16"):
        model(torch.tensor([1]))


@pytest.mark.parametrize("kind", ADAMS)
def test_a_layer_may_be_removed_and_tensors_outside_the_model_may_train(kind):
    run, outside = Run("cpu", "O2", kind).train([0]), torch.ones(3, requires_grad=True)
    run.optimizer.add_param_group({"params": [outside]})
    run.model.norm = nn.Identity()
    run.train([1]).mp.backward(run.loss(2) * outside.sum())
    assert not run.mp.step().skipped and outside.lt(1).all()


@pytest.mark.parametrize("kind", ADAMS)
def test_removing_a_parametrization_that_keeps_the_parameter_trains_on(kind):
    run = Run("cpu", "O0", kind)
    parametrize.register_parametrization(run.model.last, "weight", nn.Tanh())
    run.mp = MixedPrecision(run.model, run.optimizer, "O2", loss_scale=512.0)
    used = run.train([0]).model.last.weight.detach().clone()
    parametrize.remove_parametrizations(run.model.last, "weight")
    moved = (run.train([1]).model.last.weight - used).abs()
    assert 0.005 < moved.max() < 0.02


@pytest.mark.parametrize("kind", ADAMS)
@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("inside", [False, True])
def test_resized_embeddings_are_refused_and_the_cure_keeps_every_digit(kind, level, inside):
    def train():
        train.loss = model(ids, labels=ids).loss  # a graph that is kept changes torch's error
        mp.backward(train.loss)
        return mp.step()

    model, ids = tiny_bert(), torch.arange(8)[None]
    mp = MixedPrecision(model, kind(model.parameters()), level, loss_scale=128.0)
    train()
    exact = mp.fp32_state_dict()["bert.embeddings.word_embeddings.weight"].clone()
    with mp.fp32_model() if inside else torch.no_grad():
        model.resize_token_embeddings(24, mean_resizing=False)
    with pytest.raises(RuntimeError, match=f"was resized from .20.*{WRAP_AGAIN}"):
        train()
    mp.release()
    assert torch.equal(model.get_input_embeddings().weight[:20], exact)
    mp = MixedPrecision(model, kind(model.parameters()), level, loss_scale=128.0)
    assert not train().skipped


class Interrupted(optim.AdamW):
    signals = 0

    def step(self):
        super().step()
        for _ in range(self.signals):  # the masters have moved, and the weights not yet
            signal.raise_signal(signal.SIGINT)


def test_ctrl_c_waits_for_the_step_to_end(backend, default_sigint):
    run, whole = (Run(backend.device, "O2", Interrupted) for _ in range(2))
    run.optimizer.signals = 1
    with pytest.raises(KeyboardInterrupt):
        run.train([0])
    assert_identical(run.state(), whole.train([0]).state())


def test_after_a_second_ctrl_c_the_next_use_says_so(default_sigint):
    run = Run("cpu", "O2", Interrupted)
    saved, run.optimizer.signals = run.state(), 2
    for cure in ("step again", "load"):
        with pytest.raises(KeyboardInterrupt):
            run.train([0])
        assert run.model.last.weight.grad is None
        with pytest.warns(RuntimeWarning, match="stopped by KeyboardInterrupt"):
            run.mp.state_dict()
        if cure == "step again":
            with pytest.raises(RuntimeError, match="stopped by KeyboardInterrupt"):
                run.train([0])
    run.optimizer.signals = 0
    assert_identical(
        run.load(saved).train([0]).state(), Run("cpu", "O2", Interrupted).train([0]).state()
    )


def test_divergence_walks_the_model_a_fixed_number_of_times(monkeypatch):
    def walks_with(count):
        model, walks = Weights("cpu", *[(1,)] * count), []
        scaler = LossScaler(1.0, max_skipped_steps=1)
        mp = MixedPrecision(model, FusedAdam(model.parameters()), "O2", loss_scale=scaler)
        mp.backward(model([torch.nan] * count))
        named = model.named_parameters
        monkeypatch.setattr(model, "named_parameters", lambda **kw: walks.append(1) or named(**kw))
        with pytest.raises(DivergenceError, match=f"{count} gradients.*'0' to '{count - 1}'"):
            mp.step()
        return len(walks)

    assert walks_with(100) == walks_with(2)


def test_divergence_names_an_input_that_is_too_large(backend):
    run = Run(backend.device, loss_scale=LossScaler(1.0, max_skipped_steps=1))
    batch = torch.tensor([[1e5, 3e6, 0, 0, 0, 0]], device=backend.device)
    run.mp.backward(run.model(batch, labels=batch[:, 3:]))
    with pytest.raises(DivergenceError, match=r"The input input holds values up to 3e\+06"):
        run.mp.step()

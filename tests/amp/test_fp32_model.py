"""The ways back to fp32: fp32_model, release, saving, loading and averaging."""

import copy
import gc
import io
import weakref

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from halfstep.amp import MixedPrecision
from halfstep.optimizers import FusedAdam
from tests.amp.models import ADAMS, LEVELS, Net, Run
from tests.optimizers.reference import assert_identical


def weights(model):
    return copy.deepcopy(model.state_dict())


def partly_frozen(device, kind=FusedAdam, level="O2", listed=True, **options):
    """The first layer is frozen, and ``listed`` in the optimizer or left out of it."""
    run = Run(device, "O0", kind)
    run.mp.release()
    run.model.first.requires_grad_(False)
    original = weights(run.model)
    run.optimizer = kind([p for p in run.model.parameters() if listed or p.requires_grad], lr=0.01)
    run.mp = MixedPrecision(run.model, run.optimizer, level, loss_scale=1024.0, **options)
    return run, original


def tiny_bert():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "max_position_embeddings": 8}
    config = transformers.BertConfig(vocab_size=20, num_hidden_layers=1, num_attention_heads=2)
    config.update(sizes)
    return transformers.BertForMaskedLM(config)


@pytest.mark.parametrize("kind", ADAMS)
@pytest.mark.parametrize("level", LEVELS)
def test_inside_the_model_is_an_ordinary_one_and_training_goes_on_as_before(backend, kind, level):
    run, undisturbed = (Run(backend.device, level, kind).train([0]) for _ in range(2))
    plain, input = Net().to(backend.device), backend.randn(4, 6)
    plain.load_state_dict(run.mp.fp32_state_dict())
    params = list(run.model.parameters())
    memory = [param.data_ptr() for param in params]
    for each in (run, undisturbed):
        each.mp.backward(each.loss(1))

    with run.mp.fp32_model(), run.mp.fp32_model():
        assert list(map(type, run.model.modules())) == list(map(type, plain.modules()))
        assert all(a is b for a, b in zip(run.model.parameters(), params, strict=True))
        assert_identical(run.model.state_dict(), plain.state_dict())
        assert_identical(run.mp.fp32_state_dict(), plain.state_dict())
        assert_identical(run.mp.state_dict(), undisturbed.mp.state_dict())
        assert torch.equal(run.model(input), plain(input))
    assert [param.data_ptr() for param in params] == memory
    assert_identical(run.train([2]).state(), undisturbed.train([2]).state())


@pytest.mark.parametrize("kind", ADAMS)
def test_the_block_may_fail_or_come_after_unscaling(backend, kind):
    run, undisturbed = (Run(backend.device, "O2", kind) for _ in range(2))
    for each in (run, undisturbed):
        each.mp.backward(each.loss(0))
        each.mp.unscale_()
    with pytest.raises(KeyError), run.mp.fp32_model():
        raise KeyError
    for each in (run, undisturbed):
        nn.utils.clip_grad_value_(each.model.parameters(), 0.01)
        each.mp.step()
    assert_identical(run.state(), undisturbed.state())


@pytest.mark.parametrize("kind", ADAMS)
@pytest.mark.parametrize("inside", [True, False])
def test_loading_the_best_weights_replaces_every_digit(backend, kind, inside):
    run, _ = partly_frozen(backend.device, kind)
    # These round to the present weights, so comparing 16-bit values cannot show the change.
    best = {
        key: value.float() * (1 + 2**-14) for key, value in run.train([0]).state()["model"].items()
    }
    if inside:
        with run.mp.fp32_model():
            run.model.load_state_dict(best)
    else:
        nn.ModuleDict({"net": run.model}).load_state_dict({f"net.{k}": v for k, v in best.items()})
    assert_identical(run.mp.fp32_state_dict(), best)
    assert_identical(weights(run.model), {key: value.half() for key, value in best.items()})


@pytest.mark.parametrize("kind", ADAMS)
def test_rounded_weights_that_were_saved_wide_cost_the_masters_nothing(kind):
    run = Run("cpu", "O2", kind).train([0])
    exact = run.mp.fp32_state_dict()
    run.model.load_state_dict({key: value.float() for key, value in weights(run.model).items()})
    assert_identical(run.mp.fp32_state_dict(), exact)


@pytest.mark.parametrize("kind", ADAMS)
@pytest.mark.parametrize("level", ["O2", "O3"])
def test_edits_are_kept(backend, kind, level):
    run, _ = partly_frozen(backend.device, kind, level)
    with run.train([0]).mp.fp32_model(), torch.no_grad():
        for param in run.model.parameters():
            param.clamp_(-0.1, 0.1)
        run.model.last.bias.data = torch.full_like(run.model.last.bias, 0.3)
        edited = weights(run.model)
    assert_identical(weights(run.model), {key: value.half() for key, value in edited.items()})
    for key, value in run.mp.fp32_state_dict().items():
        is_exact = level == "O2" or key.startswith("first")
        assert torch.equal(value, edited[key] if is_exact else edited[key].half().float())


@pytest.mark.parametrize("kind", ADAMS)
def test_training_inside_is_refused(kind):
    run = Run("cpu", "O2", kind)
    with run.mp.fp32_model():
        attempts = [run.mp.step, run.mp.unscale_, lambda: run.mp.backward(run.loss(0))]
        attempts += [lambda: run.mp.load_state_dict(run.mp.state_dict())]
        attempts += [lambda: MixedPrecision(run.model, run.optimizer), lambda: copy.deepcopy(run)]
        for attempt in attempts:
            with pytest.raises(RuntimeError, match=r"inside fp32_model\(\)"):
                attempt()
    assert_identical(run.train([0]).state(), Run("cpu", "O2", kind).train([0]).state())


@pytest.mark.parametrize("kind", ADAMS)
@pytest.mark.parametrize("listed", [True, False])
@pytest.mark.parametrize("level", ["O2", "O3"])
def test_frozen_weights_keep_their_digits(backend, kind, listed, level):
    run, original = partly_frozen(backend.device, kind, level, listed)
    run = copy.deepcopy(run.train([0]))
    assert torch.equal(run.mp.fp32_state_dict()["first.weight"], original["first.weight"])
    with run.mp.fp32_model():
        assert torch.equal(run.model.first.weight, original["first.weight"])
    run.mp = MixedPrecision(run.model, run.optimizer, level, dtype=torch.bfloat16)
    assert torch.equal(run.model.first.weight, original["first.weight"].bfloat16())
    run.model.first.weight.data[0] = original["first.weight"][0] = 3.0
    run.mp.release()
    assert torch.equal(run.model.first.weight, original["first.weight"])


def test_frozen_digits_take_no_device_memory_and_can_be_declined(backend):
    def live_fp32_weights():
        gc.collect()
        tensors = (value for value in gc.get_objects() if type(value) is torch.Tensor)
        return [t.device.type for t in tensors if t.shape == (37, 41) and t.dtype == torch.float32]

    for exact_frozen, devices in ((False, []), (True, ["cpu"])):
        model = nn.Sequential(nn.Linear(41, 37), nn.Linear(37, 1)).to(backend.device)
        rounded = model[0].requires_grad_(False).weight.half()
        mp = MixedPrecision(model, FusedAdam(model.parameters()), "O2", exact_frozen=exact_frozen)
        with mp.fp32_model():
            assert model[0].weight.eq(rounded).all() != exact_frozen
        assert live_fp32_weights() == devices


@pytest.mark.parametrize("kinds", [ADAMS, ADAMS[::-1]])
def test_two_optimizers_on_one_model_share_its_exact_weights(backend, kinds):
    model = Net().to(backend.device)
    original = weights(model)
    parts = zip(kinds, (model.first, model.last), strict=True)
    first, second = (MixedPrecision(model, k(part.parameters()), "O2") for k, part in parts)
    assert_identical(list(second.master_params()), [original["last.weight"], original["last.bias"]])
    assert_identical(first.fp32_state_dict(), original)
    first.release()
    assert_identical(weights(model), original)
    with pytest.raises(RuntimeError, match="released"):
        second.step()


@pytest.mark.parametrize("kind", ADAMS)
@pytest.mark.parametrize("level", LEVELS)
def test_a_released_model_and_optimizer_train_like_ordinary_ones(backend, kind, level):
    run = Run(backend.device, level, kind, max_grad_norm=1.0).train([0, 1])
    plain = Run(backend.device, "O0", kind)
    plain.load({"model": run.mp.fp32_state_dict(), "mp": run.mp.state_dict()}).mp.release()
    run.mp.backward(run.loss(2))
    with run.mp.fp32_model():
        run.mp.release()
    run.mp.release()

    assert list(map(type, run.model.modules())) == list(map(type, Net().modules()))
    assert run.optimizer.param_groups[0]["params"][0] is run.model.first.weight
    for each in (run, plain):
        each.loss(2).backward()
        each.optimizer.step()
        each.optimizer.zero_grad()
    assert_identical(weights(run.model), weights(plain.model))
    assert_identical(run.optimizer.state_dict(), plain.optimizer.state_dict())
    torch.save(run.optimizer, saved := io.BytesIO())
    assert b"halfstep.amp" not in saved.getvalue()
    for call in (run.mp.step, run.mp.state_dict, lambda: run.mp.backward(run.loss(0))):
        with pytest.raises(RuntimeError, match="has been released"):
            call()


@pytest.mark.parametrize("kind", ADAMS)
def test_releasing_and_wrapping_again_changes_nothing(backend, kind):
    run, whole = (Run(backend.device, "O2", kind, loss_scale=512.0).train([0]) for _ in range(2))
    run.mp.release()
    run.mp = MixedPrecision(run.model, run.optimizer, "O2", loss_scale=512.0)
    assert_identical(run.train([1]).mp.fp32_state_dict(), whole.train([1]).mp.fp32_state_dict())


@pytest.mark.parametrize("kind", ADAMS)
@pytest.mark.parametrize("frozen", [False, True])
def test_weights_that_share_memory_still_do(backend, kind, frozen):
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(2))).to(backend.device)
    model[1].weight.data = model[0].weight.data
    original = model[0].weight.detach().clone()
    for layer in model:
        layer.weight.requires_grad_(not frozen)
    mp = MixedPrecision(model, kind(model.parameters()), "O2")
    with mp.fp32_model():
        model[0].weight.data[0] = original[0] = 0.3
    assert model[0].weight.data_ptr() == model[1].weight.data_ptr()
    mp.release()
    assert model[0].weight.data_ptr() == model[1].weight.data_ptr()
    assert torch.equal(model[1].weight, original)


@pytest.mark.parametrize("kind", ADAMS)
@pytest.mark.parametrize(
    "widen", [lambda model: model.float(), lambda model: model.to(torch.float32)]
)
def test_float_gives_an_exact_model_that_runs_and_trains(backend, kind, widen):
    run, plain = (partly_frozen(backend.device, kind)[0].train([0]) for _ in range(2))
    widen(run.model)
    plain.mp = MixedPrecision(plain.model, plain.optimizer, "O0")
    assert torch.equal(run.loss(1), plain.loss(1))
    assert_identical(weights(run.train([1]).model), weights(plain.train([1]).model))
    run.mp = MixedPrecision(run.model, run.optimizer, "O2")
    assert_identical(run.mp.fp32_state_dict(), weights(plain.model))


@pytest.mark.parametrize("first", ADAMS)
@pytest.mark.parametrize("second", ADAMS)
@pytest.mark.parametrize("trained", ["", "last"])
@pytest.mark.parametrize("earlier", ["kept", "dropped", "of a part"])
def test_a_second_stage_starts_from_every_digit_of_the_first(
    backend, first, second, trained, earlier
):
    run = Run(backend.device, "O2", first).train([0])
    exact = list(run.mp.fp32_state_dict().values())
    if earlier == "dropped":
        del run.mp, run.optimizer
    whole = nn.Sequential(run.model) if earlier == "of a part" else run.model
    mp = MixedPrecision(whole, second(run.model.get_submodule(trained).parameters()), "O2")
    assert_identical(list(mp.master_params()), exact[-2:] if trained else exact)
    vars(run).pop("mp", None)
    assert_identical(list(mp.fp32_state_dict().values()), exact)


@pytest.mark.parametrize("level", ["O2", "O3"])
@pytest.mark.parametrize("kind", ADAMS)
def test_inside_the_masters_are_the_weights(kind, level):
    run = Run("cpu", level, kind)
    with run.mp.fp32_model():
        for master in run.mp.master_params():
            master.data.fill_(0.25)
    assert all(param.eq(0.25).all() for param in run.model.parameters())


def test_an_inner_optimizer_keeps_its_state():
    class Outer(torch.optim.Optimizer):
        def __init__(self, params, lr):
            self.inner = torch.optim.AdamW(params, lr)
            super().__init__(self.inner.param_groups, self.inner.defaults)
            self.param_groups = self.inner.param_groups

        def step(self):
            self.inner.step()

    run, plain = (Run("cpu", "O2", kind, loss_scale=512.0) for kind in (Outer, torch.optim.AdamW))
    run.train([0]).mp.release()
    run.mp = MixedPrecision(run.model, run.optimizer, "O2", loss_scale=512.0)
    assert_identical(run.train([1]).mp.fp32_state_dict(), plain.train([0, 1]).mp.fp32_state_dict())


def test_a_removed_layer_is_freed():
    run, _ = partly_frozen("cpu", listed=False)
    removed = weakref.ref(run.model.first.weight)
    run.model.first = nn.Linear(6, 16).half().requires_grad_(False)
    run.train([0])
    assert removed() is None


def test_a_tie_that_is_made_inside_is_refused():
    run = Run("cpu")
    with pytest.raises(RuntimeError, match=r"tie them after mp\.release"), run.mp.fp32_model():
        run.model.norm.bias.data = run.model.first.bias.data
    assert run.model.norm.bias.dtype == torch.float16


def test_a_recurrent_model(backend):
    model, input = nn.RNN(3, 4).to(backend.device), backend.randn(2, 3)
    expected = model(input)[0]
    mp = MixedPrecision(model, FusedAdam(model.parameters()), "O2")
    rounded = model(input)[0]
    with mp.fp32_model():
        assert torch.equal(model(input)[0], expected)
    assert torch.equal(model(input)[0], rounded)


@pytest.mark.parametrize("kind", ADAMS)
@pytest.mark.parametrize("nested", [False, True])
def test_save_pretrained_writes_exact_fp32_weights(backend, kind, nested, tmp_path):
    model = tiny_bert().to(backend.device)
    model.bert.encoder.requires_grad_(False)
    original = {key: value.cpu() for key, value in weights(model).items()}
    whole = nn.ModuleDict({"student": model}) if nested else model
    mp = MixedPrecision(whole, kind(model.parameters()), "O2")
    model.save_pretrained(tmp_path)
    assert_identical(type(model).from_pretrained(tmp_path).state_dict(), original)
    ids = torch.ones(1, 4, dtype=torch.long, device=backend.device)
    mp.backward(model(ids, labels=ids).loss)
    assert model.dtype == torch.float16
    assert model.bert.embeddings.word_embeddings.weight.grad is not None


@pytest.mark.parametrize("kind", ADAMS)
def test_save_pretrained_given_the_rounded_state_or_with_no_wrapper_left(kind, tmp_path):
    model = tiny_bert()
    original = weights(model)
    MixedPrecision(model, kind(model.parameters()), "O2")
    model.save_pretrained(tmp_path, state_dict=model.state_dict())
    assert_identical(type(model).from_pretrained(tmp_path).state_dict(), original)


@pytest.mark.parametrize("kind", ADAMS)
@pytest.mark.parametrize(("built", "updated"), ["oo", "ii", "io", "oi"])
def test_an_average_is_that_of_the_exact_weights(backend, kind, built, updated):
    """It is built, and updated, inside fp32_model or outside."""

    def place(where):
        return run.mp.fp32_model() if where == "i" else torch.enable_grad()

    run, plain = Run(backend.device, "O2", kind), Net().to(backend.device)
    expected = AveragedModel(plain, multi_avg_fn=get_ema_multi_avg_fn(0.9999))
    with place(built):
        average = AveragedModel(run.model, multi_avg_fn=get_ema_multi_avg_fn(0.9999))
    for step in range(3):
        plain.load_state_dict(run.train([step]).mp.fp32_state_dict())
        expected.update_parameters(plain)
        with place(updated):
            average.update_parameters(run.model)
    assert_identical(average.state_dict(), expected.state_dict())
    input = backend.randn(2, 6).half()
    assert torch.equal(average(input), expected(input.float()))
    assert type(expected) is AveragedModel and type(average.module) is Net


def test_nothing_keeps_a_finished_run_alive():
    run = Run("cpu").train([0])
    with run.mp.fp32_model():
        masters = list(run.mp.master_params())
    alive = [weakref.ref(part) for part in (run.model, run.optimizer, run.mp, masters[0])]
    gc.disable()  # a cycle would hold GPU memory until the collector next runs
    try:
        del run, masters
        assert [ref() for ref in alive] == [None] * 4
    finally:
        gc.enable()

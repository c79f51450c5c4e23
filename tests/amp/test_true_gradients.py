"""Between mp.backward and mp.step, ordinary code sees and edits ordinary gradients."""

import copy
import functools
import math

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from halfstep.amp import LossScaler, MixedPrecision
from halfstep.optimizers import FusedAdam, FusedSGD
from tests.amp.models import Weights, exact_gradients
from tests.optimizers.reference import assert_identical

SGDS = [FusedSGD, torch.optim.SGD]
every_sgd = pytest.mark.parametrize("kind", SGDS)
with_masters = pytest.mark.parametrize("level", ["O0", "O1", "O2"])


def assert_near(actual, expected):
    """Within a few roundings to fp16."""
    assert (actual.float() - expected).norm() <= 3e-3 * expected.norm()


class Pair:
    """A Linear under MixedPrecision, and its twin in plain fp32."""

    def __init__(self, device, level, kind, layer=nn.Linear, **options):
        self.model = layer(8, 4).to(device)
        self.twin = copy.deepcopy(self.model)
        self.start = self.twin.weight.detach().clone()
        self.optimizer = kind(self.model.parameters(), lr=0.1)
        options.setdefault("loss_scale", 1024.0)
        self.mp = MixedPrecision(self.model, self.optimizer, level, **options)
        self.input = torch.randn(16, 8).to(device)

    def loss(self, model, input=None):
        return model(self.input if input is None else input).float().square().mean()

    def backward(self):
        self.mp.backward(self.loss(self.model))
        self.loss(self.twin).backward()

    def assert_same_step(self):
        assert not self.mp.step().skipped
        torch.optim.SGD(self.twin.parameters(), lr=0.1).step()
        weight = self.mp.fp32_state_dict()["weight"]
        assert_near(weight - self.start, self.twin.weight.detach() - self.start)


def replace(model):
    model.weight.grad = model.weight.grad * 3


def replace_data(model):
    model.weight.grad.data = torch.ones(4, 8, device=model.weight.device)


EDITS = {
    "no clipping": lambda model: nn.utils.clip_grad_norm_(model.parameters(), 100.0),
    "clipping": lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.1),
    "clamping": lambda model: nn.utils.clip_grad_value_(model.parameters(), 0.01),
    "decay": lambda model: model.weight.grad.add_(model.weight.detach()),
    "through data": lambda model: model.weight.grad.data.add_(0.25),
    "replacing": replace,
    "replacing data": replace_data,
}


@every_sgd
@with_masters
@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_an_edit_does_what_it_does_in_fp32(backend, level, kind, edit):
    pair = Pair(backend.device, level, kind)
    for _ in range(2):  # the second pass adds to edited gradients
        pair.backward()
        actual, expected = edit(pair.model), edit(pair.twin)
        if expected is not None:
            assert_near(actual, expected)
    pair.assert_same_step()
    backend.assert_ran("amp/scaled_norms")


@every_sgd
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_clipping_the_masters_needs_no_unscale(backend, kind, dtype):
    model = Weights(backend.device, (40,))
    optimizer = kind(model.parameters(), lr=1.0)
    mp = MixedPrecision(model, optimizer, "O2", dtype=dtype, loss_scale=LossScaler(8.0))
    (start,), (grad,) = [m.clone() for m in mp.master_params()], exact_gradients(model)
    mp.backward(model([grad]))
    norm = nn.utils.clip_grad_norm_(mp.master_params(), 0.5)
    mp.step()
    torch.testing.assert_close(norm, grad.norm())
    torch.testing.assert_close(next(mp.master_params()), start - 0.5 * grad / grad.norm())


@every_sgd
@pytest.mark.parametrize("level", ["O0", "O1"])
@pytest.mark.parametrize("plain_first", [False, True])
def test_a_plain_backward_counts_too(backend, level, kind, plain_first):
    pair = Pair(backend.device, level, kind)
    if not plain_first:
        pair.backward()
    for model in (pair.model, pair.twin):
        pair.loss(model, pair.input + 1).backward()
    if plain_first:
        pair.backward()
    pair.assert_same_step()


@every_sgd
@pytest.mark.parametrize("then", ["step", "read", "backward"])
def test_at_o2_a_plain_backward_onto_scaled_gradients_is_refused(backend, kind, then):
    pair = Pair(backend.device, "O2", kind)
    pair.backward()
    pair.loss(pair.model).backward()
    actions = {"step": pair.mp.step, "read": lambda: pair.model.bias.grad.sum()}
    with pytest.raises(RuntimeError, match="a plain backward"):
        actions.get(then, pair.backward)()
    assert_identical(pair.mp.fp32_state_dict()["weight"], pair.start)
    pair.twin.zero_grad()
    pair.backward()
    pair.assert_same_step()


@every_sgd
@pytest.mark.parametrize("order", ["plain first", "after unscale_"])
def test_at_o2_a_plain_backward_onto_true_gradients_counts(backend, kind, order):
    pair = Pair(backend.device, "O2", kind)
    if order == "after unscale_":
        pair.backward()
        pair.mp.unscale_()
    for model in (pair.model, pair.twin):
        pair.loss(model, pair.input + 1).backward()
    if order == "plain first":
        pair.backward()
    pair.assert_same_step()


@with_masters
def test_inputs_and_other_weights_get_true_gradients(backend, level):
    pair, results = Pair(backend.device, level, FusedSGD), []
    for model, backward in ((pair.model, pair.mp.backward), (pair.twin, torch.Tensor.backward)):
        input = pair.input.clone().requires_grad_()
        gain = nn.Parameter(torch.ones(4, device=backend.device))
        narrow = nn.Parameter(torch.ones(4, device=backend.device).half())
        for _ in range(2):
            backward((model(input).float() * gain * narrow).square().mean())
        results.append([tensor.grad for tensor in (input, gain, narrow)])
    assert results[0][2].dtype == torch.float16
    for actual, expected in zip(*results, strict=True):
        assert_near(actual, expected.float())


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_retained_gradients_of_the_model_s_inputs_and_outputs_are_true(backend, level):
    pair, results = Pair(backend.device, level, FusedSGD), []
    for model, backward in ((pair.model, pair.mp.backward), (pair.twin, torch.Tensor.backward)):
        hidden = pair.input.clone().requires_grad_() * 2
        output = model(hidden)
        hidden.retain_grad(), output.retain_grad()
        backward(output.float().square().mean())
        results.append((hidden.grad, output.grad))
    for actual, expected in zip(*results, strict=True):
        assert_near(actual, expected)


def test_a_gradient_that_forward_retains_is_true(backend):
    class Tapped(nn.Linear):
        def forward(self, input):
            self.tap = super().forward(input)
            self.tap.retain_grad()
            return self.tap.float().sum()

    model = Tapped(2, 2).to(backend.device)
    mp = MixedPrecision(model, FusedAdam(model.parameters()), loss_scale=1024.0)
    mp.backward(model(backend.randn(3, 2)))
    assert model.tap.grad.eq(1).all()


@pytest.mark.parametrize("reentrant", [False, True])
def test_weights_inside_a_checkpoint_of_another_model(backend, reentrant):
    pair, results = Pair(backend.device, "O1", FusedSGD), []
    critic = nn.Linear(4, 1).to(backend.device)
    for model, backward in ((pair.model, pair.mp.backward), (pair.twin, torch.Tensor.backward)):
        for _ in range(2):
            scores = checkpoint(critic, model(pair.input).float(), use_reentrant=reentrant)
            backward(scores.square().mean())
        results.append(critic.weight.grad)
        critic.zero_grad()
    assert_near(*results)
    pair.assert_same_step()


@with_masters
def test_two_models_on_one_loss_need_no_shared_scaler(backend, level):
    first = Pair(backend.device, level, FusedSGD)
    second = Pair(backend.device, level, torch.optim.SGD, loss_scale=16.0)
    for mp in (first.mp, second.mp):
        mp.backward(first.loss(first.model) + second.loss(second.model))
        (first.loss(first.twin) + second.loss(second.twin)).backward()
    first.assert_same_step()
    second.assert_same_step()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_an_overflow_never_reaches_a_plain_optimizer(backend, dtype):
    pair = Pair(backend.device, "O1", FusedSGD, loss_scale=LossScaler(1024.0))
    other = nn.Parameter(torch.ones(2, dtype=dtype, device=backend.device))
    pair.mp.backward(pair.loss(pair.model) + (other.half().float() * 100).sum())
    assert other.grad.eq(0).all()
    result = pair.mp.step()
    assert result.skipped and result.loss_scale == 512
    pair.mp.backward(pair.loss(pair.model) + (other.half().float() * 100).sum())
    assert other.grad.eq(100).all()
    assert not pair.mp.step().skipped


@every_sgd
@with_masters
def test_clamping_the_model_s_gradients_does_not_hide_an_overflow(backend, level, kind):
    pair = Pair(backend.device, level, kind)
    pair.mp.backward(pair.model.bias.float().sum() * math.inf)
    nn.utils.clip_grad_value_(pair.model.parameters(), 1.0)
    assert pair.mp.step().skipped


def test_leaves_that_autograd_gives_one_tensor_are_divided_once(backend):
    model = Weights(backend.device, (2, 2), (2, 2))
    mp = MixedPrecision(model, FusedAdam(model.parameters()), loss_scale=8.0)
    weights = torch.arange(4.0, device=backend.device)
    for count in (1, 2):
        mp.backward(((model[0].view(4) + model[1].view(4)) * weights).sum())
        assert_identical([p.grad.flatten() for p in model], [weights * count] * 2)


@pytest.mark.filterwarnings("ignore:Using backward")
def test_the_gradient_of_a_gradient_is_true(backend):
    model = Weights(backend.device, (3,))
    mp = MixedPrecision(model, FusedAdam(model.parameters()), loss_scale=8.0)
    mp.backward(model[0].pow(3).sum(), create_graph=True)
    torch.testing.assert_close(model[0].grad, 3 * model[0].square())
    torch.testing.assert_close(torch.autograd.grad(model[0].grad.sum(), model[0])[0], 6 * model[0])


@with_masters
def test_a_failed_backward_leaves_the_earlier_gradients_true(backend, level):
    pair = Pair(backend.device, level, FusedSGD)
    pair.backward()
    loss = pair.loss(pair.model)
    loss.register_hook(lambda grad: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        pair.mp.backward(loss)
    pair.assert_same_step()


def test_a_gradient_that_is_kept_past_the_step_is_true(backend):
    pair = Pair(backend.device, "O2", FusedSGD)
    pair.backward()
    first, expected = pair.model.weight.grad, pair.twin.weight.grad.clone()
    pair.backward()
    second = pair.model.weight.grad
    pair.assert_same_step()
    assert_near(first, expected)
    assert_near(second, 2 * expected)


@with_masters
def test_the_scaler_s_own_protocol_on_either_side(backend, level):
    scaler = LossScaler(1024.0)
    pair = Pair(backend.device, level, FusedSGD, loss_scale=scaler)
    scaler.scale(pair.loss(pair.model)).backward()
    pair.loss(pair.twin).backward()
    pair.backward()
    pair.assert_same_step()

    pair = Pair(backend.device, level, FusedSGD, loss_scale=scaler)
    pair.backward()
    scaler.step(pair.optimizer)
    scaler.update()
    moved = pair.mp.fp32_state_dict()["weight"] - pair.start
    assert_near(moved, -0.1 * pair.twin.weight.grad)


def test_a_scaled_pass_of_the_user_s_own_onto_true_gradients_is_refused(backend):
    scaler = LossScaler(1024.0)
    pair = Pair(backend.device, "O1", FusedSGD, loss_scale=scaler)
    pair.backward()
    scaler.scale(pair.loss(pair.model)).backward()
    with pytest.raises(RuntimeError, match="use either that or"):
        pair.mp.step()


@pytest.mark.extended
def test_a_compiled_o2_model_accumulates(backend):
    torch.compiler.reset()
    pair = Pair(backend.device, "O2", FusedSGD)
    compiled = functools.partial(pair.loss, torch.compile(pair.model, backend="aot_eager"))
    for rows in (16, 5, 7):  # a new shape is compiled while scaled gradients wait
        pair.mp.backward(compiled(pair.input[:rows]))
        pair.loss(pair.twin, pair.input[:rows]).backward()
    pair.assert_same_step()


def test_an_overflow_that_was_clamped_before_another_pass_still_counts(backend):
    pair = Pair(backend.device, "O1", FusedSGD)
    pair.mp.backward(pair.model.bias.sum() * math.inf)
    nn.utils.clip_grad_value_(pair.model.parameters(), 1.0)
    pair.backward(), pair.backward()
    assert pair.mp.step().skipped


def test_an_overflow_never_reaches_a_learned_input(backend):
    pair = Pair(backend.device, "O1", FusedSGD, loss_scale=LossScaler(2.0**20))
    latent = pair.input.clone().requires_grad_()
    pair.mp.backward(pair.loss(pair.model, latent) * 100)
    assert pair.mp.step().skipped and latent.grad.eq(0).all()


def test_a_16_bit_gradient_that_nobody_clears_skips_no_step(backend):
    pair = Pair(backend.device, "O1", FusedSGD)
    ignored = nn.Parameter(torch.ones(2, device=backend.device).half())
    for _ in range(5):  # its sum passes 65,504 in the fourth
        pair.mp.backward(pair.loss(pair.model) + (ignored.float() * 20).sum())
        assert not pair.mp.step().skipped


def test_a_plain_leaf_inside_a_reentrant_checkpoint_and_a_named_input(backend):
    pair, gain = Pair(backend.device, "O1", FusedSGD), backend.randn(4).requires_grad_()
    hidden = pair.model(pair.input).float()
    pair.mp.backward(checkpoint(lambda x: x + gain, hidden, use_reentrant=True).sum())
    assert gain.grad.eq(16).all()
    hidden = pair.model(pair.input).float()
    pair.mp.backward(hidden.sum(), inputs=[hidden])
    assert hidden.grad.eq(1).all()


@pytest.mark.extended
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_whole_step_may_be_compiled(backend, level):
    torch.compiler.reset()
    pair = Pair(backend.device, level, FusedSGD)

    @torch.compile(backend="aot_eager")
    def step():
        for _ in range(2):
            pair.mp.backward(pair.loss(pair.model))
        nn.utils.clip_grad_norm_(pair.model.parameters(), 0.1)
        pair.mp.step()

    step()
    (2 * pair.loss(pair.twin)).backward()
    nn.utils.clip_grad_norm_(pair.twin.parameters(), 0.1)
    assert_near(pair.mp.fp32_state_dict()["weight"] - pair.start, -0.1 * pair.twin.weight.grad)

"""`scale_loss`, the patched optimizer, and checkpoints."""

import copy
import io
import math
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import amp_C
from apex import amp
from apex.amp import _amp_state
from apex.optimizers import FusedAdam, FusedLAMB, FusedSGD
from tests.apex import reference
from tests.apex.models import Linear, backward, gradient, network, scale_of
from tests.apex.reference import exact
from tests.support.compare import assert_close

pytestmark = pytest.mark.filterwarnings("error")
SCALED_LEVELS = ["O1", "O2"]


def start(level, device="cpu", kind=torch.optim.SGD, **options):
    model = Linear().to(device)
    return amp.initialize(model, kind(model.parameters(), lr=0.125), opt_level=level, **options)


def master(optimizer):
    (only,) = amp.master_params(optimizer)
    return only


@pytest.mark.parametrize("level", ["O0", "O1", "O2"])
def test_a_clipped_and_accumulated_run_follows_float64(backend, level):
    """The loop of pytorch-transformers: scheduler first, and only the model's zero_grad."""
    model = Linear().to(backend.device)
    optimizer = FusedAdam(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    amp.initialize(model, optimizer, opt_level=level)
    expected = reference.Adam(model.weight, 0.1)
    for _ in range(3):
        total = 0
        for _ in range(2):
            grad = gradient(backend.device)
            backward(model(grad), optimizer)
            nn.utils.clip_grad_norm_(amp.master_params(optimizer), 1.0)
            (total,) = reference.clipped([total + reference.exact(grad)], 1.0, 1e-6)
        optimizer.step()
        scheduler.step()
        model.zero_grad()
        expected.step(total)
        expected.lr /= 2
    expected.check(master(optimizer), optimizer.state[master(optimizer)])
    assert torch.equal(model.weight, master(optimizer).to(model.weight.dtype))
    backend.assert_ran("amp/scaled_norms", "optimizers/adam")


@pytest.mark.parametrize(
    ("level", "kind"), [("O1", FusedAdam), ("O2", FusedLAMB), ("O2", FusedSGD), ("O3", FusedSGD)]
)
def test_a_network_tracks_fp32(backend, level, kind):
    input, labels = backend.randn(32, 12), torch.randint(3, (32,)).to(backend.device)

    def losses(level):
        model = network().to(backend.device)
        optimizer = kind(model.parameters(), lr=0.01 if kind is FusedAdam else 0.05)
        amp.initialize(model, optimizer, opt_level=level, max_loss_scale=1024)
        for _ in range(6):
            loss = F.cross_entropy(model(input), labels)
            optimizer.zero_grad()
            backward(loss, optimizer)
            optimizer.step()
            yield loss.item()

    expected = list(losses("O0"))
    assert expected[-1] < 0.9 * expected[0]
    assert list(losses(level)) == pytest.approx(expected, rel=4 * torch.finfo(torch.float16).eps)
    backend.assert_ran("amp/scaled_norms", "normalization/backward")


def test_small_gradients_and_small_steps_survive_o2(backend):
    model, optimizer = start("O2", backend.device)
    with torch.no_grad():
        model.weight.fill_(1)
    optimizer.param_groups[0]["lr"] = 2.0**18
    for _ in range(16):  # a gradient, and then a step, that are zero in fp16
        backward(model(torch.ones(40, device=backend.device)) * 2.0**-32, optimizer)
        optimizer.step()
    assert model.weight.eq(1 - 2.0**-10).all()
    backend.assert_ran("amp/scaled_norms")


@pytest.mark.parametrize("level", SCALED_LEVELS)
@pytest.mark.parametrize("bad_pass", [0, 1])
def test_an_overflow_skips_one_step(backend, level, bad_pass, capsys):
    model, optimizer = start(level, backend.device, FusedAdam)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 10)
    before, grad = master(optimizer).clone(), gradient(backend.device)
    for index in range(2):
        backward(model(grad * (math.inf if index == bad_pass else 1)), optimizer)
    optimizer.step()
    scheduler.step()
    model.zero_grad()
    assert torch.equal(master(optimizer), before) and not optimizer.state
    assert amp.state_dict() == {"loss_scaler0": {"loss_scale": 2.0**15, "unskipped": 1 - bad_pass}}
    assert "32768" in capsys.readouterr().out

    backward(model(grad), optimizer)
    assert torch.equal(master(optimizer).grad, grad)
    optimizer.step()
    assert (master(optimizer) != before).all()
    backend.assert_ran("amp/scaled_norms", "optimizers/adam")


@pytest.mark.parametrize(("scale", "then"), [(2.0**10, 2.0**11), (2.0**24, 2.0**24)])
def test_the_scale_doubles_after_2000_clean_passes(scale, then):
    model, optimizer = start("O1")
    amp.load_state_dict({"loss_scaler0": {"loss_scale": scale, "unskipped": 1998}})
    grads, seen = [gradient() for _ in range(3)], []
    for grad in grads:
        backward(model(grad), optimizer)
        seen.append(scale_of())
    assert seen == [scale, then, then]
    assert torch.equal(model.weight.grad, sum(grads))


def test_scripts_set_the_scale_and_an_fp16_loss_is_scaled_in_fp32():
    _, optimizer = start("O1")
    _amp_state.loss_scalers[0]._loss_scale = 2**20
    with amp.scale_loss(torch.tensor(3.0).half(), optimizer) as scaled_loss:
        assert scaled_loss.item() == 3 * 2**20
    assert (
        _amp_state.loss_scalers[0].loss_scale() == _amp_state.loss_scalers[0]._loss_scale == 2**20
    )


@pytest.mark.parametrize(("options", "floor"), [({"min_loss_scale": 4}, 4), ({"loss_scale": 8}, 8)])
def test_repeated_overflow_warns_and_leaves_the_weights(options, floor, capsys):
    model, optimizer = start("O2", verbosity=0, **options)
    before = model.weight.clone()
    with pytest.warns(RuntimeWarning, match="keep overflowing"):
        for _ in range(30):
            backward(model(gradient()) * math.nan, optimizer)
            optimizer.step()
    assert scale_of() == floor
    assert torch.equal(model.weight, before)
    assert not capsys.readouterr().out


@pytest.mark.parametrize("level", SCALED_LEVELS)
def test_several_models_optimizers_and_losses(backend, level):
    models = first, second = [Linear().to(backend.device) for _ in range(2)]
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.125) for model in models]
    amp.initialize(models, optimizers, opt_level=level, num_losses=3)
    _amp_state.loss_scalers[1]._loss_scale = 64
    a, b, c = (gradient(backend.device) for _ in range(3))
    before = [master(optimizer).clone() for optimizer in optimizers]

    backward(first(a) + second(b), optimizers, loss_id=0)
    backward(first(c), optimizers[0], loss_id=1)
    assert torch.equal(master(optimizers[0]).grad, a + c)
    assert torch.equal(master(optimizers[1]).grad, b)
    backward(second(c) * math.inf, optimizers[1], loss_id=2)
    for optimizer in optimizers:
        optimizer.step()
    assert torch.equal(master(optimizers[0]), before[0] - (a + c) / 8)
    assert torch.equal(master(optimizers[1]), before[1])
    assert [scale_of(index) for index in range(3)] == [2**16, 64, 2**15]
    backend.assert_ran("amp/scaled_norms")


@pytest.mark.parametrize("level", SCALED_LEVELS)
def test_a_parameter_in_two_optimizers_is_unscaled_once(level):
    model, grad = Linear(), gradient()
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.125) for _ in range(2)]
    amp.initialize(model, optimizers, opt_level=level)
    for count in (1, 2):
        backward(model(grad), optimizers)
        assert all(torch.equal(master(each).grad, grad * count) for each in optimizers)


@pytest.mark.parametrize("level", SCALED_LEVELS)
@pytest.mark.parametrize("delays", [(True, False), (False, True, False), (True, True)], ids=str)
def test_delay_unscale(level, delays):
    model, optimizer = start(level, loss_scale=128)
    before, grads = master(optimizer).clone(), [gradient() for _ in delays]
    for grad, delay in zip(grads, delays, strict=True):
        backward(model(grad), optimizer, delay_unscale=delay)
    optimizer.step()
    assert torch.equal(master(optimizer), before - sum(grads) / 8)


def test_delay_overflow_check_leaves_the_verdict_to_the_next_pass():
    model, optimizer = start("O2")
    before = model.weight.clone()
    backward(model(gradient()) * math.inf, optimizer, delay_overflow_check=True)
    assert scale_of() == 2**16
    backward(model(gradient()), optimizer)
    optimizer.step()
    assert scale_of() == 2**15
    assert torch.equal(model.weight, before)


@pytest.mark.parametrize("level", SCALED_LEVELS)
def test_an_interrupted_pass_leaves_the_earlier_gradients(level):
    (model, optimizer), grad = start(level), gradient()
    backward(model(grad), optimizer)
    with pytest.raises(KeyboardInterrupt), amp.scale_loss(model(grad), optimizer) as scaled_loss:
        scaled_loss.backward()
        raise KeyboardInterrupt
    assert torch.equal(master(optimizer).grad, grad)


@pytest.mark.parametrize("level", SCALED_LEVELS)
def test_frozen_unused_sparse_and_added_parameters(level):
    model = nn.ModuleDict({name: Linear() for name in ("frozen", "unused", "added")})
    model["table"] = nn.Embedding(5, 2, sparse=True)
    model["frozen"].requires_grad_(False)
    optimizer = torch.optim.SGD([model[n].weight for n in ("frozen", "unused", "table")], lr=0.125)
    amp.initialize(model, optimizer, opt_level=level, loss_scale=128)
    optimizer.add_param_group({"params": model["added"].parameters()})
    before, grad = [tensor.clone() for tensor in amp.master_params(optimizer)], gradient()
    for _ in range(2):
        loss = model["table"](torch.tensor([1, 1])).sum()
        backward(loss + model["frozen"](grad) + model["added"](grad), optimizer)
    optimizer.step()
    changes = [0, 0, torch.tensor([[0], [4], [0], [0], [0]]), 2 * grad]
    for now, then, change in zip(amp.master_params(optimizer), before, changes, strict=True):
        assert torch.equal(now, then - change / 8)


def test_a_closure_is_repeated_until_its_gradients_fit():
    model, input = nn.Linear(4, 1), torch.randn(8, 4)
    twin, targets = copy.deepcopy(model), torch.full((8, 1), 20.0)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.125)
    amp.initialize(model, optimizer, opt_level="O1", verbosity=0)
    optimizer.step(closure=lambda: backward(F.mse_loss(model(input), targets), optimizer))
    F.mse_loss(twin(input), targets).backward()
    assert scale_of() < 2**12
    assert_close(model.bias.half(), (twin.bias - twin.bias.grad / 8).double(), roundings=4)


def test_a_closure_that_cannot_work_is_refused():
    model, optimizer = start("O2")
    with pytest.raises(ValueError, match="closure"):
        optimizer.step(lambda: 0)
    model, optimizer = start("O0", verbosity=0)
    with pytest.raises(FloatingPointError, match="closure"):
        optimizer.step(lambda: backward(model(gradient()) * math.nan, optimizer))
    assert model.weight.isfinite().all()


def test_backward_on_a_cpu_avoids_torchs_slow_fp16_products():
    model = nn.Linear(8, 8)
    model, optimizer = amp.initialize(model, FusedAdam(model.parameters()), opt_level="O2")
    loss = model(torch.randn(4, 8)).mean()
    with amp.scale_loss(loss, optimizer):
        assert torch._C._len_torch_dispatch_stack() == 1
    assert torch._C._len_torch_dispatch_stack() == 0


def network_run(level):
    model = network()
    optimizer = FusedAdam(model.parameters(), lr=0.01)
    return amp.initialize(model, optimizer, opt_level=level, verbosity=0)


def train(model, optimizer, batches):
    for batch in batches:
        optimizer.zero_grad(set_to_none=True)
        backward(model(batch).square().mean() * 8, optimizer)
        optimizer.step()


@pytest.mark.parametrize("level", SCALED_LEVELS)
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0)])
def test_a_run_resumes_bit_for_bit(level, order):
    batches, file = torch.randn(10, 8, 12), io.BytesIO()
    model, optimizer = network_run(level)
    train(model, optimizer, batches[:7])
    assert scale_of() < 2**16 and optimizer.state
    torch.save([part.state_dict() for part in (model, optimizer, amp)], file)
    train(model, optimizer, batches[7:])
    expected = model.state_dict(), list(amp.master_params(optimizer)), amp.state_dict()

    model, optimizer = network_run(level)
    saved = torch.load(io.BytesIO(file.getvalue()))
    for index in order:
        (model, optimizer, amp)[index].load_state_dict(saved[index])
    train(model, optimizer, batches[7:])
    actual = model.state_dict(), list(amp.master_params(optimizer)), amp.state_dict()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_an_o2_checkpoint_of_apex_has_no_masters(backend):
    model, optimizer = start("O2", backend.device, FusedAdam)
    weight, m, v = torch.randn(40).half().float(), torch.randn(40) / 100, torch.rand(40) * 1e-9
    group = {"lr": 0.1, "bias_correction": True, "betas": (0.9, 0.999), "eps": 1e-8, "step": 7}
    model.load_state_dict({"weight": weight})
    optimizer.load_state_dict(
        {
            "state": {0: {"exp_avg": m, "exp_avg_sq": v}},
            "param_groups": [{**group, "weight_decay": 0.0, "params": [0]}],
        }
    )
    amp.load_state_dict({"loss_scaler0": {"loss_scale": 512.0, "unskipped": 7}})
    expected, grad = reference.Adam(weight, 0.1), gradient(backend.device)
    expected.m, expected.v, expected.t = m.double(), v.double(), 7
    backward(model(grad), optimizer)
    optimizer.step()
    expected.step(grad)
    expected.check(master(optimizer), optimizer.state[master(optimizer)])
    assert amp.state_dict() == {"loss_scaler0": {"loss_scale": 512.0, "unskipped": 8}}
    backend.assert_ran("amp/scaled_norms", "optimizers/adam")


@pytest.mark.parametrize(
    ("entry", "named"),
    [
        ({"loss_scale": 0.0, "unskipped": 1}, "loss_scale"),
        ({"loss_scale": math.nan, "unskipped": 1}, "loss_scale"),
        ({"loss_scale": 8.0, "unskipped": -1}, "unskipped"),
        ({"loss_scale": 8.0}, "unskipped"),
    ],
)
def test_a_bad_amp_state_changes_nothing(entry, named):
    start("O1", num_losses=2)
    with pytest.raises(ValueError, match=named):
        amp.load_state_dict(
            {"loss_scaler0": {"loss_scale": 8.0, "unskipped": 1}, "loss_scaler1": entry}
        )
    assert scale_of(0) == scale_of(1) == 2**16


def test_a_layer_that_was_unfrozen_resumes_into_the_frozen_start():
    def frozen_start():
        model = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 4))
        return amp.initialize(model, torch.optim.Adam(model.parameters()), opt_level="O2")

    model, optimizer = frozen_start()
    with amp.scale_loss(model.requires_grad_()(torch.ones(4)).mean() / 1000, optimizer) as loss:
        loss.backward()
    optimizer.step()
    resumed_model, resumed = frozen_start()
    resumed_model.load_state_dict(model.state_dict())
    resumed.load_state_dict(optimizer.state_dict())
    for key in ("state", "fp32_masters"):
        actual, expected = resumed.state_dict()[key], optimizer.state_dict()[key]
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_a_scripted_model_is_refused_by_name():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch deprecates it
        model = torch.jit.script(nn.Linear(4, 4))
    with pytest.raises(TypeError, match="ScriptModule"):
        amp.initialize(model)


def test_scripts_that_evaluate_only_or_never_initialize():
    """NVIDIA's BERT does both."""
    model = Linear()
    optimizer = torch.optim.SGD(model.parameters())
    assert next(amp.master_params(optimizer)) is model.weight
    options = {"opt_level": "O2", "keep_batchnorm_fp32": False, "loss_scale": "dynamic"}
    assert amp.initialize(model, optimizers=None, **options) is model


def test_a_script_clips_the_masters_after_each_micro_batch(backend, flag):
    """As NVIDIA's run_squad.py does, also after an overflow, and with a flag that stays set."""
    model = Linear().half().to(backend.device)
    optimizer = amp.initialize(model, torch.optim.SGD(model.parameters(), 1), opt_level="O2")[1]
    expected = exact(model.weight)
    for factor in (torch.inf, 1):
        total = 0
        for _ in range(2):
            grad = gradient(backend.device)
            backward(model(grad * factor), optimizer)
            grads = [param.grad for param in amp.master_params(optimizer)]
            norm, _ = amp_C.multi_tensor_l2norm(65536, flag, [grads], False)
            amp_C.multi_tensor_scale(65536, flag, [grads, grads], 0.5 / norm.item())
            total = 0.5 * (total + exact(grad)) / (total + exact(grad)).norm()
        optimizer.step()
    assert_close(next(amp.master_params(optimizer)), expected - total)


def test_state_that_an_optimizer_made_before_initialize_moves_to_the_masters():
    """XLM's Adam fills its state in its constructor, and never again."""
    model = Linear()
    optimizer = torch.optim.Adagrad(model.parameters(), initial_accumulator_value=1e-9)
    amp.initialize([model], [optimizer], opt_level="O2")
    (master,) = amp.master_params(optimizer)
    assert list(optimizer.state) == [master] and optimizer.state[master]["sum"].eq(1e-9).all()

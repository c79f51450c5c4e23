"""The API of 2018, and the private names through which scripts steer amp."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import float16, float32, nn

import apex
from apex import amp
from apex.amp import _amp_state
from tests.apex.models import Linear, backward, gradient, network, scale_of
from tests.apex.reference import exact
from tests.support.compare import assert_close

# amp.init casts on the GPU if there is one.
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def product(device=DEVICE):
    return (torch.ones(2, 2, device=device) @ torch.ones(2, 2, device=device)).dtype


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.125)


def test_init_casts_everywhere_until_it_is_deactivated(backend):
    cast = float16 if backend.device.type == DEVICE else float32
    assert not hasattr(_amp_state, "handle")
    amp.init()
    handle = amp.init(True, verbose=False)  # the second takes the place of the first
    assert _amp_state.handle is handle and handle.is_active()
    assert product(backend.device) == cast
    for pause in (amp.handle.disable_casts, handle._disable_casts):
        with pause():
            assert product(backend.device) == float32 and not handle.is_active()
    handle._is_active = False
    assert product(backend.device) == float32
    handle._is_active = True
    handle._clear_cache()
    assert product(backend.device) == cast
    assert amp.half_function(lambda x: x.dtype)(torch.ones(1)) == float16
    handle._deactivate()
    assert product(backend.device) == amp.half_function(lambda x: x.dtype)(torch.ones(1)) == float32
    assert not torch.overrides.has_torch_function((torch.ones(1),))


def test_a_disabled_handle_does_nothing():
    model, handle = Linear(), amp.init(enabled=False)
    optimizer, loss = sgd(model), model(gradient())
    with (
        handle.scale_loss(loss, optimizer) as scaled,
        handle.wrap_optimizer(optimizer).scale_loss(loss) as too,
    ):
        assert scaled is loss is too
    handle._clear_cache()
    assert product() == float32 and not handle.is_active()


def test_training_follows_fp32_and_sees_each_new_weight(backend):
    model = network().to(backend.device)
    plain, input, target = copy.deepcopy(model), backend.randn(16, 12), backend.randn(16, 3)
    runs = []
    for each, enabled in ((plain, False), (model, True)):
        handle, optimizer, losses = amp.init(enabled, loss_scale=128), sgd(each), []
        for _ in range(5):
            optimizer.zero_grad()
            loss = F.mse_loss(each(input), target)
            with handle.scale_loss(loss, optimizer) as scaled:
                scaled.backward()
            optimizer.step()
            losses.append(loss.item())
        runs.append(losses)
    assert runs[1] == pytest.approx(runs[0], rel=2**-8) and runs[0][-1] < 0.9 * runs[0][0]


def test_an_overflow_skips_the_step_and_the_step_is_not_cast():
    model, handle, seen = Linear().to(DEVICE), amp.init(), []
    optimizer, start, grad = sgd(model), exact(model.weight), gradient(DEVICE)
    optimizer.register_step_pre_hook(lambda *_: seen.append(product()))
    for factor in (torch.inf, 1):
        optimizer.zero_grad()
        with handle.scale_loss(model(grad * factor), optimizer) as scaled:
            scaled.backward()
        optimizer.step()
    assert_close(model.weight, start - 0.125 * exact(grad))
    assert seen == [float32] and handle._default_scaler.loss_scale() == 2**15


def test_a_wrapped_optimizer_has_a_scale_for_each_loss():
    model = Linear().to(DEVICE)
    optimizer = amp.init().wrap_optimizer(sgd(model), num_loss=2)
    start, grad = exact(model.weight), gradient(DEVICE)
    for factors in ((1, torch.inf), (1, 0.5)):
        optimizer.zero_grad()
        for factor in factors:
            with optimizer.scale_loss(model(grad * factor)) as scaled:
                scaled.backward()
        optimizer.step()
    assert_close(model.weight, start - 0.125 * 1.5 * exact(grad))
    assert [scaler.loss_scale() for scaler in optimizer._loss_scaler] == [2**16, 2**15]


def test_binary_cross_entropy_runs_in_fp32(backend):
    amp.init()
    scores, target = backend.randn(2, 9).sigmoid()
    expected = F.binary_cross_entropy(exact(scores), exact(target))
    assert_close(F.binary_cross_entropy(scores, target), expected)


def test_the_handle_of_o1_turns_its_casts_off():
    model, seen = nn.Sequential(nn.Linear(4, 4)), []
    model[0].register_forward_hook(lambda *args: seen.append(args[2].dtype))
    amp.initialize(model, opt_level="O1")(torch.ones(4))
    _amp_state.handle._deactivate()
    model(torch.ones(4))
    amp.initialize(nn.Linear(1, 1), opt_level="O1")
    model(torch.ones(4))
    assert seen == [float16, float32, float16]


def test_the_state_has_no_options_until_it_is_set_up():
    """Programs ask ``hasattr`` to learn whether amp is in use."""
    assert not any(
        hasattr(_amp_state, name) for name in ("opt_properties", "loss_scalers", "handle")
    )
    assert amp.state_dict() == {}
    assert amp.half_function(torch.neg)(torch.ones(1)).dtype == float32
    amp.initialize(network(), opt_level="O2")
    assert _amp_state.opt_properties.enabled
    _amp_state.opt_properties.enabled = False
    amp.initialize(network(), opt_level="O2")
    assert _amp_state.opt_properties.enabled


def test_a_program_casts_around_data_parallel_itself():
    """As catalyst does."""
    amp.initialize(network(), opt_level="O2")
    dtype = _amp_state.opt_properties.options["cast_model_type"]
    helpers, batch = apex.amp._initialize, {"x": [torch.ones(1), torch.tensor(1)], "mode": "fwd"}
    cast = helpers.applier(batch, lambda tensor: helpers.to_type(dtype, tensor))
    assert [tensor.dtype for tensor in cast["x"]] == [float16, torch.int64]
    assert cast["mode"] == "fwd"


def test_a_script_steers_the_scaler():
    model = Linear()
    optimizer = amp.initialize(model, sgd(model), opt_level="O1", verbosity=0)[1]
    scaler, scales = _amp_state.loss_scalers[0], []
    scaler._loss_scale, scaler._scale_seq_len = 8.0, 2
    scaler._min_loss_scale, scaler._max_loss_scale = 8.0, 16.0
    for factor in (1, 1, 1, 1, torch.inf, torch.inf):
        backward(model(gradient() * factor), optimizer)
        assert scaler._has_overflow == optimizer._amp_stash.already_patched == (factor != 1)
        optimizer.step()
        optimizer.zero_grad()
        assert not optimizer._amp_stash.already_patched
        scales.append(scale_of())
    assert scales == [8, 16, 16, 16, 8, 8]


def test_the_resume_recipe_of_nvidia_s_bert():
    model = network()
    optimizer = amp.initialize(model, sgd(model), opt_level="O2")[1]
    optimizer._lazy_init_maybe_master_weights()
    optimizer._amp_stash.lazy_init_called = True
    for master in amp.master_params(optimizer):
        master.data.fill_(0.3)
    optimizer._master_params_to_model_params()
    (halves,), (masters,) = (
        optimizer._amp_stash.fp16_groups,
        optimizer._amp_stash.fp32_from_fp16_groups,
    )
    assert halves == [param for param in model.parameters() if param.dtype == float16]
    assert all(tensor.eq(0.3).all() for tensor in (*halves, *masters))
    assert [master.dtype for master in masters] == [float32] * len(halves)


def test_a_model_beside_its_own_child(backend):
    """OpenNMT-py passes its generator too, calls it in the loss, and drops what is returned."""
    model = network().to(backend.device)
    generator, optimizer = model[4], sgd(model)
    amp.initialize([model, generator], optimizer, opt_level="O2", loss_scale=8.0)
    backward(generator(backend.randn(5, 40)).sum(), optimizer)
    assert optimizer.param_groups[0]["params"][-1].grad.tolist() == [5, 5, 5]


@pytest.mark.parametrize("replace", [amp.init, lambda: amp.initialize(Linear(), opt_level="O1")])
def test_an_earlier_handle_still_scales_skips_and_deactivates(replace):
    model, handle = Linear().to(DEVICE), amp.init()
    optimizer, start = sgd(model), model.weight.detach().clone()
    replace()
    with handle.scale_loss(model(gradient(DEVICE) * torch.inf), optimizer) as scaled:
        scaled.backward()
    optimizer.step()
    assert torch.equal(model.weight, start) and product() == float16
    with amp.disable_casts():
        handle._deactivate()
    assert product() == float32


def test_another_thread_cannot_deactivate():
    handle = amp.init()
    with ThreadPoolExecutor() as pool, pytest.raises(RuntimeError, match="only the thread"):
        pool.submit(handle._deactivate).result()
    assert handle.is_active()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_data_loader_s_workers_do_not_cast():
    amp.init()
    options = {"num_workers": 1, "multiprocessing_context": "fork"}
    loader = torch.utils.data.DataLoader([0], collate_fn=lambda _: product("cpu"), **options)
    assert list(loader) == [float32]


def test_a_pause_inside_forward():
    class Model(nn.Linear):
        def forward(self, input):
            _amp_state.handle._is_active = False
            paused = super().forward(input).dtype
            _amp_state.handle._is_active = True
            return paused, super().forward(input).dtype

    assert amp.initialize(Model(4, 4), opt_level="O1")(torch.ones(4)) == (float32, float16)

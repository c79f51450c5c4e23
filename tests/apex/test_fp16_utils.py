"""The helpers of `apex.fp16_utils`, for loops that keep their masters and scale by hand."""

import copy
import io

import pytest
import torch
from torch import float16, float32, nn

from apex import fp16_utils
from apex.fp16_utils.loss_scaler import DynamicLossScaler, LossScaler
from tests.apex.models import Linear, gradient, network
from tests.apex.reference import exact
from tests.support.compare import assert_close


@pytest.mark.parametrize(
    ("convert", "prefix"), [(fp16_utils.FP16Model, "network."), (fp16_utils.network_to_half, "1.")]
)
def test_a_halved_network_keeps_its_batch_norm_s_digits(backend, convert, prefix):
    model, input = network().to(backend.device), backend.randn(8, 12)
    nn.init.normal_(model[1].weight)
    plain, weight = copy.deepcopy(model).double(), model[0].weight
    halved = convert(model)
    assert list(halved.state_dict()) == [prefix + key for key in plain.state_dict()]
    assert model[0].weight is weight and weight.dtype == float16
    assert torch.equal(model[1].weight.double(), plain[1].weight)
    assert model[1].running_mean.dtype == float32
    output = halved(input)
    assert output.dtype == float16
    torch.testing.assert_close(output.double(), plain(input.double()), rtol=0, atol=2**-7)


def test_fp16_model_leaves_token_ids_alone():
    model = fp16_utils.FP16Model(nn.Embedding(3000, 2))
    assert torch.equal(model(torch.tensor(2999)), model.network.weight[2999])


def test_convert_network_casts_gradients_and_a_batch_norm_with_no_weights():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2, affine=False))
    model(torch.randn(4, 2)).sum().backward()
    assert fp16_utils.convert_network(model, float16) is model
    assert model[0].weight.grad.dtype == model[1].running_var.dtype == float16
    assert model[1].num_batches_tracked.dtype == torch.int64


@pytest.mark.parametrize("flat", [False, True])
def test_a_loop_by_hand(backend, flat):
    model = Linear()
    model.unused = nn.Parameter(torch.ones(3))
    model.frozen = nn.Parameter(torch.ones(3), requires_grad=False)
    params, masters = fp16_utils.prep_param_lists(model.half().to(backend.device), flat)
    optimizer, expected = torch.optim.SGD(masters, 1e-4), exact(model.weight)
    scaler = DynamicLossScaler(2**19, scale_window=3)
    for _ in range(8):
        model.zero_grad()
        grad = gradient(backend.device)
        grad[0] = 0.25
        scaler.backward(model(grad))
        overflowed = scaler.has_overflow(params)
        assert overflowed == (scaler.loss_scale > 2**17)
        if not overflowed:
            fp16_utils.model_grads_to_master_grads(params, masters, flat)
            masters[0].grad /= scaler.loss_scale
            optimizer.step()
            fp16_utils.master_params_to_model_params(params, masters, flat)
            expected -= 1e-4 * exact(grad)
        scaler.update_scale(overflowed)
    assert (scaler.cur_scale, scaler.last_overflow_iter) == (2**17, 5)
    assert_close(masters[0][:40], expected)
    assert torch.equal(model.weight, masters[0][:40].half()) and model.unused.eq(1).all()
    assert len(params) == 2


def test_a_static_scaler():
    scaler, weight = LossScaler(2**17), torch.ones(1, requires_grad=True)
    scaler.backward((weight * 2**-10).sum())
    scaler.update_scale(True)
    assert fp16_utils.to_python_float(weight.grad) == 128 and scaler.loss_scale == 2**17
    assert scaler.scale_gradient(None, (weight.grad, None), None)[0] == 2**24
    with pytest.raises(ValueError, match="scale"):
        LossScaler(0)


def test_fp16_optimizer_loads_a_checkpoint_with_the_older_scaler():
    optimizer = fp16_utils.FP16_Optimizer(torch.optim.SGD(Linear().half().parameters()))
    scaler, file = DynamicLossScaler(256, scale_window=10), io.BytesIO()
    for overflowed in (True, False, False):
        scaler.update_scale(overflowed)
    torch.save(optimizer.state_dict() | {"loss_scaler": scaler}, file)
    optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    loaded = optimizer.loss_scaler
    assert optimizer.dynamic_loss_scale and optimizer.loss_scale == 128
    assert (loaded._unskipped, loaded._scale_seq_len) == (2, 10)

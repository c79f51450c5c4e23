import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import halfstep
from halfstep.normalization import (
    FusedLayerNorm,
    FusedRMSNorm,
    dropout_add_layer_norm,
    fuse_norms,
    layer_norm,
    rms_norm,
)
from tests.support.compare import FP32_ERROR, assert_close
from tests.support.layouts import leaves


def build_model(device="cpu"):
    model = nn.Sequential(nn.Linear(8, 40), nn.LayerNorm(40), nn.Sequential(nn.RMSNorm(40, 1e-6)))
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    return model.to(device)


def output_and_gradients(model, input, run=None):
    model.zero_grad()
    (input,) = leaves(input)
    output = (run or model)(input)
    output.sin().sum().backward()
    return [output, input.grad, *(parameter.grad for parameter in model.parameters())]


def test_fuse_norms_keeps_parameters_hooks_and_keys(backend):
    model, input, calls = build_model(backend.device), backend.randn(5, 8), []
    model[1].register_forward_hook(lambda *_: calls.append(1))
    parameters, keys = list(model.parameters()), list(model.state_dict())
    expected = copy.deepcopy(model).double()(input.double())

    assert fuse_norms(fuse_norms(model)) is model
    assert (type(model[1]), type(model[2][0])) == (FusedLayerNorm, FusedRMSNorm)
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert list(model.state_dict()) == keys
    assert_close(model(input), expected)
    assert len(calls) == 2
    backend.assert_ran("normalization/forward")


def test_fuse_norms_leaves_subclasses_and_refuses_other_objects():
    class ChannelsFirst(nn.LayerNorm):
        pass

    assert type(fuse_norms(ChannelsFirst(4))) is ChannelsFirst
    assert type(fuse_norms(nn.LayerNorm(4))) is FusedLayerNorm
    with pytest.raises(TypeError, match="model"):
        fuse_norms([nn.LayerNorm(4)])


@pytest.mark.parametrize("way", ["deepcopy", "pickle", "reentrant", "non-reentrant"])
def test_copies_and_checkpointing_equal_plain_eager(backend, way):
    model, input = fuse_norms(build_model(backend.device)), backend.randn(5, 8)
    expected = output_and_gradients(model, input)
    if way in ("deepcopy", "pickle"):
        twin = copy.deepcopy(model) if way == "deepcopy" else pickle.loads(pickle.dumps(model))
        actual = output_and_gradients(twin, input)
    else:
        reentrant = way == "reentrant"
        actual = output_and_gradients(
            model, input, lambda x: checkpoint(model, x, use_reentrant=reentrant)
        )
    assert all(map(torch.equal, actual, expected))
    backend.assert_ran("normalization/backward")


def test_backward_stays_on_the_backend_of_its_forward(backend):
    (input,) = leaves(backend.randn(5, 40))
    output = layer_norm(input, 40)
    halfstep.set_backend("torch" if backend.has_kernels else "native")
    output.sum().backward()
    backend.assert_ran("normalization/backward")


@pytest.mark.extended
def test_float64_has_first_and_second_derivatives():
    def seeded(input, residual, weight, bias):
        torch.manual_seed(1)
        return dropout_add_layer_norm(input, residual, 6, weight, bias, p=0.3)

    tensors = leaves(*torch.randn(2, 3, 6).double(), *torch.randn(2, 6).double())
    for function in (seeded, lambda x, _, w, __: rms_norm(x, 6, w)):
        assert torch.autograd.gradcheck(function, tensors)
        assert torch.autograd.gradgradcheck(function, tensors)


def test_double_backward_after_a_kernel(backend):
    def penalty_gradient(norm, input):
        (input,) = leaves(input)
        (grad,) = torch.autograd.grad(norm(input, (40,)).sin().sum(), input, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), input)[0]

    input = backend.randn(5, 40)
    expected = penalty_gradient(nn.functional.layer_norm, input.double())

    # A GPU's rsqrt may be off by 2 ulp, as its ex2 may. That scales a row of the kernel's output,
    # and two derivatives of the sine magnify it by what float64 shows here.
    def off_by_two_ulp(input, shape):
        output = nn.functional.layer_norm(input, shape)
        return output + output.detach() * 2 * torch.finfo(torch.float32).eps

    allowed = (penalty_gradient(off_by_two_ulp, input.double()) - expected).abs()
    terms = expected.abs().max() + allowed / FP32_ERROR
    assert_close(penalty_gradient(layer_norm, input), expected, terms=terms)
    backend.assert_ran("normalization/forward")


def test_what_kernels_cannot_read_takes_torch_ops(backend):
    input = backend.randn(5, 40)
    expected = nn.functional.layer_norm(input.double(), (40,))
    assert_close(layer_norm(TwoTensor(input, input.clone()), 40).a, expected)
    assert_close(torch.vmap(lambda row: layer_norm(row, 40))(input), expected)
    assert_close(layer_norm(input.double(), 40), expected)
    assert layer_norm(input.to("meta"), 40).shape == input.shape
    assert not backend.launches


def test_batched_and_symbolic_zero_gradients(backend):
    input = backend.randn(2, 40)
    jacobian = torch.autograd.functional.jacobian
    expected = jacobian(lambda x: nn.functional.layer_norm(x, (40,)), input.double())
    assert_close(jacobian(lambda x: layer_norm(x, 40), input, vectorize=True), expected)
    layer_norm(input.requires_grad_(), 40).sgn().sum().backward()
    assert not input.grad.any()

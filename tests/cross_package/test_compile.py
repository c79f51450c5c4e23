"""The norms and the losses under torch.compile."""

from unittest import mock

import pytest
import torch
from torch import nn

from halfstep.normalization import FusedLayerNorm, FusedRMSNorm, dropout_add_layer_norm
from halfstep.xentropy import cross_entropy, linear_cross_entropy
from tests.support.compare import assert_close
from tests.support.layouts import leaves

WIDTH = 40
KERNELS = [f"{op}/{way}" for op in ("normalization", "xentropy") for way in ("forward", "backward")]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    # Inductor otherwise draws the dropout's seed in a way of its own.
    with torch._inductor.config.patch(fallback_random=True):
        yield


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = FusedLayerNorm(WIDTH), FusedRMSNorm(WIDTH)
        self.gain, self.head = nn.Parameter(torch.ones(WIDTH)), nn.Linear(WIDTH, 51)
        for parameter in self.parameters():
            nn.init.normal_(parameter)

    def forward(self, input, target):
        hidden = dropout_add_layer_norm(self.first(input), input, WIDTH, self.gain, p=0.25)
        hidden, (weight, bias) = self.last(hidden), self.head.parameters()
        return (
            cross_entropy(hidden.transpose(1, 2), target, label_smoothing=0.1)
            + linear_cross_entropy(hidden, weight, target, linear_bias=bias)
            + linear_cross_entropy(hidden, weight, target, reduction="none").mean()
        )


def loss_and_gradients(run, model, input, target):
    (input,) = leaves(input)
    torch.manual_seed(1)
    loss = run(input, target)
    return [loss, *torch.autograd.grad(loss, [input, *model.parameters()])]


@pytest.mark.extended
def test_a_whole_graph_under_inductor_equals_eager(backend):
    model = Model().to(backend.device)
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for rows in (5, 7):
        input = backend.randn(3, rows, WIDTH)
        target = torch.randint(WIDTH, (3, rows), device=backend.device)
        target[0, 1] = -100
        expected = loss_and_gradients(model, model, input, target)
        backend.launches.clear()
        with torch.compiler.set_stance("default" if rows == 5 else "fail_on_recompile"):
            actual = loss_and_gradients(compiled, model, input, target)
        for result, eager in zip(actual, expected, strict=True):
            assert_close(result, eager.double())
        backend.assert_ran(*KERNELS)


@pytest.mark.parametrize("how", ["export", "compile"])
def test_second_derivatives_through_the_registered_ops_equal_eager(backend, how):
    model, (input,) = Model().to(backend.device), leaves(backend.randn(3, 5, WIDTH))
    target = torch.randint(WIDTH, (3, 5), device=backend.device)
    if how == "export":  # with the registered ops, as in programs that are already on disk
        with mock.patch("torch.compiler.is_exporting", lambda: False):
            traced = torch.export.export(model, (input, target)).module()
    else:  # the one backend that leaves backward to autograd
        traced = torch.compile(model, backend="eager", fullgraph=True)
    results = []
    for run in (traced, model):
        torch.manual_seed(1)
        (grad,) = torch.autograd.grad(run(input, target), input, create_graph=True)
        results.append(torch.autograd.grad(grad.square().sum(), [input, *model.parameters()]))
    for result, eager in zip(*results, strict=True):
        assert_close(result, eager.double())
    backend.assert_ran("normalization/forward", "xentropy/forward")


def opcheck(name, *arguments):
    results = torch.library.opcheck(getattr(torch.ops.halfstep, name).default, arguments)
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("form", ["layer", "rms", "dropout"])
def test_the_norms_pass_opcheck(backend, form):
    input, residual, grad = backend.randn(3, 2, 5, WIDTH, dtype=torch.float16)
    weight, bias = backend.randn(2, WIDTH)
    seed = torch.tensor([7], device=backend.device)
    tensors, settings = {
        "layer": ([input, None, weight, bias], (None, WIDTH, 1e-5, 0.0, True)),
        "rms": ([input, None, None, None], (None, WIDTH, 1e-5, 0.0, False)),
        "dropout": ([input, residual, weight, None], (seed, WIDTH, 1e-5, 0.25, True)),
    }[form]
    opcheck("norm", *leaves(*tensors), *settings)
    _, stats = torch.ops.halfstep.norm(*tensors, *settings)
    opcheck("norm_backward", [stats], grad, [t is not None for t in tensors], *tensors, *settings)
    backend.assert_ran("normalization/forward", "normalization/backward")


@pytest.mark.extended
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_losses_pass_opcheck(backend, reduction):
    target = torch.tensor([3, -100, 0, 50, 7], device=backend.device)
    labels = (target, backend.randn(51).abs(), -100, 0.1, reduction)
    logits = backend.randn(5, 51, dtype=torch.float16)
    opcheck("cross_entropy", *leaves(logits), *labels)
    loss, normalisers, share = torch.ops.halfstep.cross_entropy(logits, *labels)
    saved = [normalisers, None if reduction == "none" else share]
    opcheck("cross_entropy_backward", saved, loss, [True], logits, *labels)

    layer = [backend.randn(*shape) for shape in [(5, 8), (51, 8), (51,)]]
    early = [reduction != "none"] * 3
    opcheck("linear_cross_entropy", *leaves(*layer), torch.float32, early, *labels)
    operands = (*layer, torch.float32, early, *labels)
    _, factor, *grads = torch.ops.halfstep.linear_cross_entropy(*operands)
    saved = [factor, *(grad if early[0] else None for grad in grads)]
    opcheck("linear_cross_entropy_backward", saved, loss, [True] * 3, *operands)
    backend.assert_ran("xentropy/forward", "xentropy/backward")


@pytest.mark.extended
def test_inductor_s_own_seeds_give_one_mask_to_both_passes_and_a_new_one_to_each_call(backend):
    def gradient(input):
        output = compiled(input, torch.zeros_like(input))
        return output, *torch.autograd.grad(output.sin().sum(), input)

    compiled = torch.compile(
        lambda *tensors: dropout_add_layer_norm(*tensors, WIDTH, p=0.5), fullgraph=True
    )
    input = torch.ones(20, WIDTH, device=backend.device, requires_grad=True)
    with torch._inductor.config.patch(fallback_random=False):
        (output, grad), (other, _) = gradient(input), gradient(input)
    assert not grad[output < 0].any() and grad[output > 0].any()
    assert not torch.equal(output, other)

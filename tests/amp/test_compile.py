"""MixedPrecision models under torch.compile, as one graph."""

import pytest
import torch
from torch import bfloat16, float16, nn

from halfstep.amp import MixedPrecision
from halfstep.optimizers import FusedAdam
from tests.amp.models import Net
from tests.optimizers.reference import assert_identical


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def check_compiled(model, mp, compiled, dtype):
    """Loss and gradients equal eager's but for rounding, and steps need no new graph."""
    input, labels = torch.randn(8, 6), torch.randn(8, 3)
    input[0, 0] = 1e9 if model.first.weight.dtype == bfloat16 else 3.0

    def loss_and_gradients(run):
        model.zero_grad()
        loss = run(input, labels=labels)
        mp.backward(loss)
        return [loss.detach(), *(param.grad for param in model.parameters())]

    expected = loss_and_gradients(model.forward)
    for actual, eager in zip(loss_and_gradients(compiled), expected, strict=True):
        assert actual.dtype == eager.dtype
        # A compiler may leave out the roundings between ops.
        assert (actual - eager).abs().max() <= 4 * torch.finfo(dtype).eps * eager.abs().max()
    with torch.compiler.set_stance("fail_on_recompile"):
        for _ in range(3):
            assert not mp.step().skipped
            loss = loss_and_gradients(compiled)[0]
    assert loss < expected[0]


def prepare(model, given, level, **options):
    return MixedPrecision(
        given, FusedAdam(model.parameters(), 0.01), level, loss_scale=8, **options
    )


@pytest.mark.extended
@pytest.mark.parametrize(("level", "kept"), [("O1", ()), ("O2", "first")])
def test_inductor(level, kept):
    model = Net()
    mp = prepare(model, model, level, keep_fp32=kept)
    before = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    check_compiled(model, mp, torch.compile(model, fullgraph=True), float16)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == before + 1


@pytest.mark.parametrize(("level", "dtype"), [("O1", bfloat16), ("O2", float16), ("O3", bfloat16)])
@pytest.mark.parametrize("order", ["compile first", "compile last", "in place"])
def test_either_order(level, dtype, order):
    model, options = Net(), {"fullgraph": True, "backend": "aot_eager"}
    compiled = torch.compile(model, **options) if order == "compile first" else model
    mp = prepare(model, compiled, level, dtype=dtype)
    if order == "compile last":
        compiled = torch.compile(model, **options)
    elif order == "in place":
        model.compile(**options)
    check_compiled(model, mp, compiled, dtype)


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_compiled_layer_inside_an_eager_model_is_really_compiled(level):
    graphs = []
    model = nn.Sequential(nn.Linear(6, 6), Net())
    mp = prepare(model, model, level)
    input = torch.randn(8, 6)
    expected = model(input)
    model[1].compile(fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    output = model(input)
    mp.backward(output.float().mean())
    assert len(graphs) == 1
    assert_identical(output, expected)

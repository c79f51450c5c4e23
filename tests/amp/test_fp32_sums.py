"""A gradient that is a sum of thousands of terms is summed in fp32, whatever the weight's dtype."""

import copy

import pytest
import torch
from torch import nn

from halfstep.amp import MixedPrecision
from halfstep.optimizers import FusedAdam
from tests.amp.models import ADAMS, Weights

TOKENS = 2048


def assert_within_one_percent(actual, expected):
    actual, expected = actual.to_dense().float(), expected.to_dense()
    assert (actual - expected).norm() <= 0.01 * expected.norm()


class Lookup(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.table, self.function = nn.Parameter(torch.randn(5, 8)), function

    def forward(self, ids):
        return self.function(self.table, ids)


LOOKUPS = {
    "embedding": lambda: nn.Embedding(5, 8),
    "padding and frequency": lambda: nn.Embedding(5, 8, padding_idx=1, scale_grad_by_freq=True),
    "sparse": lambda: nn.Embedding(5, 8, sparse=True),
    "bag": lambda: nn.EmbeddingBag(5, 8),
    "indexing": lambda: Lookup(lambda table, ids: table[ids - 1]),
    "index_select": lambda: Lookup(lambda table, ids: table.index_select(0, ids.flatten())),
}


def assert_follows_fp32(backend, model, input, level):
    twin = copy.deepcopy(model)
    model.to(backend.device)
    mp = MixedPrecision(model, torch.optim.SGD(model.parameters()), level, dtype=torch.bfloat16)
    output = twin(input)
    weights = torch.rand(output.shape) + 0.5
    (output * weights).sum().backward()
    mp.backward((model(input.to(backend.device)).float() * weights.to(backend.device)).sum())
    for param, expected in zip(model.parameters(), twin.parameters(), strict=True):
        assert_within_one_percent(param.grad.cpu(), expected.grad)


@pytest.mark.parametrize("make", LOOKUPS.values(), ids=LOOKUPS)
def test_a_row_that_most_tokens_read(backend, make):
    ids = torch.randint(3, (TOKENS // 2, 2)) * (torch.rand(TOKENS // 2, 2) < 0.1)
    assert_follows_fp32(backend, make(), ids, "O2")


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.RMSNorm, lambda width: nn.GroupNorm(2, width)])
def test_an_unfused_norm_s_weights(backend, norm, level):
    model = nn.Sequential(nn.Linear(4, 16), norm(16))
    assert_follows_fp32(backend, model, torch.randn(TOKENS, 4) + 1, level)


@pytest.mark.extended
@pytest.mark.parametrize("kind", ADAMS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("reads", [False, True])
def test_accumulated_micro_batches(backend, kind, dtype, reads):
    model = Weights(backend.device, (40,))
    scale = 4.0 if dtype == torch.float16 else 1.0
    mp = MixedPrecision(model, kind(model.parameters()), "O2", dtype=dtype, loss_scale=scale)
    grads = (torch.rand(512, 40) + 0.5).to(backend.device, dtype).float()
    for grad in grads:
        mp.backward(model([grad]))
        if reads:
            model[0].grad.norm()
    torch.testing.assert_close(
        model[0].grad.float(), grads.sum(0), rtol=torch.finfo(dtype).eps, atol=0
    )
    assert_within_one_percent(mp.step().grad_norm, grads.sum(0).norm())


def test_accumulated_sparse_gradients(backend):
    model = nn.Embedding(3, 4, sparse=True).to(backend.device)
    mp = MixedPrecision(model, torch.optim.SGD(model.parameters()), "O2", dtype=torch.bfloat16)
    ids = torch.tensor([1], device=backend.device)
    for _ in range(300):
        mp.backward(model(ids).float().sum())
    assert mp.step().grad_norm == 600


@pytest.mark.parametrize("clear", ["to none", "in place", "through data"])
def test_clearing_a_gradient_clears_its_fp32_sum(backend, clear):
    model = Weights(backend.device, (40,))
    mp = MixedPrecision(model, FusedAdam(model.parameters()), "O2", dtype=torch.bfloat16)
    for size in (1000.0, 0.7):
        mp.backward(model([size]))
    if clear == "through data":
        model[0].grad.data.zero_()
    else:
        model.zero_grad(set_to_none=clear == "to none")
    mp.backward(model([0.25]))
    assert model[0].grad.eq(0.25).all()


WIDE_RANGE = {
    "pow": lambda x: x.pow(2).mean(),
    "operator": lambda x: (x**2).mean(),
    "square": lambda x: torch.square(x).mean(),
    "exp": lambda x: (x / 20).exp().mean(),
    "sum": lambda x: x.sum(),
    "cumsum": lambda x: x.flatten().cumsum(0)[-1],
    "norm": lambda x: torch.linalg.vector_norm(x, 1),
}


@pytest.mark.parametrize("function", WIDE_RANGE.values(), ids=WIDE_RANGE)
def test_results_beyond_fp16_are_finite_at_o1_on_every_device(backend, function):
    class Head(nn.Linear):
        def forward(self, input):
            return function(super().forward(input))

    model = Head(1, 256, bias=False).to(backend.device)
    nn.init.ones_(model.weight)
    input = torch.full((2, 1), 320.0, device=backend.device)
    expected = model(input)
    MixedPrecision(model, FusedAdam(model.parameters()))
    assert expected > 65504
    torch.testing.assert_close(model(input), expected)

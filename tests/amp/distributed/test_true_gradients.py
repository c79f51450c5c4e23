import contextlib

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from halfstep.amp import MixedPrecision
from halfstep.optimizers import FusedSGD
from tests.amp.models import Weights
from tests.support.ranks import on_cpu_backends, run_ranks

pytestmark = pytest.mark.extended

PASSES = {torch.float16: 16, torch.bfloat16: 256}  # a sum in bf16 would stall within 256
GRADS = torch.rand(2, 256, 40, generator=torch.Generator().manual_seed(0)).add(0.5).bfloat16()
CASES = [
    (level, dtype, syncs_each, views)
    for level, dtype in (("O1", torch.float16), ("O2", torch.float16), ("O2", torch.bfloat16))
    for syncs_each in (False, True)
    for views in (False, True)
]


def accumulate(backend):
    """Returns each case's update. Only the first rank reads a gradient, as a logger would."""
    updates = []
    for level, dtype, syncs_each, views in CASES:
        model = Weights("cpu", (40,))
        nn.init.zeros_(model[0])
        scale = 8.0 if dtype == torch.float16 else 1.0
        optimizer = FusedSGD(model.parameters(), lr=1.0)
        mp = MixedPrecision(model, optimizer, level, dtype=dtype, loss_scale=scale)
        ddp = DistributedDataParallel(model, gradient_as_bucket_view=views)
        passes = PASSES[dtype]
        for index, grad in enumerate(GRADS[dist.get_rank(), :passes], 1):
            with contextlib.nullcontext() if syncs_each or index == passes else ddp.no_sync():
                mp.backward(ddp([grad.float()]))
            if dist.get_rank() == 0 and index in (7, passes):
                assert model[0].grad.min() > 0.5 * index and model[0].grad.max() < 1.5 * index
        assert not mp.step().skipped
        updates.append(-next(mp.master_params()).detach().clone())
    return updates


@on_cpu_backends
def test_accumulated_gradients_are_true_and_equal_on_all_ranks(backend):
    for case, first, second in zip(CASES, *run_ranks(2, backend, accumulate), strict=True):
        expected = GRADS[:, : PASSES[case[1]]].float().sum(1).mean(0)
        assert first.equal(second), case
        assert (first - expected).norm() < 0.02 * expected.norm(), case

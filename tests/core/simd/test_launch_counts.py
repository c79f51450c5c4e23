import torch

from halfstep.amp import MixedPrecision
from halfstep.optimizers import FusedAdam
from tests.support.backends import use_backend


def test_only_the_calls_that_were_made_are_counted():
    model = torch.nn.Linear(4, 4)
    mp = MixedPrecision(model, FusedAdam(model.parameters()), "O2", loss_scale=1)
    mp.backward(model(torch.ones(4)).sum())
    with use_backend("simd") as backend:
        mp.step()
    kernels = "amp/scaled_norms", "amp/decide", "optimizers/adam", "amp/move_scale"
    assert backend.launches == {f"{kernel}.cpp": 1 for kernel in kernels}

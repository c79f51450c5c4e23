"""For ``halfstep doctor``: one step at O2, and one that overflows."""

import torch

from halfstep.amp import MixedPrecision
from halfstep.core.doctor.self_testing import Pairs, fp16_values, in_float64

__all__ = ["run"]


def run(device: torch.device) -> Pairs:
    start, grad = fp16_values(device, 300), fp16_values(device, 300, seed=1)
    model = torch.nn.ParameterList([start.float()])
    mp = MixedPrecision(model, torch.optim.SGD(model.parameters(), lr=0.5), "O2", loss_scale=128.0)
    norms = []
    for factor in (1.0, torch.inf):  # the second step must be skipped
        mp.backward((model[0] * grad).float().sum() * factor)
        norms.append(mp.step().grad_norm)
    return [
        (norms[0], in_float64(grad).norm()),
        (model[0], in_float64(start) - 0.5 * in_float64(grad)),
    ]

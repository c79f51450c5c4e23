"""For ``halfstep doctor``: three steps of FusedAdam in fp16."""

import torch

from halfstep.core.doctor.self_testing import Pairs, fp16_values, in_float64
from halfstep.optimizers import FusedAdam

__all__ = ["run"]


def run(device: torch.device) -> Pairs:
    weight = torch.nn.Parameter(fp16_values(device, 300))
    exact = torch.nn.Parameter(in_float64(weight))
    for param, optimizer_type in [(weight, FusedAdam), (exact, torch.optim.AdamW)]:
        optimizer = optimizer_type([param], lr=0.25, weight_decay=0.1)
        for step in (1, 2, 3):
            param.grad = fp16_values(param.device, 300, seed=step).to(param.dtype)
            optimizer.step()
    return [(weight, exact)]

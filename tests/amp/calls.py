"""A wrapped model whose forward calls any function with the arguments as they were cast."""

import dataclasses

import torch
from torch import nn

from halfstep.amp import MixedPrecision
from halfstep.optimizers import FusedAdam


class Calls(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(2, 2)

    def forward(self, function, batch=None, *others):
        return function(batch, *others)


def prepare(model, **options):
    return MixedPrecision(model, FusedAdam(model.parameters()), "O2", loss_scale=1, **options)


def third():
    """It has digits that 16 bits lose."""
    return torch.full((2,), 1 / 3)


@dataclasses.dataclass
class State:
    kept: torch.Tensor
    replaced: torch.Tensor

"""A run with compact state. Two rows of its weight are not zero, so that its files are small."""

import torch
from torch import nn

from halfstep.amp import LossScaler, MixedPrecision
from halfstep.optimizers import FusedAdam
from tests.compatibility.loops import OVERFLOWS

SIDE = 64  # the smallest square weight that is kept compact
ROWS = [0, SIDE - 1]


def layer(device="cpu"):
    model = nn.Linear(SIDE, SIDE, bias=False, device=device)
    with torch.no_grad():
        model.weight[1:-1] = 0
    return model


def loss_of(model, step):
    """Linear in the weight, with factors of a few bits."""
    inputs = (torch.arange(SIDE, device=model.weight.device) * (step + 2) % 7 - 3) / 4
    output = model(inputs[None].to(model.weight.dtype)).float()[0]
    return output[0] - output[-1] * (torch.inf if step in OVERFLOWS else 0.5)


def start(level, dtype, device="cpu", lr=0.05):
    model, scaler = layer(device), LossScaler(1024, growth_interval=2)
    optimizer = FusedAdam(model.parameters(), lr, (0.8, 0.9), weight_decay=0.1, compact=True)
    mp = MixedPrecision(model, optimizer, level, dtype=dtype, loss_scale=scaler)
    return {"model": model, "mp": mp}


def train(parts, steps):
    """Each step's loss scale."""
    scales = []
    for step in steps:
        parts["mp"].backward(loss_of(parts["model"], step))
        scales.append(float(parts["mp"].step().loss_scale))
    return torch.tensor(scales)


def continued(parts, steps):
    def exact_rows():
        return parts["mp"].fp32_state_dict()["weight"][ROWS, ::4].cpu()

    loaded, scales = exact_rows(), train(parts, steps)
    assert parts["mp"].state_dict()["optimizer"]["version"] == 2, "the state is no longer compact"
    return {"loaded": loaded, "loss_scale": scales, "moved": exact_rows() - loaded}

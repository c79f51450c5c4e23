"""Small models and training runs that the amp tests share."""

import copy

import torch
from torch import nn

from halfstep.amp import LossScaler, MixedPrecision
from halfstep.optimizers import FusedAdam

LEVELS = ["O0", "O1", "O2", "O3"]
# One that keeps its own masters, and one that is given them.
ADAMS = [FusedAdam, torch.optim.AdamW]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(6, 16), nn.LayerNorm(16), nn.Linear(16, 3)

    def forward(self, input, labels=None):
        output = self.last(self.norm(self.first(input)).tanh())
        return output if labels is None else (output.float() - labels).square().mean()


class Run:
    """A Net in training. Its weights and batches depend only on the seed and the step."""

    def __init__(self, device, level="O2", optimizer=FusedAdam, seed=0, **options):
        torch.manual_seed(seed)
        self.device = device
        self.model = Net().to(device)
        self.optimizer = optimizer(self.model.parameters(), lr=0.01)
        options.setdefault("loss_scale", LossScaler(1024.0, growth_interval=3))
        self.mp = MixedPrecision(self.model, self.optimizer, level, **options)

    def loss(self, step):
        values = torch.arange(48.0).mul(0.7).add(step).sin().view(8, 6).to(self.device)
        return self.model(values, labels=values[:, :3] * values[:, 3:])

    def train(self, steps, overflow_at=None):
        for step in steps:
            self.mp.backward(self.loss(step) * (torch.inf if step == overflow_at else 1))
            self.mp.step()
        return self

    def state(self):
        return copy.deepcopy({"model": self.model.state_dict(), "mp": self.mp.state_dict()})

    def load(self, state, order=("model", "mp")):
        for key in order:
            getattr(self, key).load_state_dict(state[key])
        return self


class Weights(nn.ParameterList):
    """Its loss has exactly the gradients that it is called with."""

    def __init__(self, device, *shapes):
        super().__init__(torch.randn(shape).to(device) for shape in shapes)

    __call__ = nn.Module.__call__  # ParameterList refuses to be called

    def forward(self, labels):
        pairs = zip(self, labels, strict=True)
        return sum((weight.float() * grad).sum() for weight, grad in pairs if grad is not None)


def exact_gradients(params):
    """Random sixteenths: their sums and their products with a power of two fit into bf16."""
    return [torch.randint(-15, 16, param.shape).div(16).to(param.device) for param in params]

"""A training step through all four packages. It has no matmul, so it repeats bit for bit."""

import functools

import torch
from torch import nn

from halfstep.amp import LossScaler, MixedPrecision
from halfstep.normalization import FusedLayerNorm, FusedRMSNorm, dropout_add_layer_norm
from halfstep.optimizers import FusedAdam, FusedLAMB, FusedSGD
from halfstep.xentropy import cross_entropy

ROWS, WIDTH = 37, 760
KERNELS = ("normalization/backward", "xentropy/backward", "amp/scaled_norms", "optimizers/adam")

# By the kernel that each runs on.
OTHER_OPTIMIZERS = {
    "optimizers/compact_adam": functools.partial(FusedAdam, compact=True),
    "optimizers/lamb": functools.partial(FusedLAMB, max_grad_norm=0.25),
    "optimizers/momentum_sgd": functools.partial(FusedSGD, momentum=0.9, dampening=0.1),
    "optimizers/sgd": FusedSGD,
}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = FusedLayerNorm(WIDTH), FusedRMSNorm(WIDTH)
        self.gain = nn.Parameter(torch.ones(WIDTH))
        self.shift = nn.Parameter(torch.zeros(ROWS, WIDTH))  # large enough for compact state

    def forward(self, input):
        hidden = dropout_add_layer_norm(self.first(input + self.shift), input, (WIDTH,), self.gain)
        return self.last(hidden)


class Training:
    """Every instance starts alike, and reads its batch and lr from tensors that stay in place."""

    def __init__(self, device, opt_level="O2", optimizer=FusedAdam):
        self.model = Model().to(device)
        self.input = torch.zeros(ROWS, WIDTH, device=device)
        self.target = torch.zeros(ROWS, dtype=torch.int64, device=device)
        self.lr = torch.zeros((), device=device)
        # On a CPU the count of skips is read directly, which a GPU polls without waiting.
        limit = 50 if device.type == "cuda" else None
        self.mp = MixedPrecision(
            self.model,
            optimizer(self.model.parameters(), lr=self.lr, weight_decay=0.1),
            opt_level,
            loss_scale=LossScaler(init_scale=1024.0, growth_interval=2, max_skipped_steps=limit),
            max_grad_norm=0.5,
        )

    def feed(self, batch):
        for place, value in zip((self.input, self.target, self.lr), batch, strict=True):
            place.copy_(value)

    def update(self):
        loss = cross_entropy(self.model(self.input), self.target, label_smoothing=0.1)
        self.mp.backward(loss)
        return loss, self.mp.step()

    def step(self):
        """Return the loss, skip flag, gradient norm and scale, then the weights, as one vector."""
        loss, result = self.update()
        parts = (loss, result.skipped, result.grad_norm, result.loss_scale)
        return torch.cat([p.detach().float().flatten() for p in (*parts, *self.model.parameters())])

    def run(self, batches):
        return torch.stack([self.feed(batch) or self.step() for batch in batches])


def make_batches(device, count=8):
    """The lr changes at each step, and the last but two overflows."""
    inputs, targets = torch.randn(count, ROWS, WIDTH), torch.randint(WIDTH, (count, ROWS))
    inputs[-3, 0, 0] = torch.inf
    rates = torch.linspace(0.02, 0.01, count)
    return list(zip(inputs.to(device), targets.to(device), rates.to(device), strict=True))


def assert_same_history(actual, expected):
    """Compare results of `Training.run` on `make_batches`."""
    assert expected[:, 1].tolist() == [0] * (len(expected) - 3) + [1, 0, 0]
    assert expected[-1].isfinite().all()
    assert not torch.equal(expected[-1, 4:], expected[-2, 4:])
    torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=0, atol=0, equal_nan=True)

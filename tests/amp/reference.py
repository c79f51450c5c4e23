"""Float64 counterparts of amp's kernel and of a whole MixedPrecision step."""

import torch
from torch import nn

from halfstep.amp.kernels.norms import scaled_norms
from tests.optimizers.reference import wide
from tests.support.compare import assert_close


def check_scaled_norms(sources, targets, multiplier):
    """Compare the norms and every product. A source that is not a target must stay as it is."""
    before = [wide(source) for source in sources]
    factor = None if multiplier is None else torch.tensor(float(multiplier)).to(sources[0].device)
    products = [values * (1 if factor is None else factor.item()) for values in before]

    norms = scaled_norms(sources, targets, factor).in_order()

    expected = torch.stack([product.square().sum().sqrt() for product in products])
    assert norms.dtype == torch.float32
    assert_close(norms, expected, terms=expected)
    for index, source in enumerate(sources):
        if targets:
            assert_close(targets[index], products[index], terms=0.0)
        if not targets or targets[index] is not source:
            assert torch.equal(wide(source), before[index])


class Twin:
    """The same training in float64, with a plain torch optimizer and no loss scale."""

    def __init__(self, params, make_optimizer, max_grad_norm=None):
        self.params = [nn.Parameter(wide(param)) for param in params]
        self.optimizer = make_optimizer(self.params)
        self.max_grad_norm = max_grad_norm
        self.steps = 0

    def step(self, grads):
        """Return the gradient norm."""
        for param, grad in zip(self.params, grads, strict=True):
            param.grad = None if grad is None else wide(grad)
        norm = nn.utils.clip_grad_norm_(self.params, self.max_grad_norm or torch.inf)
        self.optimizer.step()
        self.steps += 1
        return norm.double()

    def restart_from(self, tensors):
        """Take other weights, and keep the optimizer's state."""
        for param, tensor in zip(self.params, tensors, strict=True):
            param.data = wide(tensor)

    def assert_followed_by(self, tensors):
        """Each step may add the error of a short chain of fp32 operations."""
        for tensor, param in zip(tensors, self.params, strict=True):
            terms = max(1, self.steps) * param.detach().abs().clamp(min=1)
            assert_close(tensor, param.detach(), terms=terms)

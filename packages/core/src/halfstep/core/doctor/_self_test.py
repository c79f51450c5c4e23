"""One small fp16 computation per package, through its public names, against torch in float64."""

import importlib
import math
from collections.abc import Callable
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halfstep.core.backends import probe_values

TOLERANCE = 4 * torch.finfo(torch.float16).eps  # of a tensor's largest element

Pairs = list[tuple[Tensor, Tensor]]  # results, each with its float64 reference


def self_test(package: str, device: torch.device) -> float:
    """Return the largest relative error; a NaN counts as infinite."""
    errors = [
        (result.detach().cpu().double() - expected.detach()).abs().max() / expected.abs().max()
        for result, expected in _TESTS[package](importlib.import_module(package), device)
    ]
    return torch.stack(errors).detach().nan_to_num(math.inf, math.inf).max().item()


def _normalization(package: ModuleType, device: torch.device) -> Pairs:
    def through(layer_norm: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return lambda input, weight, bias: layer_norm(input, (200,), weight, bias)

    inputs = [_values(device, 5, 200), _values(device, 200), _values(device, 200, seed=1)]
    return _both_passes(through(package.layer_norm), through(F.layer_norm), inputs)


def _xentropy(package: ModuleType, device: torch.device) -> Pairs:
    target = torch.tensor([0, 77, -100, 200])

    def through(cross_entropy: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return lambda logits: cross_entropy(logits, target.to(logits.device), label_smoothing=0.1)

    inputs = [_values(device, 4, 201)]
    return _both_passes(through(package.cross_entropy), through(F.cross_entropy), inputs)


def _optimizers(package: ModuleType, device: torch.device) -> Pairs:
    weight = nn.Parameter(_values(device, 300))
    exact = nn.Parameter(_widened(weight))
    for param, optimizer_type in [(weight, package.FusedAdam), (exact, torch.optim.AdamW)]:
        optimizer = optimizer_type([param], lr=0.25, weight_decay=0.1)
        for step in (1, 2, 3):
            param.grad = _values(param.device, 300, seed=step).to(param.dtype)
            optimizer.step()
    return [(weight, exact)]


def _amp(package: ModuleType, device: torch.device) -> Pairs:
    start, grad = _values(device, 300), _values(device, 300, seed=1)
    model = nn.ParameterList([start.float()])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    mixed = package.MixedPrecision(model, optimizer, "O2", loss_scale=128.0)
    results = []
    for factor in (1.0, math.inf):  # the second step must be skipped
        mixed.backward((model[0] * grad).float().sum() * factor)
        results.append(mixed.step())
    return [
        (results[0].grad_norm, _widened(grad).norm()),
        (model[0], _widened(start) - 0.5 * _widened(grad)),
    ]


def _both_passes(
    op: Callable[..., Tensor], reference: Callable[..., Tensor], inputs: list[Tensor]
) -> Pairs:
    sides = []
    for function, leaves in [(op, inputs), (reference, list(map(_widened, inputs)))]:
        output = function(*(leaf.requires_grad_() for leaf in leaves))
        grad = _values(output.device, *output.shape, seed=2).to(output.dtype)
        sides.append([output, *torch.autograd.grad(output, leaves, grad)])
    return list(zip(*sides, strict=True))


def _values(device: torch.device, *shape: int, seed: int = 0) -> Tensor:
    return probe_values(*shape, seed=seed, device=device, dtype=torch.float16)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().double()


_TESTS: dict[str, Callable[[ModuleType, torch.device], Pairs]] = {
    "halfstep.normalization": _normalization,
    "halfstep.amp": _amp,
    "halfstep.optimizers": _optimizers,
    "halfstep.xentropy": _xentropy,
}

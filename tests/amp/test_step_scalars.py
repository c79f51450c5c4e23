"""On the kernels, a step leaves nothing to torch: its scalars are worked out there too."""

import math

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from halfstep.amp import LossScaler, MixedPrecision
from halfstep.amp.step.engine import _decide
from halfstep.amp.step.scale_state import Rules, ScaleState
from halfstep.optimizers import FusedAdam
from tests.support.backends import AVAILABLE
from tests.support.compare import assert_close

on_kernels = pytest.mark.parametrize(
    "backend", [name for name in AVAILABLE if not name.endswith("torch")], indirect=True
)


class TorchOps(TorchDispatchMode):
    """Lists torch's ops, less views, allocations, and reads of a number in host memory."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op.overloadpacket.__name__
        is_read = name == "_local_scalar_dense" and args[0].is_cpu
        if op.namespace == "aten" and not (op.is_view or "empty" in name or is_read):
            self.names.append(name)
        return op(*args, **kwargs or {})


def wrapped(device, tensors, **options):
    model = nn.ParameterList([torch.ones(3, device=device) for _ in range(tensors)])
    return model, MixedPrecision(model, FusedAdam(model.parameters()), "O2", **options)


@on_kernels
@pytest.mark.parametrize("max_grad_norm", [None, 1.0])
@pytest.mark.parametrize("loss_scale", ["dynamic", 128.0])
def test_a_step_runs_no_op_of_torch_s(backend, loss_scale, max_grad_norm):
    model, mp = wrapped(backend.device, 2, loss_scale=loss_scale, max_grad_norm=max_grad_norm)
    for factor in (0.25, math.inf, 0.25):
        mp.backward(sum(param.float().sum() for param in model) * factor)
        backend.launches.clear()
        with TorchOps() as ops:
            result = mp.step()
        assert bool(result.skipped) == (factor == math.inf)
    assert ops.names == []
    assert backend.launches.total() == (6 if backend.is_cuda else 4)
    backend.assert_ran("amp/scaled_norms", "amp/decide", "optimizers/adam", "amp/move_scale")


@on_kernels
def test_as_many_tensors_as_bert_has_take_eight_launches(backend):
    model, mp = wrapped(backend.device, 202, loss_scale=1.0, max_grad_norm=1.0)
    for param in model:
        param.grad = torch.full_like(param, 2)
    assert mp.step().grad_norm.item() == pytest.approx(2 * math.sqrt(3 * 202), rel=1e-6)
    assert backend.launches.total() == (8 if backend.is_cuda else 4)


def test_backward_starts_from_a_copy_of_the_scale_that_a_leaf_may_keep(backend):
    model = nn.ParameterList([torch.ones(1, device=backend.device)])
    mp = MixedPrecision(model, FusedAdam(model.parameters()), "O1", loss_scale=8.0)
    loss = model[0].view(())
    with TorchOps() as ops:
        mp.backward(loss)
    assert ops.names[:2] == ["clone", "clone"]  # one for the whole step, and one for this pass
    mp.backward(model[0].view(()))  # adds to the gradient in place
    assert model[0].grad.item() == 2
    result = mp.step()
    assert (result.grad_norm.item(), result.loss_scale.item()) == (2, 8)


@pytest.mark.parametrize("size", [1e-30, 1e-3, 1.0, 1e30])
@pytest.mark.parametrize(("scale", "max_norm"), [(None, 0.5), (3.0, None), (3.0, 0.5)])
def test_the_norm_and_the_divisor(backend, size, scale, max_norm):
    norms = backend.randn(75).abs() * size
    given = None if scale is None else torch.full((), scale, device=backend.device)
    check = _decide(norms, [], max_norm, given)
    norm = norms.cpu().double().norm()
    excess = ((norm + 1e-6) / (max_norm or math.inf)).clamp(min=1)
    assert_close(check.norm.cpu(), norm)
    assert_close(check.divisor.cpu(), excess * (scale or 1), roundings=3)
    assert not check.skipped and not check.found_inf
    backend.assert_ran("amp/decide")


@pytest.mark.parametrize(
    ("last", "earlier"), [(math.inf, 1), (math.nan, 1), (3e38, 1), (1, math.inf), (1, math.nan)]
)
def test_a_norm_that_is_not_finite_skips(backend, last, earlier):
    norms = torch.tensor([3e38, *[1.0] * 40, last], device=backend.device)
    check = _decide(norms, [], earlier_norm=norms.new_tensor(earlier))
    assert check.skipped.dtype == torch.bool
    assert check.skipped and check.found_inf and not check.norm.isfinite()
    backend.assert_ran("amp/decide")


@pytest.mark.parametrize(
    ("start", "rules"),
    [
        (5e-4, Rules(1.7, 0.3, 2, 1e-4, 1e-3, None)),
        (2.0**120, Rules(2.0**20, 0.5, 1, 1.0, 2.0**126, None)),  # growth would overflow
        (0.1, Rules(2.0, 0.5, 2, 0.1, 0.1, None)),
    ],
)
def test_the_scale_moves_exactly_as_on_pytorch(backend, start, rules):
    ours, theirs = ScaleState(start, rules), ScaleState(start, rules)
    ours.move_to(backend.device)
    for skips in [0] * 5 + [1] * 5 + [0, 1, 0, 0]:
        skipped = torch.tensor(bool(skips))
        copy = ours.update(skipped.to(backend.device), on_kernels=True)
        assert copy.item() == theirs.update(skipped).item()
        assert ours.state_dict() == theirs.state_dict()
    backend.assert_ran("amp/move_scale")


def test_backward_through_a_scale_that_has_moved_is_refused(backend):
    weight, scaler = nn.Parameter(backend.randn(3)), LossScaler(4.0, growth_interval=1)
    scaled = scaler.scale(weight.sum())
    scaled.backward(retain_graph=True)
    scaler.step(FusedAdam([weight]))
    scaler.update()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        scaled.backward()
    assert scaler.get_scale() == 8

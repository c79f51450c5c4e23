"""Weights that were loaded or edited replace their masters, and the others' digits stay."""

import pytest
import torch

from halfstep.amp.kernels.refresh import refresh
from tests.amp.models import Run


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_only_edited_elements_change(backend, dtype):
    shapes = [(), (3, 0, 5), (2, 16387), *((number % 23,) for number in range(200))]
    masters = [backend.randn(*shape) for shape in shapes]
    masters += [backend.randn(41)[1:], backend.randn(5, 9).t()]  # misaligned; not contiguous
    masters += [torch._neg_view(backend.randn(8)), backend.randn(8)]
    weights, expected = [master.to(dtype) for master in masters], []
    weights[-1] = torch._neg_view(-weights[-1])
    for weight, master in zip(weights, masters, strict=True):
        edited = backend.randn(*weight.shape) > 1
        weight.copy_(torch.where(edited, weight.abs() + 1, weight))
        expected.append(torch.where(edited, weight.float(), master))
    pairs = dict(zip(weights, masters, strict=True))
    refresh(pairs)
    assert all(map(torch.equal, masters, expected))
    if backend.is_cuda:
        backend.launches.clear()
        refresh(pairs)
        assert +backend.launches == {"amp/refresh.cu": 2}


def test_an_edit_between_unscale_and_step_is_honoured(backend):
    run = Run(backend.device, "O2", torch.optim.AdamW).train([0])
    run.mp.backward(run.loss(1))
    run.mp.unscale_()
    run.model.last.bias.data.fill_(100)
    assert not run.mp.step().skipped
    assert ((run.model.last.bias - 100).abs() < 1).all()

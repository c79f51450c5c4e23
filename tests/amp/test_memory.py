"""Memory stays flat over a long run."""

import gc
import resource
import sys
from pathlib import Path

import pytest
import torch

from halfstep.amp import MixedPrecision
from halfstep.core.cpu import cpu_matmul
from halfstep.optimizers import FusedAdam
from tests.amp.models import ADAMS, Run


def usage():
    """The peak resident KiB, the live tensors, and all objects that the collector tracks."""
    gc.collect()
    objects = gc.get_objects()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    tensors = sum(issubclass(type(value), torch.Tensor) for value in objects)
    return peak // (1024 if sys.platform == "darwin" else 1), tensors, len(objects)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ADAMS)
def test_memory_is_flat_over_5000_steps(backend, kind):
    run = Run(backend.device, "O2", kind, max_grad_norm=1.0)

    def train(hundreds):
        for _ in range(hundreds):
            run.train(range(100), overflow_at=50).state()

    train(3)
    usage()  # its own list counts towards the peak
    before = usage()
    train(50)
    kib, tensors, objects = (after - start for after, start in zip(usage(), before, strict=True))
    print(f"growth over 5,000 steps: {kib} KiB, {tensors} tensors, {objects} objects")
    assert tensors <= 0
    assert objects < 500  # a leak of one object in ten steps would show
    assert kib < 2048


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_is_flat_over_varying_row_counts_on_onednn(monkeypatch):
    def resident_mib_after(steps):
        for rows in torch.randint(200, 1500, (steps,)).tolist():
            mp.backward(model(torch.randn(rows, 256)).float().square().mean())
            mp.step()
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() >> 20

    monkeypatch.setattr(cpu_matmul, "_mkl_ignores_avx512", lambda: True)
    model = torch.nn.Sequential(torch.nn.Linear(256, 1024), torch.nn.Linear(1024, 256))
    mp = MixedPrecision(model, FusedAdam(model.parameters()), "O2", loss_scale=8)
    settled = resident_mib_after(100)
    assert resident_mib_after(500) - settled < 50  # with code for every shape, over 500

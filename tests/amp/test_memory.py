"""Memory stays flat over a long run."""

import gc
import resource
import sys

import pytest
import torch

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

"""With halfstep's optimizers, a step never waits for the device."""

import pytest

from tests.support.backends import AVAILABLE, ON_CUDA_DEVICE
from tests.support.training import (
    KERNELS,
    OTHER_OPTIMIZERS,
    Training,
    assert_same_history,
    make_batches,
)

pytestmark = pytest.mark.parametrize(
    "backend", [name for name in AVAILABLE if name in ("emulator", *ON_CUDA_DEVICE)], indirect=True
)


def test_a_sync_would_be_noticed(backend, features):
    value = backend.randn()
    with features.forbid_syncs(), pytest.raises(RuntimeError, match="synchronizing"):
        value.item()


def check_no_sync(device, features, *options):
    batches = make_batches(device)
    expected = Training(device, *options).run(batches)  # takes the first-use checks
    training = Training(device, *options)
    with features.forbid_syncs():
        actual = training.run(batches)
    assert_same_history(actual, expected)


@pytest.mark.parametrize("opt_level", ["O0", "O1", "O2", "O3"])
def test_steps_never_sync(backend, features, opt_level):
    check_no_sync(backend.device, features, opt_level)
    backend.assert_ran(*KERNELS)


@pytest.mark.extended
@pytest.mark.parametrize("kernel", OTHER_OPTIMIZERS)
def test_nor_do_those_of_the_other_optimizers(backend, features, kernel):
    check_no_sync(backend.device, features, "O2", OTHER_OPTIMIZERS[kernel])
    backend.assert_ran(kernel)


def test_nor_does_lamb_when_it_takes_the_norm_by_itself(backend, features):
    param = backend.randn(300).requires_grad_()
    optimizer, param.grad = OTHER_OPTIMIZERS["optimizers/lamb"]([param]), backend.randn(300)
    optimizer.step()
    with features.forbid_syncs():
        optimizer.step()
    backend.assert_ran("optimizers/gradient_norm")

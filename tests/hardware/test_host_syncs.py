"""With FusedAdam, a step never waits for the device."""

import pytest

from tests.support.backends import AVAILABLE, ON_CUDA_DEVICE
from tests.support.training import KERNELS, Training, assert_same_history, make_batches

pytestmark = pytest.mark.parametrize(
    "backend", [name for name in AVAILABLE if name in ("emulator", *ON_CUDA_DEVICE)], indirect=True
)


def test_a_sync_would_be_noticed(backend, features):
    value = backend.randn()
    with features.forbid_syncs(), pytest.raises(RuntimeError, match="synchronizing"):
        value.item()


@pytest.mark.parametrize("opt_level", ["O0", "O1", "O2", "O3"])
def test_steps_never_sync(backend, features, opt_level):
    batches = make_batches(backend.device)
    expected = Training(backend.device, opt_level).run(batches)  # takes the first-use checks
    training = Training(backend.device, opt_level)
    with features.forbid_syncs():
        actual = training.run(batches)
    assert_same_history(actual, expected)
    backend.assert_ran(*KERNELS)

import pytest
import torch

from apex.amp import _amp_state


@pytest.fixture(autouse=True)
def uninitialized_amp():
    """amp keeps one state for the process, as Apex's did."""
    yield
    if hasattr(_amp_state, "handle"):
        _amp_state.handle._deactivate()
        del _amp_state.handle
    vars(_amp_state).clear()


@pytest.fixture
def flag(backend):
    return torch.zeros(1, dtype=torch.int32, device=backend.device)

import pytest

from apex.amp import _amp_state


@pytest.fixture(autouse=True)
def uninitialized_amp():
    """amp keeps one state for the process, as Apex's did."""
    yield
    _amp_state.__init__()

import pytest

from halfstep.amp._scale import Scale


@pytest.fixture
def skips_read_at_once(monkeypatch):
    """A GPU's count of skips arrives some steps late, which test_no_sync.py covers."""
    monkeypatch.setattr(Scale, "_stalled_lately", lambda scale: int(scale.stalled_steps))

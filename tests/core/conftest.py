import pytest

from halfstep.core import _backend_mode


@pytest.fixture(autouse=True)
def auto_mode_with_nothing_reported(monkeypatch):
    monkeypatch.setattr(_backend_mode, "mode", "auto")
    monkeypatch.setattr(_backend_mode, "_reported", set())

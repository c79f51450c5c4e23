import pytest

from halfstep.core import _backend


@pytest.fixture(autouse=True)
def auto_mode_with_nothing_reported(monkeypatch):
    monkeypatch.setattr(_backend, "mode", "auto")
    monkeypatch.setattr(_backend, "_reported", set())

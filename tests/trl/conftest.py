"""These tests need TRL, so they run in the environment that tools/clients.py makes for it."""

from importlib.util import find_spec

import pytest

from tests.support.backends import AVAILABLE, use_backend

_HAS_TRL = find_spec("trl") is not None
collect_ignore_glob = [] if _HAS_TRL else ["test_*.py"]


def pytest_terminal_summary(terminalreporter):
    if not _HAS_TRL:
        terminalreporter.line("tests/trl was left out: run it with `make test-clients`")


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """TRL's trainers would report each use to the Hub. Child processes read the variables."""
    from huggingface_hub import constants

    for name in ("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"):
        monkeypatch.setenv(name, "1")
        monkeypatch.setattr(constants, name, True)


@pytest.fixture(params=[name for name in AVAILABLE if name != "simd"])
def backend(request):
    """What a laptop and a GPU get by default."""
    with use_backend(request.param) as chosen:
        yield chosen

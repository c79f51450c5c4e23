"""Each test file needs its own environment, so only tools/clients.py names it to pytest."""

import pytest

from tests.support.backends import AVAILABLE, use_backend

collect_ignore_glob = ["test_*.py"]  # a file named on the command line is still collected


def pytest_terminal_summary(terminalreporter, config):
    if not any("clients/test_" in argument for argument in config.args):
        terminalreporter.line(
            "tests/cross_package/clients was left out: run it with `make test-clients`"
        )


@pytest.fixture(params=[name for name in AVAILABLE if name != "simd"])
def backend(request):
    """What a laptop and a GPU get by default."""
    with use_backend(request.param) as chosen:
        yield chosen

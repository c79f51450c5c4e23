"""A pytest plugin that writes each outcome as it comes, so that a crash loses none of them.

Tests that are already in the journal are left out, which lets a new process take over.
"""

import json
import os
from pathlib import Path

import pytest
import torch

from tools.gpu_runner.processes import DEVICE_LOST

_DETAIL_TAIL = 2000


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--journal", type=Path, help="a file of outcomes, one JSON object a line")


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(Journal(config.getoption("--journal")))


class Journal:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._outcome = ("passed", "")

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        done = {json.loads(line)["test"] for line in self._path.read_text().splitlines()}
        items[:] = [item for item in items if item.nodeid not in done]

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._write(report.nodeid, report.outcome, report.longreprtext)

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._write(nodeid, "started", "")
        self._outcome = ("passed", "")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not report.passed and self._outcome[0] != "failed":
            self._outcome = (report.outcome, report.longreprtext)

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        # CUDA reports a fault only at the next wait for the device, and every later call in the
        # process then fails. So wait now, blame this test, and let a new process run the rest.
        try:
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
        except RuntimeError as error:
            self._write(nodeid, "failed", f"{self._outcome[1]}\n{error}")
            os._exit(DEVICE_LOST)
        self._write(nodeid, *self._outcome)

    def _write(self, test: str, outcome: str, detail: str) -> None:
        entry = {"test": test, "outcome": outcome, "detail": detail[-_DETAIL_TAIL:]}
        with self._path.open("a") as file:
            file.write(json.dumps(entry) + "\n")

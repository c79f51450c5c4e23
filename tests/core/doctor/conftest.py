import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import halfstep
from halfstep.core import _backend_mode


@pytest.fixture(autouse=True)
def auto_mode(monkeypatch):
    monkeypatch.setattr(_backend_mode, "mode", "auto")
    monkeypatch.delenv("HALFSTEP_BACKEND", raising=False)


@pytest.fixture
def site(tmp_path):
    """A folder that comes first on the command's search path."""
    folder = tmp_path / "site packages"
    folder.mkdir()
    return folder


@pytest.fixture
def command(site, tmp_path):
    """Runs `python -m halfstep`, which must never show a traceback."""

    def run(*arguments, flags=(), **variables):
        path = os.pathsep.join([str(site), str(Path(halfstep.__file__).parents[1])])
        result = subprocess.run(
            [sys.executable, *flags, "-m", "halfstep", *arguments],
            env=os.environ | {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": "", **variables},
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
        assert "Traceback" not in result.stdout + result.stderr
        return result

    return run


@pytest.fixture
def problems(command):
    """The problems in a broken environment, by topic."""

    def run(**options):
        result = command("doctor", "--json", **options)
        report = json.loads(result.stdout)
        assert (result.returncode, result.stderr, report["healthy"]) == (1, "", False)
        found = {item["topic"]: item for item in report["findings"] if item["status"] == "problem"}
        assert all(item["cure"] for item in found.values())
        return found

    return run

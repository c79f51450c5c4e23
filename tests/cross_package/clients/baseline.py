"""Compares a run with the same one in fp32, in a process that cannot import the Apex names."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).resolve().parents[3]
# tools/clients.py puts halfstep and the Apex names on PYTHONPATH, and nowhere else.
WITHOUT_SHIM = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}


def run_without_shim(module):
    """Run a module that ends by calling `report`, and return what it reported."""
    command = [sys.executable, "-m", module.__name__]
    result = subprocess.run(command, cwd=ROOT, env=WITHOUT_SHIM, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


def report(**losses):
    assert not any(map(importlib.util.find_spec, ("apex", "amp_C", "halfstep")))
    print(json.dumps(losses))


def assert_tracks(losses, baseline, dtype, last_digit=1e-4):
    """Each loss may be off by ten roundings of the first, and by its log's last digit."""
    assert baseline[-1] < 0.75 * baseline[0], "the baseline must learn, or any run would track it"
    tolerance = baseline[0] * 5 * torch.finfo(dtype).eps + last_digit
    assert losses == pytest.approx(baseline, abs=tolerance)
    print(f"largest gap {max(abs(a - b) for a, b in zip(losses, baseline, strict=True)):.1e}")

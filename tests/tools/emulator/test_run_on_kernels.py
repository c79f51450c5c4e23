"""tools/run_on_kernels.py runs a script as Python would, but on the kernels."""

import os
import re
import subprocess
import sys

import pytest

from tools.packaging.link_tree import ROOT

SCRIPT = """
import sys, torch, neighbour
from halfstep.normalization import layer_norm

for _ in range(3):
    layer_norm(torch.ones(2, 8), (8,))
print(__name__, sys.argv[1:])
sys.exit(7)
"""


@pytest.mark.extended
def test_arguments_exit_code_and_counts(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "neighbour.py").touch()
    process = subprocess.run(
        [sys.executable, ROOT / "tools/run_on_kernels.py", tmp_path / "script.py", "--help", "x"],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 7, process.stderr
    assert "__main__ ['--help', 'x']" in process.stdout
    assert re.search(r"on the emulator:\n +normalization +3 +\(forward 3\)\n$", process.stdout)

"""`python -m tools.simulated_cuda` gives the device to a command and to what that starts."""

import os
import subprocess
import sys

import pytest

from tools.packaging.link_tree import ROOT

CHILD = """
import torch, halfstep
values = torch.ones(2, device="cuda")
print(torch.cuda.get_device_name(), halfstep.backend_for(values), torch.empty_like(values).sum())
"""
PARENT = f"""
import subprocess, sys
print("torch" in sys.modules, sys.argv[1:], sys.customized, flush=True)
subprocess.run([sys.executable, "-c", {CHILD!r}], check=True)
sys.exit(7)
"""


def simulate(*command, **variables):
    return subprocess.run(
        [sys.executable, "-m", "tools.simulated_cuda", *command],
        cwd=ROOT,
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )


@pytest.mark.extended
def test_arguments_exit_code_children_and_the_environment_s_own_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.customized = 'yes'")
    process = simulate(sys.executable, "-c", PARENT, "--help", "a b", PYTHONPATH=str(tmp_path))
    assert process.returncode == 7, process.stderr
    assert process.stdout.splitlines() == [
        "False ['--help', 'a b'] yes",
        "simulated cuda device cuda tensor(nan, device='cuda:0')",
    ]


def test_a_program_that_is_not_there():
    process = simulate("no-such-program")
    assert process.returncode == 2
    assert "cannot run no-such-program" in process.stderr

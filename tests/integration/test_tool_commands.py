"""A tool that is a package starts both as `python -m tools.NAME` and as `python tools/NAME.py`."""

import os
import subprocess
import sys

import pytest

from tools.packaging.link_tree import ROOT

TOOLS = ["benchmark", "gpu_check", "install_matrix"]


def python(*arguments, cwd, env=None):
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)


@pytest.mark.parametrize("tool", TOOLS)
def test_the_script_is_the_module_from_any_folder(tool, tmp_path):
    module = python("-m", f"tools.{tool}", "--help", cwd=ROOT)
    script = python(ROOT / f"tools/{tool}.py", "--help", cwd=tmp_path)
    assert (module.returncode, script.returncode) == (0, 0), module.stderr + script.stderr
    assert script.stdout == module.stdout
    assert module.stdout.startswith(f"usage: python -m tools.{tool} ")


@pytest.mark.parametrize("tool", ["gpu_check", "install_matrix"])
def test_the_script_starts_without_halfstep_and_passes_on_its_exit_status(tool, tmp_path):
    hide = "import sys; sys.modules.update(halfstep=None, hatchling=None, torch=None)"
    (tmp_path / "sitecustomize.py").write_text(hide)
    variables = os.environ | {"PYTHONPATH": str(tmp_path)}
    process = python(ROOT / f"tools/{tool}.py", "no-such-name", cwd=tmp_path, env=variables)
    assert process.returncode == 2, process.stderr
    assert "no-such-name" in process.stderr

"""The command itself, in healthy and broken environments."""

import json

import pytest
import torch

import halfstep
from halfstep._packages import PACKAGES
from halfstep.core.doctor import _child

OPS = [f"{name} on cpu" for name, package in PACKAGES.items() if package.floor == 2]


def write_torch(site, source):
    (site / "torch").mkdir()
    (site / "torch/__init__.py").write_text(source)


@pytest.mark.extended
def test_a_healthy_machine_exits_0(command):
    result = command("doctor", "--json")
    report = json.loads(result.stdout)
    findings = {finding["topic"]: finding for finding in report["findings"]}
    assert (result.returncode, result.stderr, report["healthy"]) == (0, "", True)
    assert {"python", "halfstep", "apex", "driver", "nvrtc", "cpu", "simd"} < set(findings)
    assert findings["torch"]["facts"]["version"] == torch.__version__
    for op in OPS:
        assert findings[op]["facts"] == {"backend": "torch", "passed": True}


def test_version_and_usage(command):
    assert command("--version").stdout == f"halfstep {halfstep.__version__}\n"
    for arguments in [(), ("nurse",), ("doctor", "--yaml")]:
        result = command(*arguments)
        assert (result.returncode, result.stderr[:6]) == (2, "usage:")


def test_torch_missing(problems):
    found = problems(flags=["-S"])  # no site-packages
    assert found["torch"]["detail"] == "not installed"
    assert found["torch"]["cure"].endswith("'torch>=2.11'")


@pytest.mark.parametrize(
    ("source", "detail", "cure"),
    [
        (
            "raise OSError('libcudnn.so.9: gone')",
            "OSError: libcudnn.so.9: gone",
            "--force-reinstall",
        ),
        ("import os; os.kill(os.getpid(), 11)", "crashed (Segmentation fault", "--force-reinstall"),
        (
            "import sys; sys.exit('no AVX')",
            'status 1 during this check after saying "no AVX"',
            "torch",
        ),
        ("import os; os._exit(0)", "exited with status 0", "--force-reinstall"),
        (
            "__version__ = '2.9.1+cpu'\nclass version: cuda = hip = None",
            "2.9.1+cpu is older than 2.11",
            "--upgrade",
        ),
    ],
    ids=["raises", "crashes", "exits", "vanishes", "old"],
)
def test_torch_broken(site, problems, source, detail, cure):
    write_torch(site, f"print('noise', flush=True)\n{source}")
    found = problems()
    assert list(found) == ["torch"]
    assert detail in found["torch"]["detail"]
    assert cure in found["torch"]["cure"]


def test_a_script_called_torch_is_named(tmp_path, problems):
    (tmp_path / "torch.py").write_text("raise SystemExit")
    assert problems()["torch"]["detail"] == f"{tmp_path / 'torch.py'} hides torch"


def test_torch_hangs(site, monkeypatch):
    write_torch(site, "import time; time.sleep(600)")
    monkeypatch.syspath_prepend(site)
    monkeypatch.setattr(_child, "DEADLINE_SECONDS", 1)
    (finding,) = _child.examine_in_child()
    assert finding.status == "problem"
    assert "was stopped after 1 s" in finding.detail


@pytest.mark.extended
def test_a_crash_in_an_op_keeps_what_was_found_before(site, problems):
    (site / "sitecustomize.py").write_text(
        "import ctypes, sys\n"
        "def crash(event, arguments):\n"
        "    if event == 'import' and arguments[0] == 'halfstep.amp.scaler':\n"
        "        ctypes.string_at(0)\n"
        "sys.addaudithook(crash)\n"
    )
    found = problems(HALFSTEP_BACKEND="fast")
    assert list(found) == ["mode", "amp on cpu"]
    assert "HALFSTEP_BACKEND is 'fast', not one of auto, torch, native" in found["mode"]["detail"]
    assert found["mode"]["cure"] == "export HALFSTEP_BACKEND=auto"
    assert "crashed (Segmentation fault" in found["amp on cpu"]["detail"]


def test_the_text_shows_each_cure_under_its_problem(site, command):
    write_torch(site, "raise ImportError('caf\\xe9\\nand a second line')")
    result = command("doctor", PYTHONIOENCODING="ascii")
    *_, problem, cure, _, total = result.stdout.splitlines()
    assert result.returncode == 1
    assert problem.split()[:2] == ["PROBLEM", "torch"]
    assert problem.endswith("ImportError: caf\\xe9")
    assert cure.split()[0] == "->"
    assert total == "1 problem found."

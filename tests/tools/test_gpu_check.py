"""The GPU check itself, with no GPU, and with nothing but torch and pytest to import."""

import json
import os
import subprocess
import sys
import time

import pytest

from halfstep._packages import PACKAGES
from halfstep.core import _backend_mode
from tools import benchmark
from tools.gpu_runner import measurements
from tools.gpu_runner.processes import Runner
from tools.gpu_runner.sections import PHASES, phases_of
from tools.packaging.link_tree import ROOT
from tools.simulated_cuda import simulating_environment

pytestmark = pytest.mark.extended

ABSENT = ("fairseq", "hypothesis", "numpy", "tqdm", "transformers", "xdist")


@pytest.fixture
def bare_environment(tmp_path):
    hide = f"import sys; sys.modules.update(dict.fromkeys({ABSENT}))"
    (tmp_path / "sitecustomize.py").write_text(hide)
    return os.environ | {"PYTHONPATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}


def check(environment, folder, *arguments):
    command = [sys.executable, ROOT / "tools/gpu_check.py", "--patience=5", *arguments]
    process = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    return process, json.loads((folder / "gpu_check.json").read_text())


def test_a_section_of_each_kind_passes(bare_environment, tmp_path):
    names = ["environment", "graphs", "large", "bandwidth"]
    process, report = check(bare_environment, tmp_path, "--emulator", *names)
    assert process.returncode == 0, json.dumps(report, indent=2)
    assert (report["backend"], report["finished"], report["passed"]) == ("emulator", True, True)
    sections = report["sections"]
    assert list(sections) == names
    assert all(section["not_exercised"] for section in sections.values())
    assert sections["environment"]["data"]["target"] == "sm_90"
    assert sections["graphs"]["counts"].keys() == {"passed"}
    assert all("too slow to emulate" in test["detail"] for test in sections["large"]["not_passed"])
    assert sections["bandwidth"]["data"]["rows"]


def test_the_cuda_branches_pass_on_the_simulated_device(bare_environment, tmp_path):
    names = ["environment", "nccl", "doctor", "xentropy_on_pytorch", "steps", "fairseq_steps"]
    process, report = check(bare_environment, tmp_path, "--simulated", *names)
    assert process.returncode == 0, json.dumps(report, indent=2)
    sections = report["sections"]
    assert (report["backend"], report["simulated"], report["passed"]) == ("cuda", True, True)
    assert sections["environment"]["data"]["gpu"] == "simulated cuda device"
    assert "xentropy on cuda:0" in [f["topic"] for f in sections["doctor"]["data"]["findings"]]
    assert sections["xentropy_on_pytorch"]["counts"].keys() == {"passed"}
    assert sections["steps"]["status"] == "skipped"
    assert "transformers is not installed" in sections["steps"]["output"]
    assert "fairseq is not installed" in process.stdout


def test_whole_steps_are_set_against_their_peers(tmp_path):
    names = ["steps", "scaling", "compiled_step"]
    process, report = check(os.environ, tmp_path, "--simulated", *names)
    assert process.returncode == 0, json.dumps(report, indent=2)
    steps, scaling, (compiled,) = (report["sections"][name]["data"]["rows"] for name in names)
    assert "step of ModernBERT-base" in {row["name"] for row in steps}
    for ours in (row["contenders"]["native"] for row in steps):
        assert ours["speedup"].keys() == {"eager", "autocast"}
        assert ours.keys() >= {"over_floor", "share_of_autocast"}
    assert "growth" in scaling[-1]["contenders"]["native"]
    assert compiled["contenders"]["native"]["speedup"].keys() == {"compiled autocast"}


def test_rows_are_saved_as_they_are_measured(monkeypatch, tmp_path):
    def run_case(case, setup):
        if len(saved) == 2:
            raise KeyboardInterrupt  # as the deadline would end it
        saved.append({"name": case.name})
        return saved[-1]

    saved, file = [], tmp_path / "bandwidth.json"
    monkeypatch.setattr(benchmark, "run_case", run_case)
    monkeypatch.setattr(_backend_mode, "mode", _backend_mode.mode)
    with pytest.raises(KeyboardInterrupt):
        measurements.main("bandwidth", "emulator", str(file))
    assert json.loads(file.read_text()) == {"rows": saved}


def test_with_no_gpu_it_says_so_and_does_not_pass(bare_environment, tmp_path):
    process, report = check(bare_environment, tmp_path)
    assert process.returncode == 2
    assert "no NVIDIA GPU" in process.stdout
    assert not report["passed"]
    assert list(report["sections"]) == ["environment"]


def test_it_starts_from_any_folder_without_halfstep_or_torch(tmp_path):
    hide = "import sys; sys.modules.update(halfstep=None, hatchling=None, torch=None)"
    (tmp_path / "sitecustomize.py").write_text(hide)
    process = subprocess.run(
        [sys.executable, ROOT / "tools/gpu_check.py", "no-such-name"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 2, process.stderr
    assert "no section ['no-such-name']" in process.stderr


def test_every_sections_tests_can_be_collected(bare_environment):
    sections = [section for phase in PHASES for section in phase.sections if section.tests]
    assert all((ROOT / section.tests).exists() for section in sections)
    paths = [section.tests for section in sections if not section.needs_fairseq]
    hardware = {
        str(path.relative_to(ROOT)) for path in ROOT.glob("tests/cross_package/hardware/test_*.py")
    }
    packages = {f"tests/{name}" for name in (*PACKAGES, "apex")}
    assert set(paths) >= hardware | packages
    paths = sorted(set(paths))
    options = ["--collect-only", "-q", "--backend=cuda", "--ignore-glob=*_properties.py"]
    process = subprocess.run(
        [sys.executable, "-m", "pytest", *options, *paths],
        cwd=ROOT,
        env=simulating_environment(bare_environment) | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stdout
    assert all(path in process.stdout for path in paths)


def test_each_test_of_the_models_is_in_one_section():
    def collect(keywords):
        options = ["--collect-only", "-q", "--backend=cuda", "-k", keywords]
        command = [sys.executable, "-m", "pytest", "tests/models", *options]
        environment = simulating_environment()
        text = subprocess.check_output(command, cwd=ROOT, env=environment, text=True)
        return [line for line in text.splitlines() if "::" in line]

    sections = [s for phase in PHASES for s in phase.sections if s.tests == "tests/models"]
    parts = [collect(section.keywords) for section in sections if section.kernels]
    assert all(parts)
    assert sorted(test for part in parts for test in part) == sorted(collect(""))


def test_the_last_phase_that_is_asked_for_has_the_whole_time():
    first, last = phases_of(["environment", "attention", "parallel"], has_cuda=False)
    assert (first.deadline, last.deadline) == (PHASES[0].deadline, PHASES[-1].deadline)
    assert [section.name for section in last.sections] == ["attention"]


TROUBLE = """
import os, pytest, torch

def test_fails():
    assert 1 == 2

def test_crashes():
    os.abort()

def test_poisons_the_context():
    def fault():
        raise RuntimeError("CUDA error: an illegal memory access was encountered")
    torch.cuda.is_initialized, torch.cuda.synchronize = lambda: True, fault

def test_skips():
    pytest.skip("no reason")

def test_passes():
    pass
"""


@pytest.fixture
def suite(tmp_path):
    folder = tmp_path / "suite"
    folder.mkdir()
    (folder / "conftest.py").write_text(
        "def pytest_addoption(parser): parser.addoption('--backend')"
    )
    return folder


def test_a_section_goes_on_after_a_failure_a_crash_and_a_lost_device(suite, tmp_path):
    (suite / "test_trouble.py").write_text(TROUBLE)
    (suite / "test_unimportable.py").write_text("import not_installed")
    result = Runner("emulator", tmp_path).test("trouble", str(suite), False, time.monotonic() + 600)
    assert result["status"] == "failed"
    assert result["counts"] == {"failed": 3, "interrupted": 1, "skipped": 1, "passed": 1}
    details = {test["test"].rpartition(":")[2]: test["detail"] for test in result["not_passed"]}
    assert "assert 1 == 2" in details["test_fails"]
    assert "Aborted" in details["test_crashes"]
    assert "illegal memory access" in details["test_poisons_the_context"]


def test_a_hang_ends_at_the_deadline(suite, tmp_path):
    (suite / "test_hang.py").write_text("import threading; threading.Event().wait()")
    result = Runner("emulator", tmp_path).test("hang", str(suite), False, time.monotonic() + 1)
    assert result["status"] == "timed out"

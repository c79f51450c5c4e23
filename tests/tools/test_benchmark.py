"""The benchmark at tiny sizes. Nothing here depends on how long anything takes."""

import json
import sys

import pytest
import torch

from tools.benchmark.__main__ import main
from tools.benchmark.case import Case, Contender, Setup
from tools.benchmark.runner import WrongResultError, run_case

pytestmark = pytest.mark.extended

SETUP = Setup(torch.device("cpu"), torch.float16, quick=True, rounds=2)


@pytest.fixture
def run(monkeypatch, tmp_path):
    def run(*arguments):
        options = ["--quick", "--rounds=2", "--device=cpu", f"--output={tmp_path}"]
        monkeypatch.setattr(sys, "argv", ["benchmark.py", *options, *arguments])
        main()

    return run


def test_every_case_agrees_with_its_reference_and_is_charted(run, tmp_path):
    run("--contender=native", "--contender=torch path", "--contender=eager")
    rows = json.loads((tmp_path / "benchmark.json").read_text())["rows"]
    names = {"layer norm", "cross-entropy", "O2 step", "BERT-base masked-LM step"}
    names |= {"compact O2 step", "SGD at O2", "LAMB at O2"}
    ours = {row["name"]: row["contenders"].get("native") for row in rows}
    compact, full = (ours[name]["bytes_a_parameter"] for name in ("compact O2 step", "O2 step"))
    assert compact < full == pytest.approx(16, abs=0.1)
    for row in rows:
        assert all("peak_mb" in entry for entry in row["contenders"].values()), row
        if row.get("fastest_peer"):
            assert row["contenders"]["native"]["agrees"]
            assert row["contenders"]["native"]["speedup"].keys() == {"eager"}
    assert (tmp_path / "benchmark.png").read_bytes().startswith(b"\x89PNG")


def test_the_launch_plans_are_counted(run, tmp_path):
    run("--plans")
    rows = {row["name"]: row for row in json.loads((tmp_path / "plans.json").read_text())["rows"]}
    assert (rows["layer norm"]["launches"], rows["layer norm"]["torch_launches"]) == (3, 0)
    of_amp = {"scaled_norms", "add_tile_sums", "decide", "move_scale"}
    assert rows["O2 step"]["occupancy"].keys() == {*of_amp, "advance", "update"}


def giving(value):
    return lambda: Contender(lambda: torch.empty(250_000), lambda: [torch.tensor([1.0, value])])


@pytest.mark.parametrize("wrong", [2.1, torch.nan])
def test_a_wrong_result_stops_ours_and_marks_a_peers(wrong):
    with pytest.raises(WrongResultError):
        run_case(Case("op", "2", {"torch path": giving(wrong)}, giving(2.0)), SETUP)
    case = Case("op", "2", {"torch path": giving(2.0), "eager": giving(wrong)}, giving(2.0))
    ours, peer = run_case(case, SETUP)["contenders"].values()
    assert (ours["agrees"], peer["agrees"], ours["peak_mb"]) == (True, False, 1.0)

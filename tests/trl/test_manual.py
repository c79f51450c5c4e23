"""The manual's recipe runs, on a tiny model in place of the one that it names."""

import re

from accelerate.state import AcceleratorState

from tests.trl.runs import saved
from tools.packaging.link_tree import ROOT


def test_sft_and_then_dpo(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    AcceleratorState._reset_state(reset_partial_state=True)
    (code,) = re.findall(r"^```py\n(.*?)^```", (ROOT / "docs/trl.md").read_text(), re.M | re.S)
    code = code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", saved(tmp_path / "model"))
    exec(code, names := {})
    assert names["trainer"].state.global_step == 3
    assert (tmp_path / "sft/adapter_model.safetensors").is_file()
    assert (tmp_path / "dpo/checkpoint-3").is_dir()

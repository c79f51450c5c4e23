"""The two examples that users copy whole, on a tiny BERT that knows their words."""

import re
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import torch
import transformers

from halfstep.models import report

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("name", ["plain_loop.py", "with_trainer.py"])
def test_a_copy_learns_and_saves_a_model_that_opens(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    source = Path(shutil.copy(EXAMPLES / name, name)).read_text()
    assert len(source.splitlines()) <= 60
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *sorted(set(re.findall("[a-z]+", source)))]
    Path("vocab.txt").write_text("\n".join(words))
    transformers.BertTokenizerFast.from_pretrained(".").save_pretrained("bert")
    sizes = dict(hidden_size=256, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2)
    config = transformers.BertConfig(vocab_size=len(words), initializer_range=0.06, **sizes)
    transformers.BertModel(config).save_pretrained("bert")

    monkeypatch.setattr(sys, "argv", [name, "bert"])
    if accelerate := sys.modules.get("accelerate"):  # it keeps one setup for a process
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    left = runpy.run_path(name, run_name="__main__")
    assert "held-out loss: " in capsys.readouterr().out
    assert "bert" in report(left["model"]).fused
    assert {param.dtype for param in left["model"].parameters()} == {torch.float32}
    texts, labels = zip(*left["training"], strict=True)
    answers = transformers.pipeline("text-classification", "classifier")(list(texts))
    right = [answer["label"] == f"LABEL_{c}" for answer, c in zip(answers, labels, strict=True)]
    assert sum(right) >= 0.9 * len(right)

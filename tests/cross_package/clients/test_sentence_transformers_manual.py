"""The manual's recipes run, on tiny models in place of the ones that they name."""

import re

import gliner
import pytest
import setfit
import torch
from accelerate.state import AcceleratorState

from halfstep.integrations.transformers import TrainerMixin
from halfstep.optimizers import FusedAdam
from tests.cross_package.clients.sentence_transformers_models import (
    WIDTH,
    forwards,
    rows_in,
    saved,
)
from tests.integrations.compare import assert_moved_alike, weights
from tests.integrations.trainer_runs import logged
from tools.packaging.link_tree import ROOT

PAGE = (ROOT / "docs/sentence_transformers.md").read_text()
TRAINING, ENCODING, SETFIT, GLINER = re.findall(r"^```py\n(.*?)^```", PAGE, re.M | re.S)
IMPORTS = re.findall(r"^from .*", TRAINING + ENCODING, re.M)


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(code, changes=()):
    """Returns the names that it defines, and how its forwards treated padding."""
    AcceleratorState._reset_state(reset_partial_state=True)
    models = {
        "sentence-transformers/all-MiniLM-L6-v2": saved(),
        "cross-encoder/ms-marco-MiniLM-L6-v2": saved("BertForSequenceClassification"),
    }
    for old, new in dict(changes).items():
        assert old in code
        code = code.replace(old, new)
    for name, folder in models.items():
        code = code.replace(name, folder)
    torch.manual_seed(0)
    with forwards() as calls:
        exec("\n".join([*IMPORTS, code]), names := {})
    return names, rows_in(calls)


def test_training_and_encoding():
    names, rows = run(TRAINING + ENCODING)
    assert names["trainer"].state.global_step == 3 and rows >= {"real", "first"}
    assert names["vectors"].shape == (2, WIDTH) and names["scores"].shape == (2,)


def test_setfit_follows_its_own_trainer_in_fp16():
    # The tiny vocabulary has none of the recipe's words.
    words = {"A joy": "ba", "Dull from": "ce di", "I loved": "ba fo", "Bad": "ce"}
    changes = words | {'"run", ': '"run", num_epochs=3, logging_steps=1, body_learning_rate=1e-3, '}
    stock, _ = run(SETFIT, changes | {"trainer.st_trainer = ": "# "})
    ours, rows = run(SETFIT, changes | {"args, callbacks)": "args, callbacks, loss_scale=64.0)"})
    inner = ours["trainer"].st_trainer
    assert rows == {"real"} and type(inner.optimizer.optimizer) is FusedAdam
    actual, expected = (logged(e["trainer"].st_trainer, "embedding_loss") for e in (ours, stock))
    assert expected[-1] < expected[0]
    assert actual == pytest.approx(expected, rel=20 * torch.finfo(torch.float16).eps)
    assert actual != pytest.approx(expected, rel=1e-6), "use_amp must have reached our trainer"
    assert ours["labels"].tolist() == stock["labels"].tolist()


def test_the_mixin_refuses_setfits_outer_trainer():
    class Outer(TrainerMixin, setfit.Trainer): ...

    with pytest.raises(TypeError, match=r"needs a subclass of transformers\.Trainer"):
        Outer(setfit.SetFitModel.from_pretrained(saved()))


@pytest.mark.parametrize("backbone", ["BertModel", "DebertaV2Model"])
def test_gliner_follows_its_own_trainer(backbone):
    config = gliner.GLiNERConfig(model_name=saved(backbone), hidden_size=WIDTH, dropout=0.0)
    (start := gliner.GLiNER.from_config(config)).save_pretrained("tiny")
    options = '"run", learning_rate=0.02, adam_epsilon=0.03, '
    changes = {
        "urchade/gliner_small-v2.1": "tiny",
        '"run", ': options,
        '"city"])': '"city"], threshold=0)',
    }
    unfused = {"TrainerMixin, gliner": "gliner", "fuse(": "(", ", keep_padding=False": ""}
    stock, stock_rows = run(GLINER, changes | unfused)
    ours, rows = run(GLINER, changes)
    assert "real" in rows and not stock_rows
    trained = weights(ours["tagger"]), weights(stock["tagger"])
    assert_moved_alike(*trained, weights(start), torch.float32)
    actual, expected = ([each["score"] for each in e["entities"]] for e in (ours, stock))
    assert expected and actual == pytest.approx(expected, rel=1e-4)

"""A tiny BERT on disk, and ways to run examples/finetune_bert.py on it with no network."""

import dataclasses
import importlib
import random
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
import transformers

SCRIPT = Path(__file__).parents[2] / "examples/finetune_bert.py"
WORDS = [f"w{index}" for index in range(120)]
LABELS = ["sport", "art", "world news"]


def sentence(generator):
    """A run of consecutive words, so that neighbours give a masked one away."""
    start = generator.randrange(len(WORDS) - 30) // generator.choice([1, 4, 16])
    return " ".join(WORDS[start : start + generator.randint(5, 30)])


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    (folder / "vocab.txt").write_text("\n".join(vocabulary))
    transformers.BertTokenizerFast.from_pretrained(folder).save_pretrained(folder / "bert")
    torch.manual_seed(0)
    sizes = {"hidden_size": 40, "intermediate_size": 72, "max_position_embeddings": 64}
    config = transformers.BertConfig(
        vocab_size=len(vocabulary), num_hidden_layers=1, num_attention_heads=2, **sizes
    )
    transformers.BertForMaskedLM(config).save_pretrained(folder / "bert")

    generator = random.Random(0)
    (folder / "text.txt").write_text("\n\n".join(sentence(generator) for _ in range(200)) + "\n")
    for name, count in (("train", 200), ("dev", 40)):
        rows = [f"x\t{i % 2}\t\tw{i % 2} w{i % 2} {sentence(generator)}\n" for i in range(count)]
        (folder / f"{name}.tsv").write_text("".join(rows))
    # The first word gives the class away.
    rows = [f"w{i % 3} {sentence(generator)},{LABELS[i % 3]}\n" for i in range(120)]
    (folder / "labelled.csv").write_text("".join(["text,label\n", *rows]))
    return folder


@pytest.fixture
def tokenizer(inputs):
    return transformers.AutoTokenizer.from_pretrained(inputs / "bert")


@pytest.fixture
def module(monkeypatch):
    """Imports one of the example's parts."""
    monkeypatch.syspath_prepend(SCRIPT.parent)
    return lambda name: importlib.import_module(f"finetuning.{name}")


@pytest.fixture
def read(module, tmp_path):
    def read(contents, columns=("text", "label"), **options):
        path = tmp_path / "data.csv"
        path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
        return module("labelled").read_labelled(path, columns, **options)

    return read


@dataclasses.dataclass
class Example:
    inputs: Path
    folder: Path
    capsys: pytest.CaptureFixture

    def arguments(self, *options, output="out"):
        own_data = {"--cola", "--text", "--labelled"} & set(options)
        data = [] if own_data else ["--text", self.inputs / "text.txt"]
        sizes = ["--length", 16, "--batch-size", 8, "--lr", 3e-3]
        paths = ["--model", self.inputs / "bert", "--output", self.folder / output]
        return [str(word) for word in (SCRIPT, *paths, *data, *sizes, *options)]

    def run(self, *options, output="out"):
        """Run in this process, and return the held-out losses that it printed."""
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "argv", self.arguments(*options, output=output))
            patch.syspath_prepend(SCRIPT.parent)
            runpy.run_path(str(SCRIPT), run_name="__main__")
        self.printed = self.capsys.readouterr()
        return self.losses(self.printed.out)

    @staticmethod
    def losses(printed):
        return [float(loss) for loss in re.findall(r"held-out loss .*?: ([\d.]+)", printed)]

    def files(self):
        """Everything in the output folder, hidden or not."""
        paths = (self.folder / "out").rglob("*")
        return {path.name: path.is_file() and path.read_bytes() for path in paths}

    def weights(self, output="out"):
        return transformers.BertForMaskedLM.from_pretrained(self.folder / output).state_dict()


@pytest.fixture
def example(inputs, tmp_path, capsys):
    return Example(inputs, tmp_path, capsys)

import importlib
from pathlib import Path

import pytest
import torch
import transformers

SAVED_FORMS = {
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "windows": lambda text: text.replace("\n", "\r\n").encode(),
    "old mac": lambda text: text.replace("\n", "\r").encode(),
    "trailing spaces": lambda text: text.replace("\n", "  \n").encode(),
    "no last line end": lambda text: text.rstrip().encode(),
    "blank lines at the end": lambda text: f"{text}\n\n".encode(),
}


@pytest.fixture
def data(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return importlib.import_module("bert_data")


@pytest.fixture
def tokenizer(inputs):
    return transformers.AutoTokenizer.from_pretrained(inputs / "bert")


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_files_as_people_save_them_read_like_clean_ones(data, inputs, tokenizer, tmp_path, form):
    for name in ("text.txt", "train.tsv"):
        (tmp_path / name).write_bytes(SAVED_FORMS[form]((inputs / name).read_text()))
    assert data.read_cola(tmp_path / "train.tsv") == data.read_cola(inputs / "train.tsv")
    saved, clean = (data.load_text(f / "text.txt", tokenizer, 16) for f in (tmp_path, inputs))
    assert [part.rows for part in saved] == [part.rows for part in clean]


def test_no_paragraph_is_on_both_sides_of_the_split(data, tokenizer, tmp_path):
    (tmp_path / "text.txt").write_text("\n\n".join([f"w{i} w{i}" for i in range(23)] * 10))
    training, held_out = (
        {token for row in part.rows for token in row[1:-1]}
        for part in data.load_text(tmp_path / "text.txt", tokenizer, 16)
    )
    assert (len(training), len(held_out), training & held_out) == (21, 2, set())


def test_held_out_masks_are_fixed(data, inputs, tokenizer):
    _, held_out = data.load_text(inputs / "text.txt", tokenizer, 16)
    first = next(held_out.evaluation_batches())
    torch.manual_seed(1)
    assert all(map(torch.equal, first, next(held_out.evaluation_batches())))
    assert (first.labels != data.IGNORED).any(1).all()


@pytest.mark.parametrize(
    ("option", "contents", "message"),
    [
        ("--text", None, "cannot read .*train.tsv: No such file"),
        ("--text", b"w1\n\nw1\n\nw2", "has 2 distinct paragraphs"),
        ("--text", "caf\xe9".encode("latin-1"), "is not UTF-8"),
        ("--cola", b"source\tlabel\tmark\tsentence\n", "line 1: expected source, label"),
        ("--cola", b"\n", "has no rows"),
    ],
)
def test_bad_data_is_named_before_anything_is_written(example, option, contents, message):
    path = example.folder / "train.tsv"
    if contents is not None:
        path.write_bytes(contents)
    with pytest.raises(SystemExit, match=message):
        example.run(option, path if option == "--text" else path.parent)
    assert not (example.folder / "out").exists()


def test_a_model_that_does_not_fit_is_named(example):
    with pytest.raises(SystemExit, match="--length of at most 64"):
        example.run("--length", 65)
    transformers.GPT2Config().save_pretrained(example.folder / "gpt2")
    with pytest.raises(SystemExit, match="it is a gpt2, not a BERT"):
        example.run("--model", example.folder / "gpt2")

import os
import random
import tracemalloc
from pathlib import Path

import pytest
import torch

SAVED_FORMS = {
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "big-endian utf-16": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "windows": lambda text: text.replace("\n", "\r\n").encode(),
    "old mac": lambda text: text.replace("\n", "\r").encode(),
    "trailing spaces": lambda text: text.replace("\n", "  \n").encode(),
    "no last line end": lambda text: text.rstrip().encode(),
    "blank lines at the end": lambda text: f"{text}\n\n".encode(),
}


@pytest.fixture
def data(module):
    return module("data")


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
    assert all(map(torch.equal, first.values(), next(held_out.evaluation_batches()).values()))
    assert (first["labels"] != -100).any(1).all()


@pytest.mark.parametrize(
    ("option", "contents", "message"),
    [
        ("--text", None, "cannot read .*train.tsv: No such file"),
        ("--text", b"w1\n\nw1\n\nw2", "has 2 distinct paragraphs"),
        ("--text", b"w1\n\nW1\n\nw2\n\n" * 9, "has 2 distinct paragraphs"),
        ("--text", b"text\nw1\n\nw1\n\nw2", "has 2 distinct paragraphs"),
        ("--text", "w1\ncaf\xe9\n".encode("latin-1"), "line 2: this is not UTF-8.*--encoding"),
        ("--text", "w1 w2".encode("utf-16-le"), "holds zero bytes"),
        ("--text", "w1 w2".encode("utf-32"), "holds zero bytes"),
        ("--text", b"review\tstars\nw1\t5\n", "names 'text'.*--text-column"),
        ("--labelled", b"text\tlabel\nw1\n", "train.tsv, line 2: the header has 2 columns"),
        ("--cola", b"x\t0.5\t\tw1\n", "line 1: expected source, label"),
        ("--cola", b"source\tlabel\tmark\tsentence\n", "line 1: expected source, label"),
        ("--cola", b"\n", "has no rows"),
    ],
)
def test_bad_data_is_named_before_anything_is_written(example, option, contents, message):
    path = example.folder / "train.tsv"
    if contents is not None:
        path.write_bytes(contents)
    with pytest.raises(SystemExit, match=message):
        example.run(option, path.parent if option == "--cola" else path)
    assert not (example.folder / "out").exists()


@pytest.mark.parametrize("zeros", [".0", ".00", ",0"])
def test_colas_labels_may_have_zero_decimals(data, tmp_path, zeros):
    (tmp_path / "train.tsv").write_text(f"x\t1{zeros}\t\tYes.\nx\t0{zeros}\t*\tNo.\n")
    assert data.read_cola(tmp_path / "train.tsv") == (["Yes.", "No."], [1, 0])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "windows-1252"])
def test_characters_and_line_ends_may_straddle_blocks(module, monkeypatch, tmp_path, encoding):
    monkeypatch.setattr(module("lines"), "_BLOCK_BYTES", 1)
    (tmp_path / "file").write_bytes("caf\xe9\r\n\r\n5 \u20ac\rend\r".encode(encoding))
    lines = module("lines").read_lines(tmp_path / "file", encoding)
    assert list(lines) == ["caf\xe9\n", "\n", "5 \u20ac\n", "end\n"]


@pytest.mark.parametrize("name", ["table.csv", "table.txt"])
def test_a_table_given_as_text_is_read_by_its_text_column(data, tokenizer, tmp_path, capsys, name):
    rows = "".join(f"w100,w{i},w101\n" for i in range(10))
    (tmp_path / name).write_text(f"id,text,label\n{rows}")
    training, _ = data.load_text(tmp_path / name, tokenizer, 16)
    assert tokenizer.decode(training.rows[0]) == "[CLS] w0 w1 w2 w3 w4 w5 w6 w7 w8 [SEP]"
    assert "using its 'text' column; --labelled trains a classifier" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "top"),
    [
        ("sentences.csv", "w20, w21\n"),
        ("sentences.tsv", ""),
        ("notes.md", "w20\ntext,label\nw21,w22\n"),
        ("log.txt", '{"text": "w20", "label": 1}\n'),
    ],
)
def test_a_text_that_only_resembles_a_table_is_read_whole(
    data, tokenizer, tmp_path, capsys, name, top
):
    lines = top + "".join(f"w{i}; w{i}\n" for i in range(12))
    (tmp_path / name).write_text(lines)
    parts = data.load_text(tmp_path / name, tokenizer, 64)
    tokens = [token for part in parts for token in part.rows.stream]
    assert sorted(tokens) == sorted(tokenizer(lines, add_special_tokens=False)["input_ids"])
    assert ("has no 'text' column" in capsys.readouterr().out) == name.startswith("sentences")


def test_a_pipe_reads_like_a_file(data):
    texts = [f"w{i}" for i in range(10, 40)]
    reader, writer = os.pipe()
    with os.fdopen(reader, "rb"):
        with os.fdopen(writer, "wb") as pipe:
            pipe.write("".join(["text,label\n", *(f"{t},{t[1]}\n" for t in texts)]).encode())
        split = data.read_labelled(Path(f"/dev/fd/{reader}"), ("text", "label"))
    assert sorted(split.training.texts + split.held_out.texts) == texts


def test_one_long_line_is_refused_before_it_is_tokenized(data, tmp_path):
    (tmp_path / "text.txt").write_text("w1 w2 " * 10_000)
    with pytest.raises(ValueError, match="has 1 distinct paragraphs or lines"):
        data.load_text(tmp_path / "text.txt", None, 16)


def test_long_paragraphs_are_tokenized_in_pieces_to_the_same_rows(data, tokenizer, tmp_path):
    paragraphs = [" ".join(f"w{(i * k) % 120}" for k in range(4000)) for i in range(1, 11)]
    (tmp_path / "text.txt").write_text("\n\n".join(paragraphs))
    _, held_out = data.load_text(tmp_path / "text.txt", tokenizer, 16)
    assert [token for row in held_out.rows for token in row[1:-1]] == (
        tokenizer(paragraphs[9], add_special_tokens=False)["input_ids"]
    )


@pytest.mark.parametrize("between", ["\n\n", "\n"])
def test_a_large_text_is_neither_held_nor_tokenized_whole(
    module, monkeypatch, tokenizer, tmp_path, between
):
    monkeypatch.setattr(module("text"), "SMALLEST_SAMPLE", 1)
    monkeypatch.setattr(module("text"), "_BYTES_FOR_A_TOKEN", 1)  # so the first is too small
    generator, words = random.Random(0), [f"w{index}" for index in range(120)]
    halves = [words[:60]] * 2000 + [words[60:]] * 2000
    path = tmp_path / "text.txt"
    path.write_text(between.join(" ".join(generator.choices(half, k=100)) for half in halves))
    tracemalloc.start()
    try:
        training, _ = module("text").load_text(path, tokenizer, 16, rows_needed=200)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < path.stat().st_size
    assert 200 <= len(training) < 600
    assert {"w0", "w119"} <= set(tokenizer.convert_ids_to_tokens(list(training.rows.stream)))

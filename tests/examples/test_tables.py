"""What --labelled reads."""

import csv
import io
import json

import pytest

COLUMNS = ("text", "label")
TEXTS = ['"Yes," she said; no.', "two\nlines", "caf\xe9\t\u20ac", "NA", *"abcdefgh"]
ROWS = [(text, str(place % 2)) for place, text in enumerate(TEXTS)]


def table(rows=ROWS, header=COLUMNS, **dialect):
    csv.writer(file := io.StringIO(), lineterminator="\n", **dialect).writerows([header, *rows])
    return file.getvalue()


def jsonl(label=int):
    return "".join(json.dumps({"Label": label(c), "text": t}) + "\n" for t, c in ROWS)


SAVED_FORMS = {
    "clean": table().encode(),
    "byte-order mark": table().encode("utf-8-sig"),
    "utf-16 with tabs": table(delimiter="\t").replace("\n", "\r\n").encode("utf-16"),
    "old mac": table().replace("\n", "\r").encode(),
    "semicolons": table([(t, f"{c},0") for t, c in ROWS], delimiter=";").encode(),
    "sep line": ("sep=;\n" + table(delimiter=";")).encode(),
    "all quoted": table(quoting=csv.QUOTE_ALL).encode(),
    "title and blank rows": f"Reviews,\n\n{table()},\n  \n\n".encode(),
    "untidy header": table(header=(" Text ", "LABEL ")).encode(),
    "decimals and spaces": table([(t, f" {c}.0 ") for t, c in ROWS]).encode(),
    "other columns": table([(9, c, t, "") for t, c in ROWS], ("", "label", "text", "")).encode(),
    "two files joined": (table(ROWS[:5]) + table(ROWS[5:])).encode(),
    "jsonl": jsonl().encode(),
    "jsonl of floats": f"\n{jsonl(float)}\n".replace("\n", "\r\n").encode("utf-8-sig"),
}


def rows_of(split):
    pairs = (pair for part in split[:2] for pair in zip(*part, strict=True))
    return sorted((text, split.names[label]) for text, label in pairs)


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_tables_as_people_save_them_read_like_clean_ones(read, form):
    split = read(SAVED_FORMS[form])
    assert rows_of(split) == sorted(ROWS)
    assert split == read(table())


def test_a_tsv_with_no_quoting_keeps_its_quotes(read):
    rows = [('"Open', "0"), ('"Yes," she said.', "1"), *ROWS[4:]]
    contents = "".join(f"{text}\t{label}\n" for text, label in [COLUMNS, *rows])
    assert rows_of(read(contents)) == sorted(rows)


def test_options_name_the_columns_and_the_encoding(example):
    path = example.folder / "data.csv"
    rows = [(f"w{i}", ["d\xe9j\xe0", "\u20ac"][i % 2]) for i in range(20)]
    path.write_bytes(table(rows, ("Review", "Kind")).encode("cp1252"))
    options = ["--labelled", path, "--text-column", "review", "--label-column", "kind"]
    with pytest.raises(SystemExit, match="line 2: this is not UTF-8"):
        example.run(*options)
    example.run(*options, "--encoding", "windows-1252", "--steps", 1)
    assert "2 classes: d\xe9j\xe0 (9), \u20ac (9)" in example.printed.out


@pytest.mark.parametrize(
    ("labels", "names"),
    [
        (["10", "-1.0", "2", "2.0", "0.5", "1.0E+01"], ["-1", "0.5", "2", "10"]),
        (["Spam", "ham", "SPAM", "Spam", "None"], ["ham", "None", "Spam"]),
        (["caf\xe9", "cafe\u0301", "no", "\uff4e\uff4f"], ["caf\xe9", "no"]),
        (["10", "2", "\uff12"], ["2", "10"]),
        (["1,000", "1", "1.1", "1.10"], ["1", "1,000", "1.1", "1.10"]),
    ],
)
def test_labels_become_ordered_classes(read, labels, names):
    assert read(table([(f"w{i}", labels[i % len(labels)]) for i in range(60)])).names == names


def test_a_label_that_stands_once_is_pointed_out(read, capsys):
    read(table([(f"w{i}", "spam." if i == 5 else ["spam", "ham"][i % 2]) for i in range(20)]))
    assert "line 7: no other row has the label 'spam.'" in capsys.readouterr().out


@pytest.mark.parametrize("count", range(10, 21, 2))
def test_ten_texts_are_enough_to_hold_one_out(read, count):
    split = read(table([(f"w{i}", int(i >= 9)) for i in range(count)]))
    assert (len(split.held_out.texts), set(split.training.targets)) == (count // 10, {0, 1})


def test_no_copy_of_a_held_out_text_is_trained_on(read):
    forms = ["text {} a", "Text {} A", "text  {}\xa0a"]
    rows = [(form.format(i), i % 4) for form in forms for i in range(40)] + [("rare", 9)]
    training, held_out, *_ = read(table(rows))
    seen, unseen = (
        {text.split()[1] for text in texts if text != "rare"} for texts, _ in (training, held_out)
    )
    assert (len(seen), len(unseen), seen & unseen) == (36, 4, set())
    assert held_out.targets == [0, 1, 2, 3]
    assert "rare" in training.texts
    assert read(table(rows[:40][::-1])).held_out == held_out  # whatever the order


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ("", "has no rows"),
        ("text,label\n", "has no rows"),
        ("a,0\nb,1\n", "line 1: expected a header that names 'text' and 'label', got 'a,0'"),
        ("text,label,label\n", "line 1: expected one column named 'label', found 2"),
        ('text,label\n"a\nb",0\nc, d,1\n', "line 4: the header has 2 columns and this row has 3"),
        ('text,label\na,0\n"b,1\nc,0\n', "line 3: a quoted cell does not end"),
        ('text,label\n"a,0\n"b",1\n', "line 2: a quoted cell does not end"),
        ("text,label\n\na,\n", "line 3: 'label' has no value"),
        ("text,label\na,#N/A\n", "line 2: 'label' has no value"),
        ("text,label\na,0\nb,NaN\nc,1\n", "line 3: 'label' is 'NaN', which marks a missing value"),
        ("text,label\n ,1\n", "line 2: 'text' has no value"),
        ("text,label\na,x\nb,X\n", "every 'label' is 'x'; two classes are needed"),
        ("text,label\na,0\nb,1\n", "at least 10 distinct texts"),
        (table([(i, i) for i in range(30)]), "30 rows in 30 classes"),
        ('{"text": "a", "label": 0}\n{"text": "b"', "line 2: expected one whole JSON object"),
        ('{"text": "a", "label": 0}\n[1]', "line 2: expected a JSON object"),
        ('{"text": "a"}', "line 1: expected one column named 'label', found 0"),
        ('{"text": "a", "label": NaN}', "line 1: 'label' has no value"),
        ('{"text": "a", "label": [[0, 1]]}', "line 1: 'label' must be one string or number"),
        ('[{"text": "a", "label": 0}]', "is a JSON array; save it as JSONL"),
    ],
)
def test_a_bad_table_is_named_with_its_line_and_cause(read, contents, message):
    with pytest.raises(ValueError, match=rf"data\.csv.*{message}"):
        read(contents)

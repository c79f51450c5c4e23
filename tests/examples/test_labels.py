"""Tables that are not one text and one class a row: each is read rightly, or its line is named."""

import csv
import io
import json
import re
import shutil

import pytest
import torch
import transformers

from tests.examples.test_families import save_model


def table(labels, count=60, delimiter=","):
    rows = [(f"w{i}", labels[i % len(labels)]) for i in range(count)]
    csv.writer(file := io.StringIO(), delimiter=delimiter).writerows([("text", "label"), *rows])
    return file.getvalue()


def jsonl(labels):
    rows = ({"text": f"w{i}", "label": labels[i % len(labels)]} for i in range(60))
    return "\n".join(map(json.dumps, rows))


def by_text(split):
    return {text: target for part in split[:2] for text, target in zip(*part, strict=True)}


@pytest.mark.parametrize("delimiter", "\t,;")
@pytest.mark.parametrize("label_first", [False, True])
@pytest.mark.parametrize(("opens", "closes"), [(10, 40), (10, 11), (0, 99), (49, 99)])
def test_stray_quotes_take_no_rows_into_one_text(read, delimiter, label_first, opens, closes):
    rows = [('"' * (i == opens) + f"w{i} x" + '"' * (i == closes), i // 50) for i in range(100)]
    lines = (row[:: -1 if label_first else 1] for row in [("text", "label"), *rows])
    contents = "".join(f"{first}{delimiter}{second}\n" for first, second in lines)
    assert by_text(read(contents)) == dict(rows)


def test_stray_quotes_do_not_join_the_cells_of_a_row(read):
    rows = [(('"a', 'b"') if i == 3 else (f"w{i}", "c"), i % 2) for i in range(20)]
    contents = "".join(f"{a}\t{b}\t{label}\n" for (a, b), label in rows)
    assert by_text(read(f"text\ttext_pair\tlabel\n{contents}")) == dict(rows)


def test_stray_quotes_among_quoted_cells_are_named(read):
    rows = ['"x, y",0', *(f"w{i},{i % 2}" for i in range(9)), '"a,0', "b,1", 'c",0']
    with pytest.raises(ValueError, match="line 12: a quote opens here"):
        read("\n".join(["text,label", *rows]))


@pytest.mark.parametrize("delimiter", "\t,;")
@pytest.mark.parametrize("form", ["Hi, Bob\nthanks {}", "a; b, c\nd; e, f\n\n{}", "if:\n\t{}\n\tb"])
def test_quoted_line_breaks_are_still_read(read, delimiter, form):
    rows = [(form.format(i), i % 2) for i in range(20)]
    csv.writer(file := io.StringIO(), delimiter=delimiter).writerows([("text", "label"), *rows])
    assert by_text(read(file.getvalue())) == dict(rows)


TENTHS = [i / 10 for i in range(51)]


@pytest.mark.parametrize(
    ("contents", "task", "scores"),
    [
        (table(TENTHS), None, TENTHS),
        (jsonl(TENTHS), None, TENTHS),
        (jsonl([[score] for score in TENTHS]), None, TENTHS),
        (table([f"{-score:.2E}" for score in TENTHS]), None, [-score for score in TENTHS]),
        (table([str(score).replace(".", ",") for score in TENTHS]), "scores", TENTHS),
        (table([1, 2, 3]), "scores", [1, 2, 3]),
    ],
)
def test_scores_are_read_as_numbers(read, contents, task, scores):
    split = read(contents, task=task)
    assert (split.task, len(split.held_out.texts)) == ("scores", 6)
    assert by_text(split) == {f"w{i}": scores[i % len(scores)] for i in range(60)}


def test_a_score_far_from_all_others_is_pointed_out(read, capsys):
    read(table([*TENTHS, -999]))
    assert capsys.readouterr().out.endswith("53: 'label' is '-999', far from all other scores\n")


@pytest.mark.parametrize(
    ("contents", "task"),
    [
        *((table(["a", f"a{s}b", f"b{s}a"]), None) for s in [",", ", ", ";", "|", "/", " "]),
        (table(["a", "A; b", "b;a;"]), None),
        (table(["a", "a,b", "a,b"]), "multi-label"),
        (table(["0", "0,1", "1,0"]), "multi-label"),
        (table(["['a']", "['a', 'b']", "['b', 'a']"]), None),
        (jsonl([["a"], ["a", "b"], ["b", "a"]]), None),
        (jsonl([[3], [3, 7], [7, 3]]), None),
        (jsonl([[1, 0], [1, 1], [1.0, True]]), None),
    ],
)
def test_several_labels_a_row(read, contents, task):
    split = read(contents, task=task)
    assert (split.task, len(split.names)) == ("multi-label", 2)
    assert by_text(split) == {f"w{i}": (0, 1) if i % 3 else (0,) for i in range(60)}


@pytest.mark.parametrize(
    "labels",
    [
        ["Sci/Tech", "Arts, culture", "World"],
        ["good", "very good", "bad", "very bad"],
        ["Shoes, men", "Shoes, women", "Hats, men", "Hats, women"],
        ["+", "-"],
        ["none", "hate", "threat"],
        list(range(25)),
    ],
)
def test_classes_that_only_resemble_something_else(read, labels):
    split = read(table(labels))
    assert (split.task, set(split.names)) == ("classes", set(map(str, labels)))


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        *(
            (["pos", "neg", mark], f"line 4: 'label' is {re.escape(repr(mark))}, which marks a")
            for mark in ["NA", "n/a", "NaN", "NULL", "<NA>", "\\N", "?", "#VALUE!"]
        ),
        ([*["pos", "neg"] * 15, "None"], "line 32: 'label' is 'None', which marks a"),
        ([0, 1, "-"], "line 4: 'label' is '-', which marks a"),
        ([*TENTHS, "good"], "line 53: 'label' is 'good' among scores"),
        ([f"{i}%" for i in range(20)], "line 2: 'label' is '0%', which is not a plain number"),
        ([f"3,{i}" for i in range(1, 9)], "line 2: .* --task scores or --task multi-label"),
        (["1", "2", "1,2"], "line 4: .* --task scores or --task multi-label"),
        ([100 * i for i in range(30)], "30 different whole numbers, from 0 to 2900"),
        (["a", "c", "a,b"], "line 4: 'label' is 'a,b'; is that several labels"),
    ],
)
def test_a_doubtful_label_is_named_and_can_be_declared_a_class(read, labels, message):
    with pytest.raises(ValueError, match=message):
        read(table(labels, 120))
    assert len(read(table(labels, 120), task="classes").names) == len(set(labels))


@pytest.mark.parametrize(
    ("contents", "task", "message"),
    [
        (table(["5", "1,200"]), "scores", "line 3: .* thousands or decimals"),
        (table(["5", "1e999"]), "scores", "line 3: .* among scores"),
        (table(TENTHS, 51) + "Total,127.5", None, "line 53: .* the total of the rows above"),
        (table(["5", "5.0"]), "scores", "scores have to differ"),
        (jsonl([[0.2, 0.8], [0.6, 0.4]]), None, "line 1: .* expected the names or numbers"),
        (table(["a", "b", "a,b", "a,NA"]), None, "line 5: .* expected the names or numbers"),
        ("text,text_pair,label\na,b,0\nc,,1\n", None, "line 3: 'text_pair' has no value"),
        (jsonl([0, 1]) + '\n{"text": "a", "text_pair": "b", "label": 0}', None, "'text_pair'"),
    ],
)
def test_a_label_or_pair_that_cannot_be_used_is_named(read, contents, task, message):
    with pytest.raises(ValueError, match=message):
        read(contents, task=task)


@pytest.mark.parametrize(
    ("first", "second", "option"),
    [("text", "Text_Pair", None), ("premise", "hypothesis", None), ("text", "reply", "reply")],
)
def test_a_second_text_makes_pairs(read, first, second, option):
    rows = "".join(f"b{i},a,{i % 2}\na,b{i},{i % 2}\n" for i in range(20))
    contents = f"{second},{first},label\n{rows}"
    split = read(contents, (first, "label"), pair_column=option)
    assert by_text(split)["a", "b3"] == 1
    assert not {frozenset(pair) for pair in split[0].texts} & set(map(frozenset, split[1].texts))
    assert "a" in by_text(read(contents, (first, "label"), pair_column=""))


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_huge_cell_is_cut_before_it_is_tokenized(module, tokenizer, monkeypatch, side):
    text, sizes, call = "w1 w2 w3 " * 5000 + "w4", [], type(tokenizer).__call__
    tokenizer.truncation_side = side
    expected = [tokenizer(*t, truncation=True, max_length=16) for t in [[text], ["w5", text]]]

    def noting(self, *texts, **options):
        sizes.extend(map(len, texts))
        return call(self, *texts, **options)

    monkeypatch.setattr(type(tokenizer), "__call__", noting)
    rows = module("labelled").TokenizedRows(tokenizer, [text, ("w5", text)], 16)
    assert list(rows) == [each["input_ids"] for each in expected]
    assert max(sizes) < len(text) / 10


@pytest.fixture
def train(example):
    """Trains on rows, and returns a pipeline of the saved model."""
    # With larger weights, the first word reaches [CLS] from the start.
    bert = shutil.copytree(example.inputs / "bert", example.folder / "bert")
    config = transformers.BertConfig.from_pretrained(bert, initializer_range=0.2)
    config.hidden_dropout_prob = config.attention_probs_dropout_prob = 0.0
    transformers.BertModel(config).save_pretrained(bert)

    def train(rows, *options, family=None):
        # With dropout, a model this small misses a score by up to 10%, fused or not.
        rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
        changes = rates if family == "gpt2" else {}
        model = save_model(family, example.folder / family, **changes) if family else bert
        (path := example.folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        example.run("--labelled", path, "--model", model, "--steps", 60, *options)
        return transformers.pipeline("text-classification", str(example.folder / "out"), device=-1)

    return train


@pytest.mark.extended
@pytest.mark.parametrize(("family", "level"), [(None, "O1"), (None, "O2"), ("gpt2", "O1")])
def test_the_saved_model_gives_scores_in_their_own_units(example, train, family, level):
    prices = [100_000.5 + 20_000 * i for i in range(6)]
    rows = [{"text": f"w{i % 6} " + "w9 " * 9 + f"x{i}", "label": prices[i % 6]} for i in range(60)]
    options = ["--length", 3 if family is None else 4, "--lr", 0.01, "--opt-level", level]
    score = train(rows, *options, "--steps", 200, family=family)
    answers = score([f"w{i}" + " w9" * 3 * bool(family) for i in range(6)])
    assert [answer["score"] for answer in answers] == pytest.approx(prices, abs=8000)

    # Trained further, it starts from those scores.
    error = float(re.findall(r"mean error (\S+),", example.printed.out)[-1])
    again = ["--labelled", example.folder / "rows.jsonl", "--model", example.folder / "out"]
    example.run(*again, *options, "--steps", 1, output="again")
    start = float(re.findall(r"mean error (\S+),", example.printed.out)[0])
    assert start == pytest.approx(error, abs=200)


@pytest.mark.extended
def test_the_saved_model_answers_with_several_labels(example, train):
    labels = [["a"], ["a", "b"], ["b", "c"], []]
    rows = [{"text": f"w{i % 4} w{i}", "label": labels[i % 4]} for i in range(60)]
    answers = train(rows, "--length", 3, "--lr", 0.01)(["w0", "w1", "w2", "w3"], top_k=None)
    assert [sorted(a["label"] for a in own if a["score"] > 0.5) for own in answers] == labels
    assert "micro F1 1.0000" in example.printed.out


@pytest.mark.extended
@pytest.mark.parametrize("family", [None, "roberta", "distilbert", "t5"])
def test_pairs_are_trained_as_a_pipeline_reads_them(example, module, train, family):
    rows = [{"text": f"x{i}", "text_pair": f"w{i % 2}", "label": i % 2} for i in range(40)]
    classify = train(rows, "--lr", 0.01, "--steps", 100, family=family)
    assert [
        classify(row)["label"] for row in ({"text": "x", "text_pair": w} for w in ("w0", "w1"))
    ] == ["0", "1"]

    arguments = example.arguments("--labelled", example.folder / "rows.jsonl")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sys.argv", [*arguments, "--model", str(example.folder / "out")])
        training = module("data").load_task(module("options").parse_options(None), None).training
    batch = training.batch([0], seed=0)
    expected = classify.tokenizer(*training.rows.texts[0], return_tensors="pt")
    assert batch.keys() == {"labels", *expected}
    assert all(torch.equal(batch[key], expected[key]) for key in expected)

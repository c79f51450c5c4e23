"""Texts with a class each, from a user's table or from CoLA."""

import dataclasses
import re
import unicodedata
import zlib
from collections import Counter, defaultdict
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from finetuning.batches import MOST_HELD_OUT_ROWS, Examples
from finetuning.lines import InputError, read_lines
from finetuning.tables import read_table

_NUMBER = re.compile(r"[-+]?\d+(\.\d+)?")
_NO_NUMBER = ("nan", "na", "n/a", "null", "none", "-")
_MOST_CLASSES_SHOWN = 20


class Labelled(NamedTuple):
    texts: list[str]
    classes: list[int]


class Split(NamedTuple):
    training: Labelled
    held_out: Labelled
    names: list[str]  # of the classes

    def renumbered(self, names: list[str]) -> "Split":
        """With its classes in this order."""
        new = {name: place for place, name in enumerate(names)}
        training, held_out = (
            Labelled(texts, [new[self.names[label]] for label in classes])
            for texts, classes in (self.training, self.held_out)
        )
        return Split(training, held_out, names)


@dataclasses.dataclass
class TokenizedRows:
    """Texts that are tokenized only when a batch takes them."""

    tokenizer: Any
    texts: list[str]
    length: int

    def __len__(self) -> int:
        return len(self.texts)

    def __getitem__(self, index: int) -> list[int]:
        encoded = self.tokenizer(self.texts[index], truncation=True, max_length=self.length)
        row, end = encoded["input_ids"], self.tokenizer.eos_token_id
        # T5's classifier refuses rows with unequal numbers of end tokens, and "</s>" is also HTML.
        if row[-1:] == [end]:
            row = [*(token for token in row if token != end), end]
        return row or [self.tokenizer.pad_token_id]


def examples_of(labelled: Labelled, tokenizer: Any, length: int) -> Examples:
    return Examples(tokenizer, TokenizedRows(tokenizer, labelled.texts, length), labelled.classes)


def checksum_of(labelled: Labelled) -> int:
    total = 0
    for text, label in zip(*labelled, strict=True):
        total = zlib.crc32(f"{label} {text}\0".encode(), total)
    return total


def read_labelled(path: Path, columns: tuple[str, str], encoding: str = "utf-8") -> Split:
    texts, labels = [], []
    first_lines: dict[str, int] = {}
    for number, (text, label) in read_table(path, columns, encoding):
        for column, cell in zip(columns, (text, label), strict=True):
            if cell in ("", "#N/A"):
                raise InputError(
                    f"{path}, line {number}: {column!r} has no value; fill it in or delete the row"
                )
        texts.append(text)
        labels.append(_plain_label(label))
        first_lines.setdefault(_folded(labels[-1]), number)
    if not texts:
        raise InputError(f"{path} has no rows")
    names = _class_names(labels)
    if len(names) < 2:
        raise InputError(f"{path}: every {columns[1]!r} is {names[0]!r}; two classes are needed")
    words = [name for name in names if not _NUMBER.fullmatch(name)]
    if 0 < len(words) < len(names) - 1 and all(word.casefold() in _NO_NUMBER for word in words):
        raise InputError(
            f"{path}, line {first_lines[_folded(words[0])]}: {columns[1]!r} is {words[0]!r} "
            "among numbers; fill it in or delete the row"
        )
    index = {_folded(name): place for place, name in enumerate(names)}
    training, held_out = _hold_out(Labelled(texts, [index[_folded(label)] for label in labels]))
    if not held_out.texts:
        raise InputError(
            f"{path} has {len(texts)} rows in {len(names)} classes; to hold some out, it needs "
            "at least 10 distinct texts, and classes with several of them"
        )
    lone = [label for label, count in Counter(map(_folded, labels)).items() if count == 1]
    for label in lone[:_MOST_CLASSES_SHOWN]:  # most often a slip of the hand
        name = names[index[label]]
        print(f"warning: {path}, line {first_lines[label]}: no other row has the label {name!r}")
    return Split(training, held_out, names)


def describe(split: Split) -> str:
    counts = Counter(split.training.classes)
    shown = [f"{name} ({counts[place]})" for place, name in enumerate(split.names)]
    shown[_MOST_CLASSES_SHOWN:] = ["..."] * (len(shown) > _MOST_CLASSES_SHOWN)
    rows = f"{len(split.training.texts)} rows to train on and {len(split.held_out.texts)} held out"
    return f"{rows}, in {len(split.names)} classes: {', '.join(shown)}"


def _plain_label(label: str) -> str:
    """Spreadsheets and pandas write 1 as 1.0, 1,0 or 1.00E+00."""
    label = " ".join(label.split())
    if re.fullmatch(r"-?\d(\.\d+)?[eE][-+]\d\d?", label):
        label = str(float(label))
    whole = re.fullmatch(r"(-?\d+)(\.0+|,00?)", label)
    return whole[1] if whole else label


def _folded(text: str) -> str:
    """The same for any case, width of letters, or way of storing an accent."""
    return unicodedata.normalize("NFKC", text).casefold()


def _class_names(labels: list[str]) -> list[str]:
    """In order. Labels that fold alike are one class, under the commonest spelling."""
    names: dict[str, str] = {}
    for label, _ in Counter(labels).most_common():
        if (name := names.setdefault(_folded(label), label)) != label:
            print(f"reading the label {label!r} as {name!r}")
    if all(map(_NUMBER.fullmatch, names)):
        return [names[key] for key in sorted(names, key=float)]
    return [names[key] for key in sorted(names)]


def _hold_out(rows: Labelled) -> tuple[Labelled, Labelled]:
    """A tenth of the distinct texts, evenly from the classes. No copy of them is trained on."""
    copies = defaultdict(list)
    for row, text in enumerate(rows.texts):
        letters = "".join(_folded(text).split())
        copies[zlib.crc32(letters.encode())].append(row)
    order = sorted((rows.classes[own[0]], digest) for digest, own in copies.items())
    # A class keeps its first text, to be learnt from.
    spare = [digest for (before, _), (label, digest) in pairwise(order) if label == before]
    count = min(len(order) // 10, len(spare), MOST_HELD_OUT_ROWS)
    held = [copies[spare[(2 * place + 1) * len(spare) // (2 * count)]] for place in range(count)]
    unseen = {row for own in held for row in own}

    def take(chosen: list[int]) -> Labelled:
        return Labelled([rows.texts[row] for row in chosen], [rows.classes[row] for row in chosen])

    training = [row for row in range(len(rows.texts)) if row not in unseen]
    return take(training), take([own[0] for own in held])


def read_cola(path: Path, encoding: str = "utf-8") -> Labelled:
    """Read GLUE's layout: no header, and tabs between source, label, mark and sentence."""
    rows = Labelled([], [])
    for number, line in enumerate(read_lines(path, encoding), start=1):
        fields = [_unquote(field.strip()) for field in line.rstrip().split("\t")]
        if not any(fields):
            continue
        if len(fields) != 4 or (label := _plain_label(fields[1])) not in ("0", "1"):
            raise InputError(
                f"{path}, line {number}: expected source, label (0 or 1), mark and sentence "
                f"with tabs between them and no header, got {line.rstrip()[:80]!r}"
            )
        rows.texts.append(fields[3])
        rows.classes.append(int(label))
    if not rows.texts:
        raise InputError(f"{path} has no rows")
    return rows


def _unquote(field: str) -> str:
    """Undo the quoting that a spreadsheet adds on saving."""
    quoted = re.fullmatch(r'"((?:[^"]|"")*)"', field)
    return quoted[1].replace('""', '"') if quoted else field

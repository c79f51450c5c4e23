"""Labelled texts or pairs of texts, from a user's table or from CoLA."""

import dataclasses
import re
import zlib
from collections import Counter, defaultdict
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from finetuning.batches import MOST_HELD_OUT_ROWS
from finetuning.labels import (
    CLASSES,
    MOST_SHOWN,
    SCORES,
    SEVERAL,
    Column,
    folded,
    plain_label,
    read_labels,
)
from finetuning.lines import InputError, read_lines
from finetuning.tables import column_names, read_table

# The usual names of a second text's column, by that of the first.
_PAIR_COLUMNS = {
    "text": ("text_pair", "text pair", "text-pair", "text2", "text_2", "text_b"),
    "text1": ("text2",),
    "text_1": ("text_2",),
    "text_a": ("text_b",),
    "sentence1": ("sentence2",),
    "sentence_a": ("sentence_b",),
    "question1": ("question2",),
    "premise": ("hypothesis",),
}
_NO_SPACES = {code: None for code in range(0x3001) if chr(code).isspace()}
_MOST_CHARACTERS_A_TOKEN = 256

Text = str | tuple[str, str]


class Labelled(NamedTuple):
    texts: list[Text]
    targets: list[Any]  # as in `Labels`


class Split(NamedTuple):
    training: Labelled
    held_out: Labelled
    names: list[str]  # of the model's outputs
    task: str = CLASSES

    def renumbered(self, names: list[str]) -> "Split":
        """With its classes in this order."""
        if names == self.names:
            return self
        places = {name: place for place, name in enumerate(names)}
        new = [places[name] for name in self.names]

        def moved(target: Any) -> Any:
            return tuple(new[place] for place in target) if self.task == SEVERAL else new[target]

        training, held_out = (
            Labelled(texts, list(map(moved, targets)))
            for texts, targets in (self.training, self.held_out)
        )
        return Split(training, held_out, names, self.task)


@dataclasses.dataclass
class TokenizedRows:
    """Texts that are tokenized only when a batch takes them."""

    tokenizer: Any
    texts: list[Text]
    length: int
    key: str = "input_ids"

    def __len__(self) -> int:
        return len(self.texts)

    def __getitem__(self, index: int) -> list[int]:
        # A tokenizer reads the whole of a text before it truncates, at 100 bytes a character.
        most = self.length * _MOST_CHARACTERS_A_TOKEN
        kept = slice(most) if self.tokenizer.truncation_side == "right" else slice(-most, None)
        encoded = self.tokenizer(
            *(text[kept] for text in _each_of(self.texts[index])),
            truncation=True,
            max_length=self.length,
            return_special_tokens_mask=True,
        )
        tokens, row, end = encoded["input_ids"], encoded[self.key], self.tokenizer.eos_token_id
        # T5's classifier refuses rows with unequal numbers of end tokens, and "</s>" is also HTML.
        if tokens[-1:] == [end]:
            places = zip(row, tokens, encoded["special_tokens_mask"], strict=True)
            row = [value for value, token, is_added in places if is_added or token != end]
        return row or [self.tokenizer.pad_token_id]


def checksum_of(labelled: Labelled) -> int:
    total = 0
    for text, target in zip(*labelled, strict=True):
        total = zlib.crc32(f"{target} {text}\0".encode(), total)
    return total


def read_labelled(
    path: Path,
    columns: tuple[str, str],
    encoding: str = "utf-8",
    task: str | None = None,
    pair_column: str | None = None,
) -> Split:
    """The file decides a ``task`` or ``pair_column`` of None. A ``pair_column`` of "" is none."""
    if pair_column is None:
        present = column_names(path, columns, encoding) - {columns[1].casefold()}
        usual = _PAIR_COLUMNS.get(columns[0].casefold(), ())
        pair_column = next((name for name in usual if name in present), "")
    wanted = [columns[0], *filter(None, [pair_column]), columns[1]]
    texts: list[Text] = []
    column = Column(path, columns[1], [], {})
    for number, cells in read_table(path, wanted, encoding):
        for name, cell in zip(wanted, cells, strict=True):
            if cell in ("", "#N/A"):
                raise InputError(
                    f"{path}, line {number}: {name!r} has no value; fill it in or delete the row"
                )
        texts.append((cells[0], cells[1]) if pair_column else cells[0])
        column.cells.append(cells[-1])
        column.lines.setdefault(cells[-1], number)
    if not texts:
        raise InputError(f"{path} has no rows")
    task, names, targets = read_labels(column, task)
    training, held_out = _hold_out(Labelled(texts, targets), keeps_one_of_each=task == CLASSES)
    if not held_out.texts:
        classes = f" in {len(names)} classes" if task == CLASSES else ""
        raise InputError(
            f"{path} has {len(texts)} rows{classes}; to hold some out, it needs at least 10 "
            f"distinct texts{', and classes with several of them' if classes else ''}"
        )
    return Split(training, held_out, names, task)


def describe(split: Split) -> str:
    texts, targets = split.training
    unit = "rows" if isinstance(texts[0], str) else "pairs"
    rows = f"{len(texts)} {unit} to train on and {len(split.held_out.texts)} held out"
    if split.task == SCORES:
        return f"{rows}, with scores from {min(targets):g} to {max(targets):g}"
    is_multiple = split.task == SEVERAL
    counts = Counter((place for own in targets for place in own) if is_multiple else targets)
    shown = [f"{name} ({counts[place]})" for place, name in enumerate(split.names)]
    shown[MOST_SHOWN:] = ["..."] * (len(shown) > MOST_SHOWN)
    kind = "each with any of {} labels" if is_multiple else "in {} classes"
    return f"{rows}, {kind.format(len(split.names))}: {', '.join(shown)}"


def _each_of(text: Text) -> tuple[str, ...]:
    return (text,) if isinstance(text, str) else text


def _hold_out(rows: Labelled, keeps_one_of_each: bool) -> tuple[Labelled, Labelled]:
    """A tenth of the distinct texts, evenly over the targets. No copy of them is trained on."""
    copies = defaultdict(list)
    for row, text in enumerate(rows.texts):
        letters = sorted(folded(each).translate(_NO_SPACES) for each in _each_of(text))
        copies[zlib.crc32("\0".join(letters).encode())].append(row)
    order = sorted((rows.targets[own[0]], digest) for digest, own in copies.items())
    spare = [digest for _, digest in order]
    if keeps_one_of_each:  # a class keeps its first text, to be learnt from
        spare = [digest for (before, _), (label, digest) in pairwise(order) if label == before]
    count = min(len(order) // 10, len(spare), MOST_HELD_OUT_ROWS)
    held = [copies[spare[(2 * place + 1) * len(spare) // (2 * count)]] for place in range(count)]
    unseen = {row for own in held for row in own}

    def take(chosen: list[int]) -> Labelled:
        return Labelled([rows.texts[row] for row in chosen], [rows.targets[row] for row in chosen])

    training = [row for row in range(len(rows.texts)) if row not in unseen]
    return take(training), take([own[0] for own in held])


def read_cola(path: Path, encoding: str = "utf-8") -> Labelled:
    """Read GLUE's layout: no header, and tabs between source, label, mark and sentence."""
    rows = Labelled([], [])
    for number, line in enumerate(read_lines(path, encoding), start=1):
        fields = [_unquote(field.strip()) for field in line.rstrip().split("\t")]
        if not any(fields):
            continue
        if len(fields) != 4 or (label := plain_label(fields[1])) not in ("0", "1"):
            raise InputError(
                f"{path}, line {number}: expected source, label (0 or 1), mark and sentence "
                f"with tabs between them and no header, got {line.rstrip()[:80]!r}"
            )
        rows.texts.append(fields[3])
        rows.targets.append(int(label))
    if not rows.texts:
        raise InputError(f"{path} has no rows")
    return rows


def _unquote(field: str) -> str:
    """Undo the quoting that a spreadsheet adds on saving."""
    quoted = re.fullmatch(r'"((?:[^"]|"")*)"', field)
    return quoted[1].replace('""', '"') if quoted else field

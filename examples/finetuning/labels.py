"""What a table's labels are: a class a row, several a row, or scores. In doubt it asks."""

import ast
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from finetuning.lines import InputError

CLASSES, SEVERAL, SCORES = TASKS = "classes", "multi-label", "scores"
MOST_SHOWN = 20

_NUMBER = re.compile(r"[-+\u2212]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?")
_AMOUNT = re.compile(r"[-+]?[$\u00a3\u20ac]?[\d., ]+(/\d+| ?[%$\u00a3\u20ac])?")  # 45%, $3, 4/5
# What R, pandas, databases and spreadsheets write for a missing value.
_MISSING = re.compile(r"n/?a|n\.a\.|nan|null|<na>|\\n|\?+|#(n/a|name\?|[a-z/0]+!)")
_MOST_FRACTIONAL_CLASSES, _MOST_SCATTERED_CLASSES = 5, 20
_FAR = 10  # times the range of the other scores
_AS_THEY_ARE = "--task classes takes each label as it is"


class Labels(NamedTuple):
    task: str
    names: list[str]  # of the model's outputs
    targets: list[Any]  # for each row: a place in `names`, a tuple of such, or a score


class Column(NamedTuple):
    """A table's labels, as they are written."""

    path: Path
    name: str
    cells: list[str]
    lines: dict[str, int]  # where each distinct cell first stands

    def error(self, cell: str, problem: str) -> InputError:
        where = f"{self.path}, line {self.lines[cell]}"
        return InputError(f"{where}: {self.name!r} is {cell[:80]!r}{problem}")


def read_labels(column: Column, task: str | None) -> Labels:
    if task != CLASSES:
        _refuse_missing(column)
    task = task or _find_task(column)
    if task == SCORES:
        return Labels(task, [column.name], _read_scores(column))

    parts = _split_cells(column) if task == SEVERAL else {c: [_one_label(c)] for c in column.lines}
    counts = Counter(label for cell in column.cells for label in parts[cell])
    names = _class_names(counts)
    if len(names) < 2:
        raise InputError(
            f"{column.path}: every {column.name!r} is {''.join(names)!r}; two classes are needed"
        )
    index = {folded(name): place for place, name in enumerate(names)}
    places = {cell: sorted({index[folded(label)] for label in parts[cell]}) for cell in parts}
    rows = Counter(place for cell in column.cells for place in places[cell])
    lone = [(cell, place) for cell in places for place in places[cell] if rows[place] == 1]
    for cell, place in lone[:MOST_SHOWN]:  # most often a slip of the hand
        where = f"{column.path}, line {column.lines[cell]}"
        print(f"warning: {where}: no other row has the label {names[place]!r}")
    targets = {cell: tuple(own) if task == SEVERAL else own[0] for cell, own in places.items()}
    return Labels(task, names, [targets[cell] for cell in column.cells])


def plain_label(label: str) -> str:
    """Spreadsheets and pandas write 1 as 1.0, 1,0 or 1.00E+00."""
    label = " ".join(label.split())
    if re.fullmatch(r"-?\d(\.\d+)?[eE][-+]\d\d?", label):
        label = str(float(label))
    whole = re.fullmatch(r"(-?\d+)(\.0+|,00?)", label)
    return whole[1] if whole else label


def folded(text: str) -> str:
    """The same for any case, width of letters, or way of storing an accent."""
    return unicodedata.normalize("NFKC", text).casefold()


def _refuse_missing(column: Column) -> None:
    """Words such as "none" also name real classes, which are neither rare nor among numbers."""
    counts = Counter(map(folded, column.cells))
    doubtful = {"none", "missing", "nil"} | (set() if "+" in counts else {"-", "--", "\u2013"})
    numbers = [bool(_NUMBER.fullmatch(cell)) for cell in counts.keys() - doubtful]
    are_numbers = len(numbers) > 1 and all(numbers)
    for cell in column.lines:
        is_rare = 20 * counts[key := folded(cell)] <= len(column.cells)
        if _MISSING.fullmatch(key) or (key in doubtful and (is_rare or are_numbers)):
            raise column.error(
                cell, f", which marks a missing value; fill it in or delete the row. {_AS_THEY_ARE}"
            )


def _find_task(column: Column) -> str:
    if any(len(items) != 1 for items in map(_as_list, column.lines) if items is not None):
        return SEVERAL
    cells = {_one_label(cell): cell for cell in reversed(column.lines)}
    amounts = [label for label in cells if _NUMBER.fullmatch(label) or _AMOUNT.fullmatch(label)]
    if len(amounts) == len(cells) and any(re.search(r",\d+,\d\d?\b|, \d", a) for a in amounts):
        return SEVERAL  # such as 3,7,12, which is no number
    if 2 * len(amounts) > len(cells):
        return _task_of_numbers(column, cells, amounts)
    if _find_separator(cells):
        return SEVERAL
    known = set(map(folded, cells))
    for label, cell in cells.items():
        if label not in (parts := re.split(r" ?[,;|] ?", label)) and known & {*map(folded, parts)}:
            raise column.error(cell, f"; is that several labels? {_choose(SEVERAL, CLASSES)}")
    return CLASSES


def _task_of_numbers(column: Column, cells: dict[str, str], amounts: list[str]) -> str:
    """``cells`` gives, for each distinct label, a cell that holds it."""
    values = {_value(label) for label in amounts if _NUMBER.fullmatch(label)}
    if odd := [cells[label] for label in amounts if not _NUMBER.fullmatch(label)]:
        is_few = len(cells) <= _MOST_FRACTIONAL_CLASSES
        if is_few and not any(set(cell.split(",")) <= cells.keys() for cell in odd if "," in cell):
            return CLASSES
        tasks = _choose(SCORES, SEVERAL, CLASSES)
        raise column.error(odd[-1], f", which is not a plain number. {tasks}")
    if not all(value.is_integer() for value in values):
        return SCORES if len(values) > _MOST_FRACTIONAL_CLASSES else CLASSES
    if len(values) > _MOST_SCATTERED_CLASSES:
        if min(values) not in (0, 1) or 10 * len(values) < 9 * max(values):
            raise InputError(
                f"{column.path}: {column.name!r} holds {len(values)} different whole numbers, from "
                f"{min(values):g} to {max(values):g}. {_choose(SCORES, CLASSES)}"
            )
        print(f"warning: reading {len(values)} numbers as classes; for amounts, add --task scores")
    return SEVERAL if _find_separator(cells) else CLASSES


def _choose(*tasks: str) -> str:
    return f"Say what the labels are, with {' or '.join(f'--task {task}' for task in tasks)}"


def _value(number: str) -> float:
    return float(number.replace("\u2212", "-"))


def _read_scores(column: Column) -> list[float]:
    by_cell = {cell: _score(column, cell) for cell in column.lines}
    scores, order = [by_cell[cell] for cell in column.cells], sorted(set(by_cell.values()))
    if len(order) < 2:
        raise column.error(column.cells[0], " in every row; scores have to differ")
    if scores[-1] == order[-1] > order[-2] > 0 and math.isclose(scores[-1], sum(scores[:-1])):
        raise column.error(column.cells[-1], ", the total of the rows above; delete that row")
    for cell, score in by_cell.items() if len(order) > 3 else ():  # such as -999 for "unknown"
        if max(order[1] - score, score - order[-2]) > _FAR * (order[-2] - order[1]):
            print(f"warning: {column.error(cell, ', far from all other scores')}")
    return scores


def _score(column: Column, cell: str) -> float:
    number = folded(_one_label(cell))
    if re.fullmatch(r"\D?[1-9]\d{0,2},\d{3}", number):
        raise column.error(
            cell, "; its comma may mark thousands or decimals, so use a point or none"
        )
    number = number.replace(",", ".")
    if not (_NUMBER.fullmatch(number) and math.isfinite(_value(number))):
        raise column.error(cell, " among scores; write it as a plain number, or delete the row")
    return _value(number)


def _as_list(cell: str) -> list[str] | None:
    """The items of a list as JSON or Python writes it, or None for any other cell."""
    try:
        items = ast.literal_eval(cell) if cell.startswith("[") else None
    except (SyntaxError, TypeError, ValueError):
        return None
    return [plain_label(str(item)) for item in items] if isinstance(items, list) else None


def _one_label(cell: str) -> str:
    items = _as_list(cell) or []
    return items[0] if len(items) == 1 else plain_label(cell)


def _find_separator(labels: Iterable[str]) -> str | None:
    """One that joins labels which also stand alone, or that joins them in more than one order."""
    known = set(map(folded, labels))
    for separator in ",;|/+ ":
        rows = {tuple(_parts(label, separator)) for label in known}
        joined = [row for row in rows if len(row) > 1]
        if len(set(map(frozenset, joined))) < len(joined):
            return separator
        uses = Counter(part for row in rows for part in set(row))
        if separator != " " and any(  # "very good" is not "very" and "good"
            known.intersection(row) and all(uses[part] > 1 for part in row) for row in joined
        ):
            return separator
    return None


def _parts(cell: str, separator: str) -> list[str]:
    return [plain_label(part) for part in cell.split(separator) if part.strip()]


def _split_cells(column: Column) -> dict[str, list[str]]:
    """Each distinct cell's labels."""
    lists = {cell: items for cell in column.lines if (items := _as_list(cell)) is not None}
    others = [cell for cell in column.lines if cell not in lists]
    present = (mark for mark in ",;|" if any(mark in cell for cell in others))
    separator = _find_separator(others) or next(present, ",")
    parts = lists | {cell: _parts(cell, separator) for cell in others}
    flags = {"0", "1", "False", "True"}
    if len(set(map(len, parts.values()))) == 1 and all(flags >= {*own} for own in parts.values()):
        return {  # one flag for each label
            cell: [str(place) for place, flag in enumerate(own) if flag in ("1", "True")]
            for cell, own in parts.items()
        }
    for cell, own in parts.items():
        if any(_MISSING.fullmatch(folded(part)) or re.fullmatch(r"-?0\.\d+", part) for part in own):
            raise column.error(cell, "; expected the names or numbers of the row's labels")
    return parts


def _class_names(counts: Counter[str]) -> list[str]:
    """In order. Labels that fold alike are one class, under the commonest spelling."""
    names: dict[str, str] = {}
    for label, _ in counts.most_common():
        if (name := names.setdefault(folded(label), label)) != label:
            print(f"reading the label {label!r} as {name!r}")
    if all(map(_NUMBER.fullmatch, names)):
        return [names[key] for key in sorted(names, key=_value)]
    return [names[key] for key in sorted(names)]

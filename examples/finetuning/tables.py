"""Named columns of a CSV, TSV or JSONL file, as spreadsheets and scripts save them."""

import csv
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from finetuning.lines import InputError, read_lines

_DELIMITERS = "\t,;|"
_MOST_TITLE_LINES, _LONGEST_HEADER = 20, 2**20
_MOST_USUAL_VALUES, _LONGEST_USUAL_VALUE = 2**16, 40
_FRACTION = re.compile(r"-?\d*[.,]\d+")
_HOW_TO_NAME = "--text-column, --pair-column and --label-column name others"

Record = tuple[int, list[str]]  # the line that it starts on, and its cells

csv.field_size_limit(2**31 - 1)  # a cell may hold a whole document


def read_table(path: Path, columns: Sequence[str], encoding: str) -> Iterator[Record]:
    """These columns of each row that is not blank. The contents tell the format, not the name."""
    if (table := _find_table(path, columns, encoding)) is None:
        return _read_jsonl(path, columns, encoding)
    return _read_csv(table, columns)


def column_names(path: Path, columns: Sequence[str], encoding: str) -> set[str]:
    """All of them, in lower case, of a table that has these."""
    if (table := _find_table(path, columns, encoding)) is None:
        return {_plain(name) for _, row in _json_objects(path, encoding) for name in row}
    return set(map(_plain, table.header))


class _Table(NamedTuple):
    path: Path
    encoding: str
    skipped: int  # lines above the header
    delimiter: str
    header: list[str]

    def lines(self) -> Iterator[str]:
        return islice(read_lines(self.path, self.encoding), self.skipped, None)

    def width(self) -> int:
        return max(place for place, name in enumerate(self.header, start=1) if name.strip())


def _find_table(path: Path, columns: Sequence[str], encoding: str) -> _Table | None:
    """None for JSONL."""
    top = _top_lines(path, encoding)
    first = next((line.strip() for line in top if not line.isspace()), None)
    if first is None:
        raise InputError(f"{path} has no rows")
    if first.startswith("{"):
        return None
    # The header is the first line that names the columns, and its delimiter is the file's.
    for skipped, line in enumerate(top):
        for delimiter in _DELIMITERS:
            names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            if set(map(_plain, columns)) <= set(map(_plain, names)):
                return _Table(path, encoding, skipped, delimiter, names)
    if first.startswith("["):
        raise InputError(f"{path} is a JSON array; save it as JSONL, with one object on each line")
    raise InputError(
        f"{path}, line 1: expected a header that names {' and '.join(map(repr, columns))}, "
        f"got {first[:80]!r}; {_HOW_TO_NAME}"
    )


def is_table(path: Path, columns: Sequence[str], encoding: str) -> bool:
    """Whether reading it as plain text would train on delimiters and other columns."""
    suffix = path.suffix.lower()
    if suffix in (".json", ".jsonl", ".ndjson"):
        return path.exists()
    named = suffix in (".csv", ".tsv")
    try:
        records = read_table(path, columns[:1] if named else columns, encoding)
        # Prose may quote a table, so under another name every row must fit.
        return named or (bool(next(records)) and all(records))
    except (InputError, StopIteration):
        if not named:
            return False
    top = [line for line in _top_lines(path, encoding) if not line.isspace()]
    for delimiter in "\t" if suffix == ".tsv" else _DELIMITERS:
        widths = set(map(len, csv.reader(top, delimiter=delimiter)))
        if len(widths) == 1 and widths != {1}:
            return True
    print(f"warning: {path} has no {columns[0]!r} column, so all of it is read as plain text")
    return False


def _top_lines(path: Path, encoding: str) -> list[str]:
    lines = islice(read_lines(path, encoding), _MOST_TITLE_LINES)
    return [line[:_LONGEST_HEADER] for line in lines]


def _read_csv(table: _Table, columns: Sequence[str]) -> Iterator[Record]:
    records = _split_rows(table, quoted=_has_quoting(table))
    number, header = next(records)
    places, width = _find_columns(header, columns, f"{table.path}, line {number}"), table.width()
    for number, cells in records:
        if not any(cells) or cells == header:  # files that were joined repeat their header
            continue
        if len(cells) <= max(places) or any(cells[width:]):
            raise InputError(
                f"{table.path}, line {number}: the header has {width} columns and this row has "
                f"{len(cells)}; put a text that holds {table.delimiter!r} or a line break in quotes"
            )
        yield number, [cells[place] for place in places]


def _split_rows(table: _Table, quoted: bool) -> Iterator[Record]:
    # Without `strict`, a quote that is never closed swallows the rows after it.
    reader = csv.reader(
        (line.rstrip(" \n") + "\n" for line in table.lines()),
        delimiter=table.delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    number = table.skipped + 1
    try:
        for cells in reader:
            yield number, [cell.strip() for cell in cells]
            number = table.skipped + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{table.path}, line {number}: a quoted cell does not end at its closing quote "
            f'({error}); write a quote inside it as ""'
        ) from error


def _has_quoting(table: _Table) -> bool:
    """Many files, most of all TSVs, have none. A text may then start or end with a quote."""
    try:
        number = _first_swallowing_row(table)
    except InputError:
        return table.delimiter != "\t"  # reading any other raises this again
    if number is None:
        return True
    width = table.width()
    if all(len(c) >= width and not any(c[width:]) for _, c in _split_rows(table, False) if any(c)):
        print(f"{table.path} has no quoting: the quote on line {number} is part of its text")
        return False
    raise InputError(
        f"{table.path}, line {number}: a quote opens here, and takes the cells after it into one "
        'text; put each text that holds a quote in quotes, and write the quote as ""'
    )


def _first_swallowing_row(table: _Table) -> int | None:
    """The line of a quoted cell that, by its looks, holds other cells and rows of the table."""
    width, mark = table.width(), table.delimiter
    usual: set[tuple[int, str]] = set()  # short values, such as labels, each with its column
    suspects = []
    for number, cells in _split_rows(table, quoted=True):
        joined = mark.join(cells)
        rows = [line.split(mark) for line in joined.split("\n") if line.strip()]
        fitting = [row for row in rows if len(row) >= width > 1 and row[0].strip()]
        if "\n" not in joined:
            if mark == "\t" and fitting and len(cells) < width:
                return number
            if len(usual) < _MOST_USUAL_VALUES:
                usual.update(_short_values(cells))
        elif len(fitting) > max(1, len(rows) / 2):
            others = {place for place, cell in enumerate(cells) if "\n" not in cell}
            values = [{v for v in _short_values(row) if v[0] in others} for row in fitting]
            suspects.append((number, len(rows), values))
    for number, count, values in suspects:
        # Prose has commas too, so its lines must also have values that such rows have.
        uses = Counter(value for own in values for value in own)
        alike = sum(any(value in usual or uses[value] > 2 for value in own) for own in values)
        if mark == "\t" or alike > max(1, count / 2):
            return number
    return None


def _short_values(cells: list[str]) -> Iterator[tuple[int, str]]:
    """All decimal fractions count as one value."""
    for place, cell in enumerate(cells):
        if 0 < len(cell := cell.strip()) <= _LONGEST_USUAL_VALUE:
            yield place, "0.5" if _FRACTION.fullmatch(cell) else cell


def _json_objects(path: Path, encoding: str) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in enumerate(read_lines(path, encoding), start=1):
        if line.isspace():
            continue
        where = f"{path}, line {number}"
        try:
            # Numbers stay as written. pandas writes NaN for a missing value.
            row = json.loads(line, parse_int=str, parse_float=str, parse_constant=lambda _: None)
        except json.JSONDecodeError as error:
            raise InputError(f"{where}: expected one whole JSON object ({error.msg})") from error
        if not isinstance(row, dict):
            raise InputError(f"{where}: expected a JSON object, got {line.strip()[:80]!r}")
        yield number, row


def _read_jsonl(path: Path, columns: Sequence[str], encoding: str) -> Iterator[Record]:
    """The last of several columns holds the labels, which may be a list."""
    for number, row in _json_objects(path, encoding):
        where, values, cells = f"{path}, line {number}", list(row.values()), []
        for column, place in zip(columns, _find_columns(list(row), columns, where), strict=True):
            value, may_be_list = values[place], column in columns[1:][-1:]
            items = (
                value
                if may_be_list and isinstance(value, list)
                else ["" if value is None else value]
            )
            if not all(isinstance(item, str | bool) for item in items):
                raise InputError(f"{where}: {column!r} must be one string or number")
            cell = "" if value is None else str(value).strip()
            # Half an emoji, left by cutting a text short, is valid JSON that no tokenizer takes.
            cells.append(cell.encode(errors="replace").decode())
        yield number, cells


def _find_columns(names: list[str], columns: Sequence[str], where: str) -> list[int]:
    places = []
    for column in columns:
        exact = [place for place, name in enumerate(names) if name == column]
        found = exact or [i for i, name in enumerate(names) if _plain(name) == _plain(column)]
        if len(found) != 1:
            raise InputError(
                f"{where}: expected one column named {column!r}, found {len(found)} "
                f"among {names}; {_HOW_TO_NAME}"
            )
        places += found
    return places


def _plain(name: str) -> str:
    return name.strip().strip('"').casefold()

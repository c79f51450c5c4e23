"""Named columns of a CSV, TSV or JSONL file, as spreadsheets and scripts save them."""

import csv
import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from finetuning.lines import InputError, read_lines

_DELIMITERS = "\t,;|"
_MOST_TITLE_LINES, _LONGEST_HEADER = 20, 2**20
_HOW_TO_NAME = "--text-column and --label-column name others"

Record = tuple[int, list[str]]  # the line that it starts on, and its cells

csv.field_size_limit(2**31 - 1)  # a cell may hold a whole document


def read_table(path: Path, columns: Sequence[str], encoding: str) -> Iterator[Record]:
    """These columns of each row that is not blank. The contents tell the format, not the name."""
    top = _top_lines(path, encoding)
    first = next((line.strip() for line in top if not line.isspace()), None)
    if first is None:
        raise InputError(f"{path} has no rows")
    if first.startswith("{"):
        return _read_jsonl(path, columns, encoding)
    # The header is the first line that names the columns, and its delimiter is the file's.
    for skipped, line in enumerate(top):
        for delimiter in _DELIMITERS:
            names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            if set(map(_plain, columns)) <= set(map(_plain, names)):
                return _read_csv(path, columns, encoding, skipped, delimiter)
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


def _read_csv(
    path: Path, columns: Sequence[str], encoding: str, skipped: int, delimiter: str
) -> Iterator[Record]:
    def rows(quoted: bool) -> Iterator[Record]:
        lines = islice(read_lines(path, encoding), skipped, None)
        return _split_rows(path, lines, skipped, delimiter, quoted)

    # Many TSV files have no quoting, and a text may then start with a quotation mark.
    quoted = delimiter != "\t" or _can_be_read(rows(quoted=True))
    records = rows(quoted)
    number, header = next(records)
    places = _find_columns(header, columns, f"{path}, line {number}")
    width = max(place for place, name in enumerate(header, start=1) if name)
    for number, cells in records:
        if not any(cells) or cells == header:  # files that were joined repeat their header
            continue
        if len(cells) <= max(places) or any(cells[width:]):
            raise InputError(
                f"{path}, line {number}: the header has {width} columns and this row has "
                f"{len(cells)}; put a text that holds {delimiter!r} or a line break in quotes"
            )
        yield number, [cells[place] for place in places]


def _split_rows(
    path: Path, lines: Iterable[str], skipped: int, delimiter: str, quoted: bool
) -> Iterator[Record]:
    # Without `strict`, a quote that is never closed swallows the rows after it.
    reader = csv.reader(
        (line.rstrip(" \n") + "\n" for line in lines),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    number = skipped + 1
    try:
        for cells in reader:
            yield number, [cell.strip() for cell in cells]
            number = skipped + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {number}: a quoted cell does not end at its closing quote ({error}); "
            'write a quote inside it as ""'
        ) from error


def _can_be_read(records: Iterator[Record]) -> bool:
    try:
        return all(records)
    except InputError:
        return False


def _read_jsonl(path: Path, columns: Sequence[str], encoding: str) -> Iterator[Record]:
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
        values, cells = list(row.values()), []
        for column, place in zip(columns, _find_columns(list(row), columns, where), strict=True):
            if isinstance(value := values[place], list | dict):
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

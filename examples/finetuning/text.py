"""Rows of tokens from running text. Of a large text, only what a run needs is tokenized."""

import dataclasses
import re
import zlib
from array import array
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby, islice
from operator import itemgetter
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from finetuning.batches import MOST_HELD_OUT_ROWS, Examples
from finetuning.lines import InputError, read_lines
from finetuning.tables import is_table, read_table

SMALLEST_SAMPLE = 2**21  # bytes; a smaller file is used whole
_BYTES_FOR_A_TOKEN = 6  # a first guess, held-out text included

# A tokenizer needs about a hundred bytes for each character, so it gets a few pieces at a time.
_PIECE_CHARACTERS, _PIECES_AT_ONCE = 2**13, 64
_PIECE = re.compile(
    rf".{{1,{_PIECE_CHARACTERS}}}(?=[ \n]|\Z)|.{{1,{_PIECE_CHARACTERS}}}", re.DOTALL
)

Paragraphs = Callable[[], Iterator[Iterable[str]]]  # each call reads them again, as their lines


@dataclasses.dataclass
class PackedRows:
    """One stream of tokens, cut into rows that each get the tokenizer's special tokens."""

    first: list[int]
    last: list[int]
    room: int
    stream: "array[int]" = dataclasses.field(default_factory=lambda: array("i"))

    def __len__(self) -> int:
        return -(-len(self.stream) // self.room)

    def __getitem__(self, index: int) -> list[int]:
        start = range(0, len(self.stream), self.room)[index]
        return [*self.first, *self.stream[start : start + self.room], *self.last]


def load_text(
    path: Path | None,
    tokenizer: Any,
    length: int,
    *,
    rows_needed: int | None = None,
    causal: bool = False,
    columns: tuple[str, str] = ("text", "label"),
    encoding: str = "utf-8",
) -> tuple[Examples, Examples]:
    """Training and held-out rows, from a file or from the English text that ships with Python."""
    paragraphs = _find_paragraphs(path, columns, encoding)
    if sum(1 for _ in islice(paragraphs(), 10)) < 10:  # say so before tokenizing a huge line
        raise _too_few(path, len({"".join(lines).strip() for lines in paragraphs()} - {""}))
    share = 1.0
    if path and rows_needed:
        wanted = max(SMALLEST_SAMPLE, rows_needed * length * _BYTES_FOR_A_TOKEN)
        share = wanted / max(1, path.stat().st_size)
    while True:
        training, held_out = _empty_rows(tokenizer, length), _empty_rows(tokenizer, length)
        count = _split(_tokenized(_sampled(paragraphs(), share), tokenizer), training, held_out)
        if share >= 1 or (count >= 10 and len(training) >= (rows_needed or 0)):
            break
        share *= 2
    if count < 10:
        raise _too_few(path, count)
    if share < 1:
        print(f"taking a sample of {share:.1%} of {path}, which is enough for these steps")
    return Examples(tokenizer, training, causal=causal), Examples(tokenizer, held_out, None, causal)


def _too_few(path: Path | None, count: int) -> InputError:
    return InputError(
        f"{path} has {count} distinct paragraphs or lines; "
        "at least 10 are needed, because every tenth is held out"
    )


def _find_paragraphs(path: Path | None, columns: tuple[str, str], encoding: str) -> Paragraphs:
    if path and is_table(path, columns, encoding):
        print(f"{path} is a table: using its {columns[0]!r} column; --labelled trains a classifier")
        return lambda: ([text, "\n\n"] for _, (text,) in read_table(path, columns[:1], encoding))

    def lines() -> Iterable[str]:
        if path:
            return read_lines(path, encoding)
        return (f"{line}\n" for line in "\n\n".join(topics.values()).split("\n"))

    def blocks() -> Iterator[Iterable[str]]:
        return (_with_gap(block) for blank, block in groupby(lines(), str.isspace) if not blank)

    if sum(1 for _ in islice(blocks(), 10)) == 10:
        return blocks
    return lambda: ([line] for line in lines())  # one long block, or a paragraph to a line


def _with_gap(lines: Iterable[str]) -> Iterator[str]:
    yield from lines
    yield "\n"


def _sampled(paragraphs: Iterator[Iterable[str]], share: float) -> Iterator[tuple[int, str]]:
    """Pieces from all over the text, the same each time, with their paragraphs' numbers."""
    for number, lines in enumerate(paragraphs):
        for piece in _pieces(lines):
            if zlib.crc32(piece.encode()) < share * 2**32:
                yield number, piece


def _pieces(lines: Iterable[str]) -> Iterator[str]:
    """A paragraph whole or, if it is long, cut between words."""
    text = ""
    for line in lines:
        text += line
        if len(text) > _PIECE_CHARACTERS:
            yield from (match[0] for match in _PIECE.finditer(text))
            text = ""
    if text:
        yield text


def _tokenized(pieces: Iterator[tuple[int, str]], tokenizer: Any) -> Iterator[tuple[int, Any]]:
    while some := list(islice(pieces, _PIECES_AT_ONCE)):
        numbers, texts = zip(*some, strict=True)
        encoded = tokenizer(list(texts), add_special_tokens=False, verbose=False)
        yield from zip(numbers, encoded["input_ids"], strict=True)


def _split(pieces: Iterator[tuple[int, Any]], training: PackedRows, held_out: PackedRows) -> int:
    """Hold out every tenth distinct paragraph, and return how many are distinct."""
    seen: set[int] = set()
    for _, own in groupby(pieces, itemgetter(0)):
        paragraph = array("i", (token for _, tokens in own for token in tokens))
        # A paragraph on both sides of the split would flatter the held-out loss.
        if paragraph and (digest := hash(paragraph.tobytes())) not in seen:
            seen.add(digest)
            (training if len(seen) % 10 else held_out).stream.extend(paragraph)
            del held_out.stream[MOST_HELD_OUT_ROWS * held_out.room :]
    return len(seen)


def _empty_rows(tokenizer: Any, length: int) -> PackedRows:
    encoded = tokenizer("a", return_special_tokens_mask=True)
    tokens, special = encoded["input_ids"], encoded["special_tokens_mask"]
    start = special.index(0)
    first, last = tokens[:start], tokens[start + special.count(0) :]
    return PackedRows(first, last, length - len(first) - len(last))

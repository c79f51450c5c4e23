"""The data for finetune_bert.py: masked text, or CoLA's labelled sentences."""

import codecs
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
from torch import Tensor

IGNORED = -100
MASKED_SHARE = 0.15
MOST_HELD_OUT_ROWS = 2048


class InputError(ValueError):
    """What the user gave cannot be used, for the reason in the message."""


class Batch(NamedTuple):
    tokens: Tensor
    attention_mask: Tensor
    labels: Tensor


class Examples:
    """Rows of tokens with a class each or, with no classes, to be masked."""

    def __init__(self, tokenizer: Any, rows: list[list[int]], classes: list[int] | None) -> None:
        self.tokenizer, self.rows, self.classes = tokenizer, rows, classes

    def __len__(self) -> int:
        return len(self.rows)

    def checksum(self) -> int:
        return zlib.crc32(repr((self.rows, self.classes)).encode())

    def batch(self, indices: list[int], seed: int) -> Batch:
        rows = [torch.tensor(self.rows[index]) for index in indices]
        tokens = torch.nn.utils.rnn.pad_sequence(rows, True, self.tokenizer.pad_token_id)
        present = torch.arange(tokens.shape[1]) < torch.tensor([[len(row)] for row in rows])
        if self.classes is not None:
            return Batch(tokens, present, torch.tensor([self.classes[index] for index in indices]))

        # BERT's recipe: of the chosen tokens, 80% become [MASK], 10% a random one, and 10% stay.
        generator = torch.Generator().manual_seed(seed)
        choice, treatment = torch.rand(2, *tokens.shape, generator=generator)
        choice[torch.isin(tokens, torch.tensor(self.tokenizer.all_special_ids))] = 1
        lowest = (choice == choice.amin(1, keepdim=True)) & (choice < 1)  # at least one in a row
        chosen = (choice < MASKED_SHARE) | lowest
        random = torch.randint(len(self.tokenizer), tokens.shape, generator=generator)
        changed = torch.where(treatment < 0.8, self.tokenizer.mask_token_id, random)
        inputs = torch.where(chosen & (treatment < 0.9), changed, tokens)
        return Batch(inputs, present, tokens.where(chosen, IGNORED))

    def training_batch(self, number: int, size: int) -> Batch:
        """It depends on its number alone, so a resumed run sees what an unbroken one does."""
        epoch, place = divmod(number, -(-len(self) // size))
        order = torch.randperm(len(self), generator=torch.Generator().manual_seed(epoch))
        return self.batch(order[place * size : (place + 1) * size].tolist(), seed=number)

    def evaluation_batches(self, size: int = 32) -> Iterator[Batch]:
        """The same batches, with the same masks, every time."""
        for start in range(0, len(self), size):
            yield self.batch(list(range(start, min(start + size, len(self)))), seed=start)


def load_text(path: Path | None, tokenizer: Any, length: int) -> tuple[Examples, Examples]:
    """Training and held-out rows, from a file or from the English text that ships with Python."""
    text = "\n\n".join(topics.values()) if path is None else read_text(path)
    parts = re.split(r"\n\s*\n", text.strip())
    if len(parts) < 10:  # one long block, or a paragraph to a line
        parts = text.split("\n")
    # A paragraph on both sides of the split would flatter the held-out loss.
    encoded = tokenizer(parts, add_special_tokens=False, verbose=False)["input_ids"]
    paragraphs = [paragraph for paragraph in dict.fromkeys(map(tuple, encoded)) if paragraph]
    if len(paragraphs) < 10:
        raise InputError(
            f"{path} has {len(paragraphs)} distinct paragraphs or lines; "
            "at least 10 are needed, because every tenth is held out"
        )

    def pack(paragraphs: list[tuple[int, ...]]) -> list[list[int]]:
        stream, room = [token for paragraph in paragraphs for token in paragraph], length - 2
        first, last = tokenizer.cls_token_id, tokenizer.sep_token_id
        return [[first, *stream[i : i + room], last] for i in range(0, len(stream), room)]

    held_out = pack(paragraphs[9::10])[:MOST_HELD_OUT_ROWS]
    del paragraphs[9::10]
    return Examples(tokenizer, pack(paragraphs), None), Examples(tokenizer, held_out, None)


def load_cola(folder: Path, tokenizer: Any, length: int) -> tuple[Examples, Examples]:
    def load(path: Path) -> Examples:
        sentences, classes = read_cola(path)
        rows = tokenizer(sentences, truncation=True, max_length=length)["input_ids"]
        return Examples(tokenizer, rows, classes)

    return load(folder / "train.tsv"), load(folder / "dev.tsv")


def read_cola(path: Path) -> tuple[list[str], list[int]]:
    """Read GLUE's layout: no header, and tabs between source, label, mark and sentence."""
    sentences, classes = [], []
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        fields = [_unquote(field.strip()) for field in line.rstrip().split("\t")]
        if not any(fields):
            continue
        if len(fields) != 4 or fields[1] not in ("0", "1"):
            raise InputError(
                f"{path}, line {number}: expected source, label (0 or 1), mark and sentence "
                f"with tabs between them and no header, got {line[:80]!r}"
            )
        sentences.append(fields[3])
        classes.append(int(fields[1]))
    if not sentences:
        raise InputError(f"{path} has no rows")
    return sentences, classes


def _unquote(field: str) -> str:
    """Undo the quoting that a spreadsheet adds on saving."""
    quoted = re.fullmatch(r'"((?:[^"]|"")*)"', field)
    return quoted[1].replace('""', '"') if quoted else field


def read_text(path: Path) -> str:
    """UTF-8, or UTF-16 with a byte-order mark, with any system's line ends."""
    try:
        with path.open("rb") as file:
            wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        text = path.read_text(encoding="utf-16" if wide else "utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 ({error}); save it as UTF-8") from error
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text (it holds zero bytes); save it as UTF-8")
    return text

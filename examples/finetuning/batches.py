"""Batches for each task: labels, masked tokens and next tokens."""

import dataclasses
import zlib
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

IGNORED = -100
MASKED_SHARE = 0.15
MOST_HELD_OUT_ROWS = 2048

Batch = dict[str, Tensor]  # the model's keyword arguments


class Rows(Protocol):
    """Rows of tokens, which may be made only when they are asked for."""

    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> list[int]: ...


@dataclasses.dataclass
class Examples:
    """Rows with a target each or, with no targets, rows whose own tokens are to be predicted."""

    tokenizer: Any
    rows: Rows
    targets: list[Any] | None = None
    causal: bool = False
    encode: Callable[[list[Any]], Tensor] = torch.tensor  # from some targets to a batch's labels
    token_types: Rows | None = None  # which text of a pair each token is from

    def __len__(self) -> int:
        return len(self.rows)

    def checksum(self) -> int:
        """That of ``repr((rows, targets))``, which checkpoints hold, taken a row at a time."""
        total = zlib.crc32(b"([")
        for index in range(len(self)):
            total = zlib.crc32(f"{', ' if index else ''}{self.rows[index]}".encode(), total)
        return zlib.crc32(f"], {self.targets})".encode(), total)

    def batch(self, indices: list[int], seed: int) -> Batch:
        """Padded on the right, to its longest row."""
        rows = [torch.tensor(self.rows[index]) for index in indices]
        tokens = pad_sequence(rows, True, self.tokenizer.pad_token_id or 0)
        present = torch.arange(tokens.shape[1]) < torch.tensor([[len(row)] for row in rows])
        if self.targets is not None:
            labels = self.encode([self.targets[index] for index in indices])
        elif self.causal:
            labels = tokens.where(present, IGNORED)
            labels[:, 0] = IGNORED  # nothing predicts it, so it does not count as a target
        else:
            tokens, labels = self._masked(tokens, seed)
        batch = {"input_ids": tokens, "attention_mask": present.long(), "labels": labels}
        if self.token_types is not None:
            types = [torch.tensor(self.token_types[index]) for index in indices]
            batch["token_type_ids"] = pad_sequence(types, True)
        return batch

    def _masked(self, tokens: Tensor, seed: int) -> tuple[Tensor, Tensor]:
        # BERT's recipe: of the chosen tokens, 80% become [MASK], 10% a random one, and 10% stay.
        generator = torch.Generator().manual_seed(seed)
        choice, treatment = torch.rand(2, *tokens.shape, generator=generator)
        choice[torch.isin(tokens, torch.tensor(self.tokenizer.all_special_ids))] = 1
        lowest = (choice == choice.amin(1, keepdim=True)) & (choice < 1)  # at least one in a row
        chosen = (choice < MASKED_SHARE) | lowest
        random = torch.randint(len(self.tokenizer), tokens.shape, generator=generator)
        changed = torch.where(treatment < 0.8, self.tokenizer.mask_token_id, random)
        inputs = torch.where(chosen & (treatment < 0.9), changed, tokens)
        return inputs, tokens.where(chosen, IGNORED)

    def training_batch(self, number: int, size: int) -> Batch:
        """It depends on its number alone, so a resumed run sees what an unbroken one does."""
        epoch, place = divmod(number, -(-len(self) // size))
        order = torch.randperm(len(self), generator=torch.Generator().manual_seed(epoch))
        return self.batch(order[place * size : (place + 1) * size].tolist(), seed=number)

    def evaluation_batches(self, size: int = 32) -> Iterator[Batch]:
        """The same batches, with the same masks, every time."""
        for start in range(0, len(self), size):
            yield self.batch(list(range(start, min(start + size, len(self)))), seed=start)


def on_device(batch: Batch, device: torch.device) -> Batch:
    return {name: tensor.to(device) for name, tensor in batch.items()}

"""Batches of random tokens for the whole steps. Only their lengths bear on a step's time."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

Batch = dict[str, Tensor]
# For each batch, the length of each sequence, or a row with its source's and its target's.
Lengths = Sequence[Tensor]

IGNORED = -100
_SIGMA = 0.45
_DRAWN_BATCHES = 255

# How many of CoLA's 8,551 training sentences (Warstadt, Singh and Bowman) have 0, 1, 2, ... tokens
# under bert-base-cased's tokenizer.
_COLA_LENGTHS = (
    0, 0, 0, 0, 5, 111, 292, 621, 905, 1095, 1147, 925, 828, 601, 494, 321, 256, 196, 152, 132, 104,
    79, 60, 67, 39, 38, 20, 21, 15, 7, 3, 5, 4, 4, 0, 0, 0, 1, 1, 0, 1, 0, 0, 0, 0, 0, 0, 1,
)  # fmt: skip


def cola(rows: int) -> Lengths:
    """The lengths of CoLA's sentences, shuffled."""
    lengths = torch.arange(len(_COLA_LENGTHS)).repeat_interleave(torch.tensor(_COLA_LENGTHS))
    order = torch.randperm(len(lengths), generator=torch.Generator().manual_seed(0))
    return _typical(lengths[order[: _DRAWN_BATCHES * rows]].view(-1, rows))


def log_normal(rows: int, median: int, seed: int = 0) -> Lengths:
    noise = torch.randn(_DRAWN_BATCHES, rows, generator=torch.Generator().manual_seed(seed))
    return _typical((median * (_SIGMA * noise).exp()).round().clamp(min=2).long())


def pairs(rows: int, source: int, target: int) -> Lengths:
    """Sources and targets with these median lengths, each log-normal."""
    sides = zip(log_normal(rows, source), log_normal(rows, target, seed=1), strict=True)
    return [torch.stack(both, 1) for both in sides]


def documents(tokens: int, median: int) -> Lengths:
    """Log-normal documents that fill one packed row. The last one is cut to fit."""
    ends = log_normal(4 * tokens // median, median)[0].cumsum(0).clamp(max=tokens).unique()
    return [ends.diff(prepend=ends.new_zeros(1))]


def unpadded(rows: int, length: int) -> Lengths:
    return [torch.full((rows,), length)]


def _typical(drawn: Tensor) -> Lengths:
    """Three batches to stand for all: by their share of padding, the middle one of each third."""
    order = (drawn.sum(1) / drawn.amax(1)).argsort(stable=True)
    return [drawn[order[len(order) * sixths // 6]] for sixths in (3, 1, 5)]


def packed_batch_of(lengths: Tensor, config: Any) -> Batch:
    """One row with no mask, and a label on every token that follows one of its own document."""
    positions = torch.cat([*map(torch.arange, lengths.tolist())])[None]
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(3, config.vocab_size, positions.shape, generator=generator)
    labels = tokens.where(positions > 0, IGNORED)
    return {"input_ids": tokens, "position_ids": positions, "labels": labels}


def is_causal_lm(head: str) -> bool:
    return head.endswith(("ForCausalLM", "LMHeadModel"))


def batch_of(lengths: Tensor, config: Any, head: str) -> Batch:
    """A batch that is padded to its longest sequence, with labels for this class of model."""
    generator = torch.Generator().manual_seed(0)

    def draw(lengths: Tensor) -> tuple[Tensor, Tensor]:
        mask = torch.arange(int(lengths.max())) < lengths[:, None]
        return torch.randint(3, config.vocab_size, mask.shape, generator=generator), mask

    if head.endswith("ImageClassification"):
        pixels = torch.tensor(config.image_size).expand(2).tolist()
        images = torch.randn(len(lengths), config.num_channels, *pixels, generator=generator)
        return {"pixel_values": images, "labels": torch.arange(len(lengths)) % 2}
    sides = lengths.view(len(lengths), -1).T
    if head.startswith("Whisper"):  # every clip is padded to 30 seconds, and none of it is masked
        shape = len(lengths), config.num_mel_bins, 2 * config.max_source_positions
        features = torch.randn(shape, generator=generator) / 2
        tokens, mask = draw(sides[-1])
        return {"input_features": features, "labels": tokens.where(mask, IGNORED)}
    tokens, mask = draw(sides[0])
    if config.is_encoder_decoder:
        targets, is_real = draw(sides[1])
        labels = targets.where(is_real, IGNORED)
    elif is_causal_lm(head):  # the first half is a prompt
        labels = tokens.where(mask & (mask.cumsum(1) > sides[0][:, None] // 2), IGNORED)
    elif head.endswith("MaskedLM"):
        labels = tokens.where(mask & (torch.rand(mask.shape, generator=generator) < 0.15), IGNORED)
    elif head.endswith("TokenClassification"):
        labels = (tokens % 2).where(mask, IGNORED)
    else:
        labels = tokens[:, 0] % 2
    tokens = tokens.where(mask, config.pad_token_id)
    return {"input_ids": tokens, "attention_mask": mask.long(), "labels": labels}

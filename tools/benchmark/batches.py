"""Batches of random tokens for the BERT steps."""

import torch
from torch import Tensor

Batch = dict[str, Tensor]

# How many of CoLA's 8,551 training sentences (Warstadt, Singh and Bowman) have 0, 1, 2, ... tokens
# under bert-base-cased's tokenizer. Only the lengths bear on a step's time.
_COLA_LENGTHS = (
    0, 0, 0, 0, 5, 111, 292, 621, 905, 1095, 1147, 925, 828, 601, 494, 321, 256, 196, 152, 132, 104,
    79, 60, 67, 39, 38, 20, 21, 15, 7, 3, 5, 4, 4, 0, 0, 0, 1, 1, 0, 1, 0, 0, 0, 0, 0, 0, 1,
)  # fmt: skip


def cola_batches(words: int, size: int) -> list[Batch]:
    """The first 32 batches of a shuffled epoch, each padded to its longest sentence."""
    generator = torch.Generator().manual_seed(0)
    lengths = torch.arange(len(_COLA_LENGTHS)).repeat_interleave(torch.tensor(_COLA_LENGTHS))
    batches = []
    for some in lengths[torch.randperm(len(lengths), generator=generator)].split(size)[:32]:
        mask = (torch.arange(int(some.max())) < some[:, None]).long()
        tokens = torch.randint(1, words, mask.shape, generator=generator) * mask
        batches.append({"input_ids": tokens, "attention_mask": mask, "labels": tokens[:, 0] % 2})
    return batches


def full_batch(words: int, shape: tuple[int, int], masked_lm: bool) -> list[Batch]:
    """One batch with no padding. A masked LM predicts 15% of it."""
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(1, words, shape, generator=generator)
    is_predicted = torch.rand(shape, generator=generator) < 0.15
    labels = tokens.where(is_predicted, -100) if masked_lm else tokens[:, 0] % 2
    return [{"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": labels}]

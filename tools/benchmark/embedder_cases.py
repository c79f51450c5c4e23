"""Whole steps of sentence-transformers' trainer, and ``encode``, stock and with halfstep."""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from halfstep.core.cpu.half_matmul import has_matrix_hardware
from halfstep.models import fuse
from tools.benchmark.case import FLOOR, OURS, Case, Contender, Setup
from tools.benchmark.embedder_works import (
    MINILM,
    PAIRS_A_BATCH,
    STS_LENGTHS,
    Pairs,
    Training,
    random_embedder,
    random_pairs,
)
from tools.benchmark.floor import floor_from, needed_products

_BATCHES = len(STS_LENGTHS)
_ENCODED_PAIRS = 288  # encode sorts by length, so it pads less the more texts it is given
_CPU_ROUNDS = 3


def default_cases(setup: Setup) -> Iterator[Case]:
    """Random weights and words, with the lengths of real pairs."""
    model = MINILM.resized(width=64, inner=128, words=101, layers=2) if setup.quick else MINILM
    embedder, copies = random_embedder(model), 1 if setup.quick else 3
    lengths = [[column[:2] for column in each] for each in STS_LENGTHS]
    pairs = random_pairs(embedder, lengths if setup.quick else STS_LENGTHS * copies)
    return cases(setup, MINILM.name, embedder, pairs)


def cases(setup: Setup, name: str, embedder: Any, pairs: Pairs) -> Iterator[Case]:
    size = min(PAIRS_A_BATCH, len(pairs) // _BATCHES)
    batches = [pairs[index * size : (index + 1) * size] for index in range(_BATCHES)]
    rounds = _CPU_ROUNDS if setup.device.type == "cpu" else None

    def training(dtype: torch.dtype, ours: bool) -> Contender:
        run = Training(embedder, setup.device, dtype, ours)
        first, *others = (functools.partial(run.step, batch) for batch in batches)
        return Contender(
            first, lambda: [run.loss_without_dropout(batches[0])], other_batches=others
        )

    plain = functools.partial(training, torch.float32, False)
    contenders: dict[str, Callable[[], Contender]] = {
        **dict.fromkeys(OURS, functools.partial(training, setup.dtype, True)),
        "eager": plain,
        FLOOR: lambda: _floor(embedder, batches, setup),
    }
    # With no instructions for it, bf16 is many times as slow as fp32. On a CPU, stock has no fp16.
    is_bf16 = setup.dtype is torch.bfloat16
    if setup.device.type == "cuda" or (is_bf16 and has_matrix_hardware(setup.dtype)):
        contenders["autocast"] = functools.partial(training, setup.dtype, False)
    yield Case(f"step of {name}", f"{size} pairs", contenders, plain, rounds=rounds)

    texts = [text for pair in pairs[:_ENCODED_PAIRS] for text in pair]

    def encoding(change: Callable[[Any], Any] = lambda model: model) -> Contender:
        model = change(copy.deepcopy(embedder).to(setup.device))
        encode = functools.partial(model.encode, texts, convert_to_tensor=True)
        return Contender(encode, lambda: [encode()])

    contenders = {**dict.fromkeys(OURS, lambda: encoding(fuse)), "eager": encoding}
    yield Case(
        f"encode of {name}", f"{len(texts)} texts, fp32", contenders, encoding, rounds=rounds
    )


def _floor(embedder: Any, batches: list[Pairs], setup: Setup) -> Contender:
    """Both columns go through each product together. The encoder's pooler is not needed."""
    tokens = [embedder.preprocess([text for pair in each for text in pair]) for each in batches]
    probe = {name: tokens[0][name] for name in ("input_ids", "attention_mask")}
    products = needed_products(embedder.transformers_model, probe)
    counts = [dict.fromkeys(("real", "read"), int(t["attention_mask"].sum())) for t in tokens]
    return floor_from([each for each in products if each.rows != "sequences"], counts, setup)

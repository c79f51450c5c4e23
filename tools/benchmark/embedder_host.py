"""The host's time in a step of sentence-transformers' trainer on the CUDA path, as in host_step.py.

Tokenizing is left out. Both contenders run bf16, since on a CPU the stock trainer has no fp16.
"""

import contextlib
import functools
from typing import Any

import torch
import torch._dynamo  # each optimizer imports it, and it would refuse the stubs

from tools.benchmark.case import Row
from tools.benchmark.embedder_works import (
    MINILM,
    STS_LENGTHS,
    Training,
    random_embedder,
    random_pairs,
)
from tools.benchmark.host_timing import Contender, compare, on_gpu, warmed_up

_SMALL_LENGTHS = (3, 2), (2, 3)  # of each column


def _contender(embedder: Any, ours: bool) -> Contender:
    rows, width = len(STS_LENGTHS[0][0]), max(map(max, STS_LENGTHS[0]))
    shapes = {(2, 3): (rows, width), (4, 3): (2 * rows, width)}  # a column, and both together
    context = on_gpu(90, shapes) if ours else contextlib.nullcontext
    run = Training(embedder, torch.device("cpu"), torch.bfloat16, ours)
    batch = run.tokenize(random_pairs(embedder, [_SMALL_LENGTHS]))
    # The trainer's step does its own backward, so the table's "Forward" holds both.
    return Contender(context, lambda: run.forward_and_backward(batch), lambda _: None, run.update)


def contenders() -> contextlib.AbstractContextManager[dict[str, Contender]]:
    embedder = random_embedder(MINILM.resized(width=8, inner=8, words=8, positions=4))
    names = {f"{MINILM.name}, stock trainer": False, f"{MINILM.name}, halfstep": True}
    return warmed_up({n: functools.partial(_contender, embedder, o) for n, o in names.items()})


def measure(rounds: int) -> list[Row]:
    with contenders() as made:
        return compare(made, rounds)

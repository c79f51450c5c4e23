"""Measures halfstep against its peers, for tools/benchmark.py and the GPU check."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from tools.benchmarking import ops, steps
from tools.benchmarking.case import OURS, Case, Setup
from tools.benchmarking.measure import measure

__all__ = ["bandwidth_rows", "bert_rows"]

Row = dict[str, Any]


def bandwidth_rows(device: torch.device, quick: bool) -> Iterator[Row]:
    """Each kernel alone on large inputs, against a copy and against eager PyTorch."""
    setup = Setup(device, torch.float16, quick, rounds=2 if quick else 7, only=("native", "eager"))
    return _rows([*steps.kernel_cases(setup), *ops.one_way_cases(setup)], setup)


def bert_rows(device: torch.device, quick: bool) -> Iterator[Row]:
    """Whole steps against the eager peers; then again with a peer that compiles for minutes."""
    from tools.benchmarking import bert  # it needs transformers

    setup = Setup(device, torch.float16, quick, rounds=2 if quick else 7)
    cases = list(bert.cases(setup))
    yield from _rows(cases, setup._replace(only=(*OURS, "eager", "autocast")))
    compiled = "compiled autocast" if device.type == "cuda" else "compiled"
    yield from _rows(cases[:1], setup._replace(only=("native", compiled)))


def _rows(cases: Iterable[Case], setup: Setup) -> Iterator[Row]:
    for case in cases:
        try:
            yield measure(case, setup)
        except Exception as error:  # the other cases' figures are still wanted
            yield {"name": case.name, "size": case.size, "error": repr(error)}

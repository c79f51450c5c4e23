"""Measures halfstep against its peers: eager and compiled PyTorch, Liger and Apex.

``__main__.py`` has the command line. The functions here give the GPU check its figures.
"""

from collections.abc import Iterable, Iterator

import torch

from tools.benchmark import ops, steps
from tools.benchmark.case import NORMS_ONLY, OURS, Case, Row, Setup
from tools.benchmark.runner import run_case

__all__ = ["bandwidth_rows", "bert_rows"]


def bandwidth_rows(device: torch.device, quick: bool) -> Iterator[Row]:
    """Each kernel alone on large inputs, against a copy and against eager PyTorch."""
    setup = Setup(device, torch.float16, quick, rounds=2 if quick else 7, only=("native", "eager"))
    return _rows([*steps.kernel_cases(setup), *ops.one_way_cases(setup)], setup)


def bert_rows(device: torch.device, quick: bool) -> Iterator[Row]:
    """Whole BERT steps. The compiled peer comes last, because it takes minutes to compile."""
    from tools.benchmark import bert  # it needs transformers

    setup = Setup(device, torch.float16, quick, rounds=2 if quick else 7)
    cases = list(bert.cases(setup))
    yield from _rows(cases, setup._replace(only=(*OURS, NORMS_ONLY, "eager", "autocast")))
    compiled = "compiled autocast" if device.type == "cuda" else "compiled"
    yield from _rows(cases[:1], setup._replace(only=("native", compiled)))


def _rows(cases: Iterable[Case], setup: Setup) -> Iterator[Row]:
    for case in cases:
        try:
            yield run_case(case, setup)
        except Exception as error:  # the other cases' figures are still wanted
            yield {"name": case.name, "size": case.size, "error": repr(error)}

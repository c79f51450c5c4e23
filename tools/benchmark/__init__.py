"""Measures halfstep against its peers: eager and compiled PyTorch, Liger and Apex.

``__main__.py`` has the command line. The functions here give the GPU check its figures.
"""

from collections.abc import Iterable, Iterator

import torch

from tools.benchmark import ops, steps
from tools.benchmark.case import Case, Row, Setup
from tools.benchmark.runner import add_growth, run_case

__all__ = [
    "bandwidth_rows",
    "compiled_step_rows",
    "embedder_rows",
    "fairseq_rows",
    "scaling_rows",
    "step_rows",
]


def bandwidth_rows(device: torch.device, quick: bool) -> Iterator[Row]:
    """Each kernel alone on large inputs, against a copy and against eager PyTorch."""
    setup = Setup(device, torch.float16, quick, rounds=2 if quick else 7, only=("native", "eager"))
    return _rows([*steps.kernel_cases(setup), *ops.one_way_cases(setup)], setup)


def step_rows(device: torch.device, quick: bool) -> Iterator[Row]:
    """Whole steps, against fp32, autocast and the product floor."""
    from tools.benchmark import whole_steps  # it needs transformers

    setup = Setup(device, torch.float16, quick, rounds=1 if quick else 3)
    return _rows(whole_steps.cases(setup), setup)


def scaling_rows(device: torch.device, quick: bool) -> Iterator[Row]:
    """How a fused layer's time and memory grow with the batch and with the length."""
    from tools.benchmark import whole_steps

    setup = Setup(device, torch.float16, quick, rounds=1 if quick else 5, only=("native",))
    return _rows(whole_steps.scaling_cases(setup), setup)


def compiled_step_rows(device: torch.device, quick: bool) -> Iterator[Row]:
    """The first whole step against a compiled one, which takes minutes to compile."""
    from tools.benchmark import whole_steps

    compiled = "compiled autocast" if device.type == "cuda" else "compiled"
    setup = Setup(device, torch.float16, quick, 1 if quick else 3, only=("native", compiled))
    return _rows([next(whole_steps.cases(setup))], setup)


def embedder_rows(device: torch.device, quick: bool) -> Iterator[Row]:
    """Whole steps of sentence-transformers' trainer, and ``encode``, against the stock ones."""
    from tools.benchmark import embedder_cases

    setup = Setup(device, torch.float16, quick, rounds=1 if quick else 3)
    return _rows(embedder_cases.default_cases(setup), setup)


def fairseq_rows(device: torch.device, quick: bool) -> Iterator[Row]:
    """Whole steps of fairseq's Trainer, against plain fairseq and the product floor."""
    from tools.benchmark import fairseq_trainers, fairseq_works

    fairseq_works.import_plain_fairseq()
    return fairseq_trainers.rows(Setup(device, torch.float16, quick, rounds=1 if quick else 5))


def _rows(cases: Iterable[Case], setup: Setup) -> Iterator[Row]:
    measured: list[Row] = []
    for case in cases:
        try:
            add_growth(row := run_case(case, setup), measured)
            measured.append(row)
            yield row
        except Exception as error:  # the other cases' figures are still wanted
            yield {"name": case.name, "size": case.size, "error": repr(error)}

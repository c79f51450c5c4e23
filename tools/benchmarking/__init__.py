"""Measures halfstep against its peers, for tools/benchmark.py and the GPU check."""

from typing import Any

import torch

from tools.benchmarking import ops, steps
from tools.benchmarking.case import Setup
from tools.benchmarking.measure import measure

__all__ = ["bandwidth_report"]


def bandwidth_report(device: torch.device, quick: bool) -> list[dict[str, Any]]:
    """Each kernel alone on large inputs, against a copy and against eager PyTorch."""
    setup = Setup(device, torch.float16, quick, rounds=2 if quick else 7, only=("native", "eager"))
    rows = []
    for case in [*ops.one_way_cases(setup), *steps.kernel_cases(setup)]:
        try:
            rows.append(measure(case, setup))
        except Exception as error:  # the other kernels' figures are still wanted
            rows.append({"name": case.name, "size": case.size, "error": repr(error)})
    return rows

"""The host's time in fairseq's ``train_step`` on the CUDA path, by the method of host_step.py.

Both contenders run ``--fp16`` with flat masters, as fairseq does on a GPU by default.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import torch._dynamo  # each optimizer imports it, and it would refuse the stubs
import torch.nn.functional as F

from tools.benchmark.case import Row
from tools.benchmark.fairseq_works import Recipe, Work
from tools.benchmark.host_timing import Contender, compare, on_gpu, warmed_up

_SMALL_SHAPES = (2, 3), (2, 2)  # of the source and the target


@contextlib.contextmanager
def _as_plain() -> Iterator[None]:
    """torch's multi-head attention passes by position what the stub of SDPA takes by name."""
    stub = F.scaled_dot_product_attention

    def attention(query: Any, key: Any, value: Any, mask: Any, p: float, is_causal: bool) -> Any:
        return stub(query, key, value, mask, is_causal=is_causal)

    with mock.patch.object(F, "scaled_dot_product_attention", attention):
        yield


def _contender(recipe: Recipe, is_fused: bool) -> Contender:
    work, trainer = recipe.work, recipe.trainer(torch.float16, is_fused, flattens=True)
    sample, real = recipe.sample([3, 2], [2, 1]), (work.sentences[0], work.length + work.spread)
    context = on_gpu(90, dict.fromkeys(_SMALL_SHAPES, real)) if is_fused else _as_plain

    def step() -> Any:
        if trainer.train_step([sample]) is None:
            raise RuntimeError("fairseq skipped a step, so its time means nothing")

    return Contender(context, step, lambda _: None, lambda: None)


@contextlib.contextmanager
def contenders(work: Work) -> Iterator[dict[str, Contender]]:
    """Plain fairseq and then ours, warmed up."""
    from halfstep.integrations.fairseq import _optimizer

    def finite_norms(*arguments: Any) -> Any:
        """No kernel writes them, and fairseq would skip a step whose norm is not finite."""
        norms = scaled_norms(*arguments)
        norms.values.zero_()
        return norms

    recipe, scaled_norms = (
        Recipe(work, torch.device("cpu"), width=8),
        vars(_optimizer)["scaled_norms"],
    )
    names = {"fairseq": False, "halfstep": True}
    with (
        mock.patch.object(_optimizer, "scaled_norms", finite_norms),
        mock.patch.object(torch.cuda, "current_device", lambda: None),  # the index of a CPU
        mock.patch.object(torch.cuda, "manual_seed_all", lambda seed: None),  # slow with no GPU
        warmed_up({n: functools.partial(_contender, recipe, f) for n, f in names.items()}) as made,
    ):
        yield made


def measure(work: Work, rounds: int) -> list[Row]:
    keys = ("name", "host_ms", "over_stock", "calls", "launches", "own_launches", "products")
    with contenders(work) as made:
        return [{"work": work.arch} | {k: row[k] for k in keys} for row in compare(made, rounds)]


def table(rows: list[Row]) -> str:
    head = "| Work | Contender | Host ms | Over stock | Calls | Launches (ours) | Products |"
    line = (
        "| {work} | {name} | {host_ms:.2f} | {over_stock:.2f}x | {calls:,} "
        "| {launches:,} ({own_launches}) | {products} |"
    )
    return "\n".join([head, "|---|---|--:|--:|--:|--:|--:|", *(line.format(**r) for r in rows)])

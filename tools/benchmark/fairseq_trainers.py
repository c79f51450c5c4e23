"""Whole steps of fairseq's Trainer, plain and with halfstep, beside the product floor."""

import contextlib
import gc
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

import halfstep
from halfstep.core.cpu.half_matmul import has_matrix_hardware
from tools.benchmark.case import FLOOR, OURS, Row, Setup
from tools.benchmark.fairseq_works import WORKS, Recipe, Sample, Work
from tools.benchmark.floor import ProductsInFp32, floor_from
from tools.benchmark.runner import WrongResultError, memory_of

PLAIN = "fairseq"
_NAMES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
_ROUNDS = {"cpu": 5, "cuda": 15}
_QUICK_WIDTH = 64


class Entrant(NamedTuple):
    """A Trainer on one backend. Our two backends share their Trainer, to save memory."""

    kind: str  # PLAIN, or a key of OURS
    dtype: torch.dtype
    trainer: Any

    @property
    def name(self) -> str:
        return f"{self.kind}, {_NAMES[self.dtype]}"

    @property
    def is_too_slow(self) -> bool:
        """With no instructions for its dtype, plain fairseq takes many times as long as in fp32."""
        is_narrow = self.kind == PLAIN and self.dtype is not torch.float32
        return is_narrow and not self.trainer.cuda and not has_matrix_hardware(self.dtype)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        previous = halfstep.set_backend(OURS.get(self.kind, "torch"))
        try:
            with ProductsInFp32() if self.is_too_slow else contextlib.nullcontext():  # type: ignore[no-untyped-call]
                yield
        finally:
            halfstep.set_backend(previous)

    def loss(self, sample: Sample) -> Any:
        on_device, _ = self.trainer._prepare_sample(sample)
        return self.trainer.criterion(self.trainer.model.train(), on_device)[0]

    def step(self, sample: Sample) -> None:
        with self.running():
            if self.trainer.train_step([sample]) is None:
                raise WrongResultError(f"{self.name} skipped a step")


def rows(setup: Setup, works: tuple[Work, ...] = WORKS) -> Iterator[Row]:
    for work in works:
        gc.collect()
        yield _measure(work, setup)


def _measure(work: Work, setup: Setup) -> Row:
    recipe = Recipe(work, setup.device, *((_QUICK_WIDTH, 1) if setup.quick else ()))
    count, length = setup.pick(3, *work.sentences), 6 if setup.quick else work.length
    lengths = length + torch.randint(-work.spread, work.spread + 1, (2, count))
    sample = recipe.sample(*lengths.tolist())
    falling = torch.linspace(length, 1, count).round().long()
    padded = recipe.sample(falling.tolist(), falling[torch.randperm(count)].tolist())

    entrants = []
    for dtype in (torch.float32, setup.dtype):
        plain, fused = recipe.trainer(dtype, is_fused=False), recipe.trainer(dtype, is_fused=True)
        entrants += [Entrant(PLAIN, dtype, plain), *(Entrant(kind, dtype, fused) for kind in OURS)]
    entries: dict[str, Row] = {each.name: {} for each in entrants}
    _check(entrants, sample, entries)
    _weigh(entrants, {"activations": sample, "padded_activations": padded}, entries, setup.device)

    runs: dict[str, Callable[[], object]] = {
        each.name: lambda each=each: each.step(sample)  # type: ignore[misc]
        for each in entrants
        if not each.is_too_slow
    }
    del entrants, plain  # one that is only weighed gives its memory back
    with Entrant("native", setup.dtype, fused).running():
        runs[FLOOR] = floor_from(recipe.products(), [recipe.count_rows(sample)], setup).run
    times = _time_in_turns(runs, setup)
    medians = {name: statistics.median(each) for name, each in times.items()}
    peer = min((name for name in medians if name.startswith(PLAIN)), key=medians.__getitem__)
    for name, median in medians.items():
        entry = entries.setdefault(name, {})
        entry |= {"median_ms": median, "min_ms": min(times[name]), "max_ms": max(times[name])}
        entry |= {"speedup": medians[peer] / median, "over_floor": median / medians[FLOOR]}
    size = f"{count} x {length}"
    return {"name": work.arch, "size": size, "fastest_peer": peer, "contenders": entries}


def _check(entrants: list[Entrant], sample: Sample, entries: dict[str, Row]) -> None:
    """With dropout off, our loss and gradients must be those of plain fairseq in fp32."""
    expected_loss, expected = _loss_and_gradients(entrants[0], sample)
    for each in (each for each in entrants if each.kind != PLAIN):
        loss, grads = _loss_and_gradients(each, sample)
        error = _norm([ours - theirs for ours, theirs in zip(grads, expected, strict=True)])
        errors = {
            "loss_error": abs(loss / expected_loss - 1),
            "gradient_error": error / _norm(expected),
        }
        entries[each.name] |= errors
        eps = torch.finfo(each.dtype).eps
        # A rounding may flip a ReLU, which changes that unit's whole gradient.
        limits = max(1e-5, 2 * eps), max(2e-3, 2 * eps**0.5)
        if not all(value <= limit for value, limit in zip(errors.values(), limits, strict=True)):
            raise WrongResultError(f"{each.name} differs from plain fairseq in fp32: {errors}")


def _loss_and_gradients(entrant: Entrant, sample: Sample) -> tuple[float, list[Tensor]]:
    model = entrant.trainer.model
    rates = {module: module.p for module in model.modules() if "Dropout" in type(module).__name__}
    for module in rates:
        module.p = 0.0
    with entrant.running():
        (loss := entrant.loss(sample)).backward()
    for module, rate in rates.items():
        module.p = rate
    grads = [param.grad for param in model.parameters()]
    model.zero_grad()
    return loss.item(), grads


def _norm(tensors: list[Tensor]) -> float:
    return torch.stack([each.float().norm() for each in tensors]).norm().item()  # type: ignore[no-any-return]


def _weigh(
    entrants: list[Entrant],
    samples: dict[str, Sample],
    entries: dict[str, Row],
    device: torch.device,
) -> None:
    """What a forward keeps for backward, also as a share of plain fairseq's in the same dtype."""
    for key, sample in samples.items():
        kept = {}
        for each in entrants:
            with each.running():
                memory = memory_of(lambda: each.loss(sample), device)  # noqa: B023
            kept[each.kind, each.dtype] = memory.kept
            entries[each.name][f"{key}_mb"] = memory.kept / 1e6
            entries[each.name][f"{key}_share"] = memory.kept / kept[PLAIN, each.dtype]


def _time_in_turns(runs: dict[str, Callable[[], object]], setup: Setup) -> dict[str, list[float]]:
    """Milliseconds. The first round is left out: it compiles, and allocates Adam's state."""
    synchronize: Any = torch.cuda.synchronize if setup.device.type == "cuda" else lambda: None
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(1 + (setup.rounds or _ROUNDS[setup.device.type])):
        for name, run in runs.items():
            synchronize()
            start = time.perf_counter()
            run()
            synchronize()
            times[name].append(1e3 * (time.perf_counter() - start))
    return {name: each[1:] for name, each in times.items()}

"""Runs one case: checks each contender's results, and measures its peak memory and its time."""

import contextlib
import ctypes
import gc
import os
import platform
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import halfstep
from tools.benchmark.case import (
    AT_O2,
    FLOOR,
    FULL_STATE,
    NORMS_ONLY,
    OURS,
    Case,
    Contender,
    Row,
    Setup,
)

_LEAST_SAMPLE_SECONDS = 0.05
_ROUNDS = 15
_SECONDS_PER_CASE = 40  # past this, a case stops once it has _LEAST_ROUNDS
_LEAST_ROUNDS = 5
_COPY = "copy"
_GROWING = {"time": "median_ms", "peak": "peak_mb", "activations": "activations_mb"}

Run = Callable[[], object]
Samples = dict[str, list[list[float]]]  # seconds a call, by contender, batch and round


class WrongResultError(AssertionError):
    """halfstep disagrees with the reference, so its speed means nothing."""


def run_case(case: Case, setup: Setup) -> Row:
    """Return the case's row of the report."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":  # told to keep freed memory, it would hold every case's
        ctypes.CDLL(None).malloc_trim(0)
    if any(name.startswith("compiled") for name in setup.only or case.contenders):
        torch.compiler.reset()  # or a new size would be compiled for dynamic shapes
    expected = _results(case.reference()) if case.reference else None
    entries: dict[str, dict[str, Any]] = {}
    runs: dict[str, list[Run]] = {}
    for name, build in case.contenders.items():
        if setup.only and name not in setup.only:
            continue
        try:
            with _mode(name):
                contender = build()
                entries[name] = _check_and_weigh(contender, expected, setup)
        except Exception as error:
            if name in OURS:
                raise
            entries[name] = {"error": f"{type(error).__name__}: {error}"[:300]}
            continue
        if name in OURS and entries[name].get("agrees") is False:
            raise WrongResultError(f"{case.name}, {case.size}: {name} differs from the reference")
        if not contender.too_slow:
            runs[name] = [contender.run, *contender.other_batches]
        del contender  # one that is only weighed gives its memory back now

    row: Row = {"name": case.name, "size": case.size, "contenders": entries}
    if case.tokens:
        row["tokens"] = case.tokens
    if case.timed:
        if case.least_bytes:
            runs[_COPY] = [_copier(case.least_bytes, setup.device)]
        _summarise(row, case.least_bytes, _time_interleaved(runs, setup, case))
    return row


def add_growth(row: Row, earlier: Iterable[Row]) -> None:
    """Add how many times its tokens, time and memory are those of the first row of its name."""
    first = next((other for other in earlier if other["name"] == row["name"]), None)
    if first is not None and "tokens" in row and "tokens" in first:
        for name, entry in row["contenders"].items():
            start = first["contenders"][name]
            entry["growth"] = {"tokens": row["tokens"] / first["tokens"]}
            entry["growth"] |= {word: entry[key] / start[key] for word, key in _GROWING.items()}


def _results(contender: Contender) -> Sequence[Tensor] | None:
    return contender.results() if contender.results else None


def _check_and_weigh(
    contender: Contender, expected: Sequence[Tensor] | None, setup: Setup
) -> dict[str, Any]:
    """Check the results and measure memory. That also runs each batch once before it is timed."""
    entry: dict[str, Any] = {}
    results = None if contender.too_slow else _results(contender)
    if expected is not None and results is not None:
        pairs = zip(results, expected, strict=True)
        entry["agrees"] = all(_agrees(actual, wanted, setup.dtype) for actual, wanted in pairs)
    del results
    if not contender.too_slow:
        entry |= _weigh_run(contender, setup.device)
    if contender.forward:
        entry["activations_mb"] = memory_of(contender.forward, setup.device).kept / 1e6
    return entry


def _weigh_run(contender: Contender, device: torch.device) -> dict[str, float]:
    entry = {}
    for run in contender.other_batches or ([contender.run] if contender.forward else []):
        run()  # a step allocates the optimizer's state, which is no part of a later one's peak
    if contender.bytes_each:
        entry["bytes_a_parameter"] = contender.bytes_each()
    held = contender.held_bytes() if contender.held_bytes else None
    entry["peak_mb"] = peak_bytes(contender.run, device) / 1e6
    if held is not None:
        entry["whole_peak_mb"] = held / 1e6 + entry["peak_mb"]
    return entry


def _agrees(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    """Each element may be off by a few roundings of itself, plus a few of a typical element."""
    info = torch.finfo(dtype)
    tolerance = max(8 * info.eps, 1e-3)
    floor = tolerance * max(expected.square().mean().sqrt().item(), info.smallest_normal)
    return torch.allclose(actual.float(), expected.float(), rtol=tolerance, atol=floor)


class Memory(NamedTuple):
    """The bytes that torch's allocator holds, above what it held before a run."""

    peak: int
    kept: int  # at the end, while the run's result is alive


def peak_bytes(run: Run, device: torch.device) -> int:
    return memory_of(run, device).peak


def memory_of(run: Run, device: torch.device) -> Memory:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        _result = run()
        peak, held = torch.cuda.max_memory_allocated(device), torch.cuda.memory_allocated(device)
        return Memory(peak - before, held - before)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it logs each start and stop
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        _result = run()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return Memory(peak, held)


def _copier(moved_bytes: int, device: torch.device) -> Run:
    """A plain copy that moves this many bytes: the yardstick for a kernel's bandwidth."""
    source = torch.rand(max(1, min(moved_bytes, 2**31) // 8), device=device)
    target = torch.empty_like(source)
    return lambda: target.copy_(source)


def _time_interleaved(runs: dict[str, list[Run]], setup: Setup, case: Case) -> Samples:
    """Contenders take turns on each batch, so a noisy machine slows them alike."""
    least = 0 if setup.quick else _LEAST_SAMPLE_SECONDS
    calls: dict[str, int] = {}

    def seconds(run: Run, count: int) -> float:
        _synchronize(setup.device)
        start = time.perf_counter()
        for _ in range(count):
            run()
        _synchronize(setup.device)
        return (time.perf_counter() - start) / count

    def sample(name: str, run: Run) -> float:
        if name not in calls:
            once = seconds(run, 1)
            calls[name] = 1 + int(least / once)
            if calls[name] == 1:
                return once
        return seconds(run, calls[name])

    samples: Samples = {name: [[] for _ in batches] for name, batches in runs.items()}
    deadline = time.perf_counter() + _SECONDS_PER_CASE
    for done in range(setup.rounds or case.rounds or _ROUNDS):
        if done >= _LEAST_ROUNDS and time.perf_counter() > deadline:
            break
        for batch, turns in enumerate(zip(*runs.values(), strict=True)):
            for name, run in zip(runs, turns, strict=True):
                with _mode(name):
                    samples[name][batch].append(sample(name, run))
    return samples


def _summarise(row: Row, least_bytes: int, samples: Samples) -> None:
    def over_rounds(pick: Callable[[list[float]], float], name: str) -> float:
        return statistics.mean(map(pick, samples[name]))  # the mean is over batches

    medians = {name: over_rounds(statistics.median, name) for name in samples}
    if _COPY in samples:
        row["copy_gb_per_s"] = min(least_bytes, 2**31) / medians[_COPY] / 1e9
    peers = {name: time for name, time in medians.items() if name not in (*OURS, _COPY, FLOOR)}
    others = peers.keys() - {NORMS_ONLY, FULL_STATE, AT_O2}
    row["fastest_peer"] = min(others, key=peers.__getitem__, default=None)
    autocasts = row["contenders"].get("autocast", {}).get("activations_mb")
    for name, entry in row["contenders"].items():
        if name not in samples:
            continue
        entry["rounds"] = len(samples[name][0])
        entry |= {"median_ms": medians[name] * 1e3}
        entry |= {"min_ms": over_rounds(min, name) * 1e3, "max_ms": over_rounds(max, name) * 1e3}
        if least_bytes:
            entry["gb_per_s"] = least_bytes / medians[name] / 1e9
            entry["share_of_copy"] = entry["gb_per_s"] / row["copy_gb_per_s"]
        if name in OURS:
            entry["speedup"] = {peer: time / medians[name] for peer, time in peers.items()}
            if autocasts:
                entry["share_of_autocast"] = entry["activations_mb"] / autocasts
        if FLOOR in samples and name != FLOOR:
            entry["over_floor"] = medians[name] / medians[FLOOR]


@contextlib.contextmanager
def _mode(contender: str) -> Iterator[None]:
    modes = OURS | dict.fromkeys((NORMS_ONLY, FULL_STATE, AT_O2, FLOOR), "native")
    previous = halfstep.set_backend(modes.get(contender, "torch"))
    try:
        yield
    finally:
        halfstep.set_backend(previous)


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)

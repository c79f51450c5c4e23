"""Runs one case: checks each contender's results, and measures its peak memory and its time."""

import contextlib
import gc
import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

import halfstep
from tools.benchmark.case import AT_O2, FULL_STATE, NORMS_ONLY, OURS, Case, Contender, Row, Setup

_LEAST_SAMPLE_SECONDS = 0.05
_SECONDS_PER_CASE = 40  # past this, a case stops once it has _LEAST_ROUNDS
_LEAST_ROUNDS = 5
_COPY = "copy"


class WrongResultError(AssertionError):
    """halfstep disagrees with the reference, so its speed means nothing."""


def run_case(case: Case, setup: Setup) -> Row:
    """Return the case's row of the report."""
    gc.collect()
    setup = setup._replace(dtype=case.dtype or setup.dtype)
    if any(name.startswith("compiled") for name in setup.only or case.contenders):
        torch.compiler.reset()  # or a new size would be compiled for dynamic shapes
    expected = case.reference().results() if case.reference else None
    entries: dict[str, dict[str, Any]] = {}
    runs: dict[str, Callable[[], object]] = {}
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
        runs[name] = contender.run

    row: Row = {"name": case.name, "size": case.size, "contenders": entries}
    if case.timed:
        if case.least_bytes:
            runs[_COPY] = _copier(case.least_bytes, setup.device)
        _summarise(row, case.least_bytes, _time_interleaved(runs, setup, case))
    return row


def _check_and_weigh(
    contender: Contender, expected: Sequence[Tensor] | None, setup: Setup
) -> dict[str, Any]:
    results = contender.results()
    entry: dict[str, Any] = {}
    if expected is not None:
        pairs = zip(results, expected, strict=True)
        entry["agrees"] = all(_agrees(actual, wanted, setup.dtype) for actual, wanted in pairs)
    del results
    if contender.bytes_each:
        entry["bytes_a_parameter"] = contender.bytes_each()
    held = contender.held_bytes() if contender.held_bytes else None
    entry["peak_mb"] = peak_bytes(contender.run, setup.device) / 1e6
    if held is not None:
        entry["whole_peak_mb"] = held / 1e6 + entry["peak_mb"]
    return entry


def _agrees(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    """Each element may be off by a few roundings of itself, plus a few of a typical element."""
    info = torch.finfo(dtype)
    tolerance = max(8 * info.eps, 1e-3)
    floor = tolerance * max(expected.square().mean().sqrt().item(), info.smallest_normal)
    return torch.allclose(actual.float(), expected.float(), rtol=tolerance, atol=floor)


def peak_bytes(run: Callable[[], object], device: torch.device) -> int:
    """The most that torch's allocator holds during a run, above what it held before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        run()
        return torch.cuda.max_memory_allocated(device) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it logs each start and stop
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        run()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


def _copier(moved_bytes: int, device: torch.device) -> Callable[[], object]:
    """A plain copy that moves this many bytes: the yardstick for a kernel's bandwidth."""
    source = torch.rand(max(1, min(moved_bytes, 2**31) // 8), device=device)
    target = torch.empty_like(source)
    return lambda: target.copy_(source)


def _time_interleaved(
    runs: dict[str, Callable[[], object]], setup: Setup, case: Case
) -> dict[str, list[float]]:
    """Seconds per call. Contenders take turns, so a noisy machine slows them alike."""

    def sample(name: str, calls: int) -> float:
        with _mode(name):
            _synchronize(setup.device)
            start = time.perf_counter()
            for _ in range(calls):
                runs[name]()
            _synchronize(setup.device)
            return (time.perf_counter() - start) / calls

    least = 0 if setup.quick else _LEAST_SAMPLE_SECONDS
    calls = {name: 1 + int(least / sample(name, 1)) for name in runs}
    if case.varies:
        calls = dict.fromkeys(runs, max(calls.values()))
    samples: dict[str, list[float]] = {name: [] for name in runs}
    deadline = time.perf_counter() + _SECONDS_PER_CASE
    for done in range(setup.rounds):
        if done >= _LEAST_ROUNDS * (1 + case.varies) and time.perf_counter() > deadline:
            break
        for name in runs:
            samples[name].append(sample(name, calls[name]))
    return samples


def _summarise(row: Row, least_bytes: int, samples: dict[str, list[float]]) -> None:
    medians = {name: statistics.median(times) for name, times in samples.items()}
    if _COPY in samples:
        row["copy_gb_per_s"] = min(least_bytes, 2**31) / medians[_COPY] / 1e9
    peers = {name: time for name, time in medians.items() if name not in (*OURS, _COPY)}
    others = peers.keys() - {NORMS_ONLY, FULL_STATE, AT_O2}
    row["fastest_peer"] = min(others, key=peers.__getitem__, default=None)
    for name, entry in row["contenders"].items():
        if name not in samples:
            continue
        times = samples[name]
        entry["rounds"] = len(times)
        entry |= {"median_ms": medians[name] * 1e3}
        entry |= {"min_ms": min(times) * 1e3, "max_ms": max(times) * 1e3}
        if least_bytes:
            entry["gb_per_s"] = least_bytes / medians[name] / 1e9
            entry["share_of_copy"] = entry["gb_per_s"] / row["copy_gb_per_s"]
        if name in OURS:
            entry["speedup"] = {peer: time / medians[name] for peer, time in peers.items()}


@contextlib.contextmanager
def _mode(contender: str) -> Iterator[None]:
    modes = {**OURS, NORMS_ONLY: "native", FULL_STATE: "native", AT_O2: "native"}
    previous = halfstep.set_backend(modes.get(contender, "torch"))
    try:
        yield
    finally:
        halfstep.set_backend(previous)


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)

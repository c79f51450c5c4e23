"""Times and counts the host's work in a step, for any model that runs under ``host_stubs``."""

import contextlib
import copy
import cProfile
import pstats
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

import halfstep
from halfstep.core import torch_private
from halfstep.models.layers.plan import IGNORED, Reads, plan
from halfstep.models.ops import attention_cuda
from tools.benchmark import host_stubs
from tools.benchmark.case import Row
from tools.benchmark.host_stubs import NullGpu, halfstep_as_on, torch_as_on_a_gpu
from tools.launches import CountingOps, count_launches

Shape = tuple[int, int]  # sequences, and the longest one's length
Context = Callable[[], contextlib.AbstractContextManager[None]]

_PHASES = ("forward", "backward", "step")
_PRODUCTS = ("mm", "addmm", "addmm_", "bmm", "baddbmm_")
_WARM_UP = 3


class Contender(NamedTuple):
    context: Context
    forward: Callable[[], Tensor]
    backward: Callable[[Tensor], object]
    step: Callable[[], object]

    def run(self) -> None:
        self.backward(self.forward())
        self.step()


def half_padded_mask(sequences: int, length: int) -> Tensor:
    lengths = torch.linspace(length, 1, sequences).round()
    return (torch.arange(length) < lengths[:, None]).long()


def on_gpu(capability: int, real_shapes: Mapping[Shape, Shape]) -> Context:
    """A context for our steps, in which each small batch stands for one of its real shape.

    Attention takes the route of the real length, and each plan is made for a real mask.
    """
    gpu, masks = NullGpu(capability), {s: half_padded_mask(*r) for s, r in real_shapes.items()}
    labels = {small: mask.where(mask != 0, IGNORED) for small, mask in masks.items()}
    fitting = [s[1] for s, real in real_shapes.items() if real[1] <= attention_cuda._MOST_KEYS]
    small_plans: dict[Any, Any] = {}
    most_keys = max(fitting, default=0)

    def fits(like: Any) -> bool:
        return bool(like.max_keys <= most_keys)

    def plan_real_batch(mask: Any, reads: Reads, shape: Any, *others: Any, **options: Any) -> Any:
        small: Any = tuple(shape)
        real_mask = None if mask is None else masks[small]
        real_reads = reads if reads.labels is None else reads._replace(labels=labels[small])
        is_counted = torch_private.count_dispatch_modes()  # its ops are the host's, not launches
        with torch_private.disable_dispatch_modes() if is_counted else contextlib.nullcontext():
            plan(real_mask, real_reads, real_shapes.get(small, small), *others, **options)
        if (key := (small, others, *options.values())) not in small_plans:
            small_plans[key] = plan(mask, reads, shape, *others, **options)
        return copy.copy(small_plans[key])  # without what an earlier step has cached in it

    @contextlib.contextmanager
    def context() -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(halfstep_as_on(gpu))
            stack.enter_context(mock.patch.object(attention_cuda, "fits", fits))
            for name, module in [*sys.modules.items()]:
                if name.startswith("halfstep.") and vars(module).get("plan") is plan:
                    stack.enter_context(mock.patch.object(module, "plan", plan_real_batch))
            yield

    return context


@contextlib.contextmanager
def warmed_up(makers: Mapping[str, Callable[[], Contender]]) -> Iterator[dict[str, Contender]]:
    """Makes the contenders, and takes their first steps. They can run only inside this context."""
    with contextlib.ExitStack() as stack:
        stack.callback(halfstep.set_backend, halfstep.set_backend("auto"))
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        stack.enter_context(torch_as_on_a_gpu())
        made = {name: make() for name, make in makers.items()}
        for contender in made.values():
            with contender.context():
                for _ in range(_WARM_UP):
                    contender.run()
        yield made


def count_calls(contender: Contender) -> Counter[tuple[str, str]]:
    """One step's Python and C calls, by the file and function that made them."""
    calls: Counter[tuple[str, str]] = Counter()
    in_stub = 0

    def note(frame: FrameType, event: str, argument: object) -> None:
        nonlocal in_stub
        if not in_stub and event in ("call", "c_call"):
            caller = (frame.f_back if event == "call" else None) or frame
            calls[caller.f_code.co_filename, caller.f_code.co_name] += 1
        if frame.f_code.co_filename == host_stubs.__file__:
            in_stub += (event == "call") - (event == "return")

    with contender.context():
        contender.run()
        previous = sys.getprofile()
        sys.setprofile(note)
        try:
            contender.run()
        finally:
            sys.setprofile(previous)
    return calls


def count_work(contender: Contender) -> Row:
    ops = CountingOps()
    with contender.context(), count_launches() as launches, ops:
        contender.run()
    return {
        "calls": count_calls(contender).total(),
        "launches": launches.total() + ops.counts.total(),
        "own_launches": launches.total(),
        "products": sum(ops.counts[name] for name in _PRODUCTS),
    }


def _time_phases(contender: Contender) -> list[float]:
    clock = time.thread_time
    with contender.context():
        contender.run()  # the patches have emptied Python's caches, and the others the CPU's
        start = clock()
        loss = contender.forward()
        after_forward = clock()
        contender.backward(loss)
        after_backward = clock()
        contender.step()
        del loss
        end = clock()
    return [after_forward - start, after_backward - after_forward, end - after_backward]


def compare(made: Mapping[str, Contender], rounds: int) -> list[Row]:
    """The first contender is stock. They take turns, and figures are medians over the rounds."""
    turns = [[_time_phases(each) for each in made.values()] for _ in range(rounds)]
    rows = []
    for place, (name, contender) in enumerate(made.items()):
        own = [turn[place] for turn in turns]
        row: Row = {"name": name}
        for phase, times in zip(_PHASES, zip(*own, strict=True), strict=True):
            row[f"{phase}_ms"] = 1e3 * statistics.median(times)
        row["host_ms"] = 1e3 * statistics.median(map(sum, own))
        row["over_stock"] = statistics.median(sum(t[place]) / sum(t[0]) for t in turns)
        rows.append(row | count_work(contender))
    return rows


def table(rows: list[Row]) -> str:
    lines = [
        "| Step, host only | Forward | Backward | Step | Host ms | Over stock | Calls "
        "| Launches (ours) | Products |",
        "|---|--:|--:|--:|--:|--:|--:|--:|--:|",
    ]
    line = (
        "| {name} | {forward_ms:.2f} | {backward_ms:.2f} | {step_ms:.2f} | {host_ms:.2f} "
        "| {over_stock:.2f}x | {calls:,} | {launches:,} ({own_launches}) | {products} |"
    )
    lines += (line.format(**row) for row in rows)
    return "\n".join(lines)


def print_profile(contender: Contender, kind: str, steps: int) -> None:
    if kind == "time":
        with contender.context(), cProfile.Profile() as profile:
            for _ in range(steps):
                contender.run()
        print(f"Seconds over {steps} steps. The profiler itself slows each call.")
        pstats.Stats(profile).strip_dirs().sort_stats("cumulative").print_stats(90)
        return
    calls, by_file = count_calls(contender), Counter[str]()
    for (file, _), count in calls.items():
        by_file[file] += count
    for file, total in by_file.most_common():
        callers = [f"{name} {n}" for (own, name), n in calls.most_common() if own == file]
        print(f"{total:6}  {'/'.join(file.split('/')[-3:])}: {', '.join(callers[:6])}")
    print(f"{calls.total():6}  calls, by where they are made")

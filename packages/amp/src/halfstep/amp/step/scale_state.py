"""The loss scale and its counters, which live on the device, and how they are saved."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from halfstep.amp.kernels.norms import BACKENDS
from halfstep.amp.kernels.rules import Rules, check_scale
from halfstep.core.cuda import is_capturing
from halfstep.core.optimizer_state.saved_state import check_keys, check_version, saved_number

__all__ = ["Rules", "ScaleState", "check_scale"]

VERSION = 1


class DivergenceError(RuntimeError):
    """``max_skipped_steps`` steps in a row were skipped, with no lower loss scale left to try.

    The weights and the optimizer are as the last good step left them, and can be saved.
    """

    __module__ = "halfstep.amp"


class _Reading:
    """Brings copies of a counter from a GPU to the host, and never waits for them."""

    def __init__(self, counter: Tensor) -> None:
        self._counter = counter
        with torch.inference_mode(False):
            self._host = torch.zeros((), dtype=counter.dtype, device="cpu", pin_memory=True)
        self._copied = torch.cuda.Event()
        self._steps_since: int | None = None  # a copy began; None if none is on its way

    def after_step(self) -> int | None:
        """If a copy has arrived, the most that the counter can be now."""
        if self._steps_since is None:
            return None
        self._steps_since += 1
        if not self._copied.query():
            return None
        bound, self._steps_since = int(self._host) + self._steps_since, None
        return bound

    def request(self) -> None:
        """Start a copy, unless one is on its way."""
        if self._steps_since is None:
            self._host.copy_(self._counter, non_blocking=True)
            self._copied.record(torch.cuda.current_stream(self._counter.device))
            self._steps_since = 0


class ScaleState:
    """The scale and its counters. They are updated in place, so a CUDA graph can replay that."""

    def __init__(self, initial: float, rules: Rules) -> None:
        self.rules = rules
        self.value = torch.full((), initial, dtype=torch.float32, device="cpu")
        self.good_steps = torch.zeros((), dtype=torch.int32, device="cpu")  # since the last change
        self.stalled_steps = torch.zeros_like(self.good_steps)  # skipped in a row at the floor
        self._reading: _Reading | None = None
        self._most_stalled: float = 0  # an upper bound on `stalled_steps`

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_reading": None}

    def move_to(self, device: torch.device) -> None:
        if self.value.device != device and device.type != "meta":
            self._know_stalled(int(self.stalled_steps))
            # Filling from host numbers, unlike a copy, does not wait for the device.
            with torch.inference_mode(False):
                self.value, self.good_steps, self.stalled_steps = (
                    torch.full((), scalar.item(), dtype=scalar.dtype, device=device)
                    for scalar in (self.value, self.good_steps, self.stalled_steps)
                )

    def change_rules(self, **changes: Any) -> None:
        self.rules = dataclasses.replace(self.rules, **changes)
        # The scale grows only when the count meets the interval, so it must not be past it.
        self.good_steps.clamp_(max=self.rules.growth_interval - 1)

    def update(self, skipped: Tensor, on_kernels: bool = False) -> Tensor:
        """Back off or grow after a step, and return a copy of the new scale.

        ``skipped`` is a bool scalar on the same device. Apex's scale stays on the host in a run on
        a GPU, where it must not need a compiler, so the kernels are used only if asked for.
        """
        value, probe = self.value, functools.partial(_probe_move, self.value.device)
        backend = BACKENDS.choose([value], probe, "move_scale") if on_kernels else "torch"
        counters = self.good_steps, self.stalled_steps
        copy: Tensor = BACKENDS.run(backend, "move_scale", value, *counters, skipped, self.rules)
        if not self.rules.is_static:  # autograd may have saved it, and sees no kernel write
            torch.autograd.graph.increment_version(value)
        return copy

    def has_diverged(self) -> bool:
        """Whether too many steps in a row were skipped; if so, counting starts again.

        Ask once after each step. The answer never depends on timing, so all ranks get it on the
        same step. The host waits for a GPU only if the count could have reached the limit.
        """
        limit = self.rules.max_skipped_steps
        if limit is None or (self.value.is_cuda and self._bound_stalled(limit) < limit):
            return False
        stalled = int(self.stalled_steps)
        if stalled >= limit:
            self.stalled_steps.zero_()
        self._know_stalled(stalled if stalled < limit else 0)
        return stalled >= limit

    def is_capturing(self) -> bool:
        """Whether this step is being recorded into a CUDA graph, and not run."""
        return self.value.is_cuda and is_capturing(self.value.device)

    def _bound_stalled(self, limit: int) -> float:
        """The latest count to reach the host, as if every step since had been skipped."""
        self._most_stalled += 1
        if self._reading is None:
            self._reading = _Reading(self.stalled_steps)
        elif (bound := self._reading.after_step()) is not None:
            self._most_stalled = bound
        if self._most_stalled >= limit // 2:  # so most steps make no copy
            self._reading.request()
        return self._most_stalled

    def _know_stalled(self, count: int) -> None:
        self._most_stalled, self._reading = count, None

    def state_dict(self) -> dict[str, Any]:
        return {
            "version": VERSION,
            "scale": self.value.item(),
            "_growth_tracker": self.good_steps.item(),  # GradScaler's name
            "stalled_steps": self.stalled_steps.item(),
            **dataclasses.asdict(self.rules),
        }

    def read(self, saved: Mapping[str, Any]) -> "ScaleState":
        """Check a state of ours or of GradScaler's, and return it as a new ScaleState."""
        name = "the loss scaler's state"
        shared = ("growth_factor", "backoff_factor", "growth_interval")
        check_keys(name, saved, ())
        check_version(name, saved.get("version", VERSION), VERSION)
        check_keys(name, saved, ("scale", "_growth_tracker", *shared))
        scale = saved["scale"]
        check_scale("the saved scale", scale)
        if "version" in saved:
            fields = [field.name for field in dataclasses.fields(Rules)]
            check_keys(name, saved, ("stalled_steps", *fields))
            rules = Rules(**{key: saved[key] for key in fields})
            rules.check_allows("the saved scale", scale)
        else:  # GradScaler has no limits
            rules = dataclasses.replace(self.rules, **{key: saved[key] for key in shared})
            scale = min(max(scale, rules.min_scale), rules.max_scale)
        good, stalled = (
            int(saved_number(f"the saved {key}", saved.get(key, 0)))
            for key in ("_growth_tracker", "stalled_steps")
        )
        loaded = ScaleState(scale, rules)
        loaded.good_steps.fill_(min(good, rules.growth_interval - 1))
        loaded.stalled_steps.fill_(stalled)
        return loaded

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.assign(self.read(saved))

    def resume(self, loaded: "ScaleState", keep_limits: bool) -> None:
        """A static scale follows from a run's dtype and arguments. If those differ, keep ours."""
        if loaded.rules == self.rules or not (loaded.rules.is_static or self.rules.is_static):
            self.assign(loaded, keep_limits)

    def assign(self, loaded: "ScaleState", keep_limits: bool = False) -> None:
        """Take over a loaded state. ``keep_limits`` lets a diverged run resume with new limits."""
        limits = ("min_scale", "max_scale", "max_skipped_steps") if keep_limits else ()
        kept = {name: getattr(self.rules, name) for name in limits}
        self.rules = dataclasses.replace(loaded.rules, **kept)
        self.value.fill_(loaded.value.item()).clamp_(self.rules.min_scale, self.rules.max_scale)
        self.good_steps.fill_(loaded.good_steps.item())
        self.stalled_steps.fill_(loaded.stalled_steps.item())
        self._know_stalled(int(loaded.stalled_steps))


def _probe_move(device: torch.device, backend: Any) -> list[Tensor]:
    """For the first-use check: growth to the ceiling, then skips down to the floor and at it."""
    rules = Rules(4.0, 0.25, 2, 2.0, 8.0, None)
    results: list[Tensor] = []
    scale = torch.full((), 4.0, dtype=torch.float32, device=device)
    counters = [torch.zeros((), dtype=torch.int32, device=device) for _ in range(2)]
    for skips in (False, False, True, True, False):
        skipped = torch.full((), skips, dtype=torch.bool, device=device)
        results += (
            backend.move_scale(scale, *counters, skipped, rules),
            *map(Tensor.clone, counters),
        )
    return results

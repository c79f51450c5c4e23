"""The rules by which the kernels move a loss scale."""

import dataclasses

from halfstep.core.checks import check_number

# Both a scale and its reciprocal must be normal fp32 numbers.
_LOWEST, _HIGHEST = 2.0**-126, 2.0**126


@dataclasses.dataclass(frozen=True)
class Rules:
    """How a scale may move: LossScaler's arguments."""

    growth_factor: float
    backoff_factor: float
    growth_interval: int
    min_scale: float
    max_scale: float
    max_skipped_steps: int | None

    def __post_init__(self) -> None:
        check_number("growth_factor", self.growth_factor, 1, _HIGHEST)
        check_number("backoff_factor", self.backoff_factor, 0, 1)
        if self.backoff_factor in (0, 1):
            raise ValueError(
                f"backoff_factor must be above 0 and below 1, got {self.backoff_factor}"
            )
        _check_count("growth_interval", self.growth_interval)
        if self.max_skipped_steps is not None:
            _check_count("max_skipped_steps", self.max_skipped_steps)
        check_scale("min_scale", self.min_scale)
        check_scale("max_scale", self.max_scale)
        if self.min_scale > self.max_scale:
            raise ValueError(f"min_scale {self.min_scale} is above max_scale {self.max_scale}")

    @property
    def is_static(self) -> bool:
        return self.min_scale == self.max_scale

    @property
    def is_one(self) -> bool:
        return self.min_scale == self.max_scale == 1

    def for_kernels(self) -> tuple[float, ...]:
        """The fields of ScaleRules in ``csrc/amp/scalars.h``."""
        factors = self.growth_factor, self.backoff_factor, self.growth_interval
        return *factors, self.min_scale, self.max_scale, self.is_static

    def check_allows(self, name: str, scale: float) -> None:
        check_scale(name, scale)
        # A scale is kept in fp32, so one at a limit such as 1e-4 may be a rounding beyond it.
        if not self.min_scale * (1 - 2**-23) <= scale <= self.max_scale * (1 + 2**-23):
            raise ValueError(
                f"{name} must lie between min_scale {self.min_scale:g} and "
                f"max_scale {self.max_scale:g}, got {scale:g}"
            )


def check_scale(name: str, scale: float) -> None:
    if not isinstance(scale, (int, float)) or isinstance(scale, bool):
        raise TypeError(f"{name} must be a number, got {type(scale).__name__}")
    if not _LOWEST <= scale <= _HIGHEST:
        raise ValueError(f"{name} must be a positive number that fp32 can hold, got {scale}")


def _check_count(name: str, count: int) -> None:
    if not isinstance(count, int) or not 1 <= count < 2**31:
        raise ValueError(f"{name} must be a whole number from 1 to 2**31 - 1, got {count!r}")

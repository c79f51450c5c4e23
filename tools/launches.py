"""Counts kernel launches, on hardware or on the emulator."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any
from unittest import mock

from halfstep.core._family import Family
from halfstep.core.cuda._gpu import Gpu
from halfstep.core.cuda._kernel import Variant


@contextlib.contextmanager
def count_launches() -> Iterator[Counter[str]]:
    """Count by source file, such as ``normalization/forward.cu``, leaving out first-use checks."""
    counts: Counter[str] = Counter()
    launch, self_check = Gpu.launch, Family._self_check

    def counted_launch(gpu: Gpu, variant: Variant, blocks: int, *args: Any, **kwargs: Any) -> None:
        launch(gpu, variant, blocks, *args, **kwargs)
        if blocks:
            counts[variant.kernel.path] += 1

    def uncounted_self_check(*args: Any) -> str | None:
        before = counts.copy()
        try:
            return self_check(*args)
        finally:
            counts.clear()
            counts.update(before)

    with (
        mock.patch.object(Gpu, "launch", counted_launch),
        mock.patch.object(Family, "_self_check", uncounted_self_check),
    ):
        yield counts

"""Counts kernel launches, on a GPU, on the emulator, or of the SIMD kernels."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any
from unittest import mock

from halfstep.core._family import Family
from halfstep.core.cuda._gpu import Gpu
from halfstep.core.cuda._kernel import Variant
from halfstep.core.simd._library import Library

# Counted under the CUDA kernels' names: on a CPU, one call does the work of both launches.
_ALSO_DOES = {"amp/measure": "amp/finish", "optimizers/adam": "optimizers/advance"}


@contextlib.contextmanager
def count_launches() -> Iterator[Counter[str]]:
    """Count by source file, such as ``normalization/forward.cu``, leaving out first-use checks."""
    counts: Counter[str] = Counter()
    launch, call, self_check = Gpu.launch, Library.call, Family._self_check

    def counted_launch(gpu: Gpu, variant: Variant, blocks: int, *args: Any, **kwargs: Any) -> None:
        launch(gpu, variant, blocks, *args, **kwargs)
        if blocks:
            counts[variant.kernel.path] += 1

    def counted_call(library: Library, kernel: str, *args: object) -> Any:
        result = call(library, kernel, *args)
        name = f"{library.package}/{kernel}"
        counts.update(f"{done}.cpp" for done in (name, _ALSO_DOES.get(name)) if done)
        return result

    def uncounted_self_check(*args: Any) -> str | None:
        before = counts.copy()
        try:
            return self_check(*args)
        finally:
            counts.clear()
            counts.update(before)

    with (
        mock.patch.object(Gpu, "launch", counted_launch),
        mock.patch.object(Library, "call", counted_call),
        mock.patch.object(Family, "_self_check", uncounted_self_check),
    ):
        yield counts

"""What ``fuse`` does to the modules of one class."""

from collections.abc import Callable
from typing import Any, NamedTuple

from halfstep.core.subclass import Override


class Fusion(NamedTuple):
    gain: str  # what the report calls it
    # Gives the class's fused forward. Pickles of whole models refer to it by name, so it never
    # moves. It must give nothing for code that we do not know: a pickle may meet any version.
    override: Override
    # Raises an Obstacle if, as the module stands now, that forward would run the library's own.
    # An encoder's says what becomes of padding.
    check: Callable[[Any], str | None] = lambda module: None

"""What the modules that register ops share."""

import inspect


def note_source(file: str, module: str) -> None:
    """Tell ``inspect`` which module a file holds, before that module registers its ops.

    torch asks where each op is defined. For a file it has not met, ``inspect`` searches every
    loaded module, which would be a fifth of halfstep's import time.
    """
    getattr(inspect, "modulesbyfile", {})[file] = module

"""``halfstep doctor``. It may import all of core, and nothing in core imports it.

Importing torch can crash, so checks that need it run in a subprocess.
"""

from halfstep.core.doctor._apex import check_apex
from halfstep.core.doctor._child import examine_in_child
from halfstep.core.doctor._install import check_install, check_python
from halfstep.core.doctor._report import Finding, guarded

__all__ = ["diagnose"]


def diagnose() -> list[Finding]:
    return [
        *guarded("python", check_python),
        *guarded("halfstep", check_install),
        *guarded("apex", check_apex),
        *guarded("torch", examine_in_child),
    ]

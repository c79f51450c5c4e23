"""What an install should contain, read from the checkout without importing halfstep."""

import re
import runpy

from tools.packaging.link_tree import ROOT

PACKAGES = runpy.run_path(str(ROOT / "packages/core/src/halfstep/_packages.py"))["PACKAGES"]


def with_dependencies(name: str) -> set[str]:
    """This package and the others that installing it brings. Core is left out: all have it."""
    pyproject = (ROOT / "packages" / name / "pyproject.toml").read_text(encoding="utf-8")
    needed = set(re.findall(r"@ \{root:parent:uri\}/(\w+)", pyproject)) - {"core"}
    return {name}.union(*map(with_dependencies, needed))


def has_kernels(name: str) -> bool:
    return (ROOT / "csrc" / name).is_dir()

"""Hatchling, except that `pip install -e .` makes every package in the checkout editable.

The packages are dependencies of the root project, and pip never makes a dependency editable. So
the editable root project drops them, takes over their dependencies, and links to their sources.
"""

import runpy
from pathlib import Path
from typing import Any

from hatchling.build import build_sdist, build_wheel
from hatchling.builders.wheel import WheelBuilder

__all__ = ["build_editable", "build_sdist", "build_wheel"]


def _load(module: str) -> dict[str, Any]:
    """The names in a file beside this one. During a build, `tools` cannot be imported."""
    return runpy.run_path(str(Path(__file__).with_name(f"{module}.py")))


def build_editable(
    wheel_directory: str, config_settings: object = None, metadata_directory: object = None
) -> str:
    root = Path.cwd()
    config = WheelBuilder(str(root)).raw_config
    project = config["project"]
    # Settle the extras here instead of in the hook, so that they can be filtered below.
    project["dynamic"].remove("optional-dependencies")
    written = config["tool"]["hatch"]["metadata"]["hooks"]["custom"]["extras"]
    project["optional-dependencies"] = _load("metadata_hook")["package_extras"]() | written
    for pyproject in root.glob("packages/*/pyproject.toml"):
        member = WheelBuilder(str(pyproject.parent)).raw_config["project"]
        project["dependencies"] += member["dependencies"]
        project.setdefault("scripts", {}).update(member.get("scripts", {}))
    for requirements in [project["dependencies"], *project["optional-dependencies"].values()]:
        requirements[:] = [r for r in requirements if "@ {root" not in r]
    link_tree = _load("link_tree")["link_tree"]
    config["tool"]["hatch"]["build"]["dev-mode-dirs"] = [str(link_tree(root / "build/editable"))]
    builder = WheelBuilder(str(root), config=config)
    return Path(next(builder.build(directory=wheel_directory, versions=["editable"]))).name

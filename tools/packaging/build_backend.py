"""Hatchling, except that `pip install -e .` makes every package in the checkout editable.

Unchanged, it would install frozen copies of the packages: dependencies are never editable.
"""

import runpy
from pathlib import Path

from hatchling.build import build_sdist, build_wheel
from hatchling.builders.wheel import WheelBuilder

__all__ = ["build_editable", "build_sdist", "build_wheel"]


def build_editable(
    wheel_directory: str, config_settings: object = None, metadata_directory: object = None
) -> str:
    root = Path.cwd()
    config = WheelBuilder(str(root)).raw_config
    project = config["project"]
    for pyproject in root.glob("packages/*/pyproject.toml"):
        member = WheelBuilder(str(pyproject.parent)).raw_config["project"]
        project["dependencies"] += member["dependencies"]
        project.setdefault("scripts", {}).update(member.get("scripts", {}))
    for requirements in [project["dependencies"], *project["optional-dependencies"].values()]:
        requirements[:] = [r for r in requirements if "@ {root" not in r]
    link_tree = runpy.run_path(str(Path(__file__).with_name("link_tree.py")))["link_tree"]
    config["tool"]["hatch"]["build"]["dev-mode-dirs"] = [str(link_tree(root / "build/editable"))]
    builder = WheelBuilder(str(root), config=config)
    return Path(next(builder.build(directory=wheel_directory, versions=["editable"]))).name

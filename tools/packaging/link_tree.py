"""Mirrors the installed layout of the packages in symlinks to the checkout."""

import shutil
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def link_tree(tree: Path) -> Path:
    """Make ``tree`` a folder for ``sys.path``. Type checkers cannot follow a split package."""
    shutil.rmtree(tree, ignore_errors=True)
    (tree / "halfstep").mkdir(parents=True)
    for source in [*ROOT.glob("packages/*/src/halfstep/*"), ROOT / "csrc"]:
        if source.name != "__pycache__":
            (tree / "halfstep" / source.name).symlink_to(source)
    for source in ROOT.glob("packages/apex/src/*"):  # apex, and its extensions' top-level names
        if source.name != "__pycache__":
            (tree / source.name).symlink_to(source)
    return tree

"""The one list of packages. The build runs this file alone, so it imports nothing of halfstep."""

import sys
from typing import NamedTuple


class Package(NamedTuple):
    floor: int  # a package imports only from lower floors; core is floor 1, and apex floor 4
    extras: tuple[str, ...]  # each installs the package; messages name the first


PACKAGES = {
    "normalization": Package(floor=2, extras=("norm", "normalization")),
    "amp": Package(floor=2, extras=("amp",)),
    "optimizers": Package(floor=2, extras=("adam", "optimizers")),
    "xentropy": Package(floor=2, extras=("xentropy",)),
}
EXTRAS = {f"halfstep.{name}": package.extras[0] for name, package in PACKAGES.items()}


class _MissingPackageFinder:
    """Names the extra to install. Last on ``sys.meta_path``, it sees only what was not found."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        if name in EXTRAS:
            # No `name=`: with it, `from halfstep import amp` swaps this message for Python's own.
            raise ModuleNotFoundError(
                f"{name} is not installed. Add the '{EXTRAS[name]}' extra: "
                f'run pip install ".[{EXTRAS[name]}]" in the halfstep checkout.'
            )


def explain_missing_packages() -> None:
    if _MissingPackageFinder not in sys.meta_path:
        sys.meta_path.append(_MissingPackageFinder)

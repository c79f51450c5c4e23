"""The one list of packages. The build runs this file alone, so it imports nothing of halfstep."""

from typing import NamedTuple


class Package(NamedTuple):
    floor: int  # a package imports only from lower floors; core is floor 1, and apex floor 4
    extras: tuple[str, ...]  # each installs the package; messages name the first


PACKAGES = {
    "normalization": Package(floor=2, extras=("norm", "normalization")),
    "amp": Package(floor=2, extras=("amp",)),
    "optimizers": Package(floor=2, extras=("adam", "optimizers")),
    "xentropy": Package(floor=2, extras=("xentropy",)),
    "models": Package(floor=3, extras=("models",)),
    "integrations": Package(floor=4, extras=("integrations",)),
}
EXTRAS = {f"halfstep.{name}": package.extras[0] for name, package in PACKAGES.items()}

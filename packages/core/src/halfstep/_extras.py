"""Turns the import of a package that is not installed into an error that names its extra."""

import sys

EXTRAS = {
    "halfstep.normalization": "norm",
    "halfstep.amp": "amp",
    "halfstep.optimizers": "adam",
    "halfstep.xentropy": "xentropy",
}


class _MissingPackageFinder:
    """Stands last on ``sys.meta_path``, so it is asked only for what nothing else found."""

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

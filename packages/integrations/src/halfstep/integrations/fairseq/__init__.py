"""Fused layers, loss and Adam in ``fairseq-train``, with fairseq's results and checkpoints.

Add one option to a training command::

    fairseq-train ... --user-dir "$(python -m halfstep.integrations.fairseq)"

fairseq is imported only by :func:`enable`, so that naming the folder is quick and prints nothing
else.
"""

import warnings
from pathlib import Path

__all__ = ["USER_DIR", "enable"]

# fairseq imports a user's folder under its last name, and so refuses one that is called fairseq.
USER_DIR = str(Path(__file__).with_name("halfstep_user_dir"))

_KNOWN_RELEASES = "0.12."


def enable() -> None:
    """Fuse what each fairseq Trainer of this process trains. Idempotent.

    It also adds ``--optimizer compact_adam``.

    ``--user-dir`` calls this. fairseq takes only one such folder, so if you have your own, call it
    in that folder's ``__init__.py``.
    """
    from fairseq import __version__ as release  # type: ignore[attr-defined]

    if not release.startswith(_KNOWN_RELEASES):
        warnings.warn(
            f"halfstep fuses nothing in fairseq {release}: "
            f"it knows only the code of {_KNOWN_RELEASES}x",
            stacklevel=2,
        )
        return

    from halfstep.integrations.fairseq._trainer import hook_trainer

    hook_trainer()

"""Gives a trainer its full signature, which programs read to learn what a version takes."""

import inspect
from typing import Any


def show_signature(ours: Any, theirs: Any, mixin: Any) -> None:
    """``ours`` takes the arguments of ``theirs``, and the keywords of ``mixin``."""
    added = inspect.signature(mixin.__init__).parameters.values()
    keywords = [each for each in added if each.kind is each.KEYWORD_ONLY]
    given = inspect.signature(theirs.__init__).parameters.values()
    ours.__init__.__signature__ = inspect.Signature([*given, *keywords])

"""What only the pickles of earlier releases need."""

from typing import Any


def with_current_names(state: dict[str, Any]) -> dict[str, Any]:
    """An optimizer's attributes, for ``__setstate__``. ``master_weights`` was once private."""
    return {"master_weights" if k == "_master_weights" else k: v for k, v in state.items()}

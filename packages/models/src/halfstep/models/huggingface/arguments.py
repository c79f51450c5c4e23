"""Reads a call of a model's forward by the names of its arguments."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

Arguments = Mapping[str, Any]
Namer = Callable[[Sequence[Any], Mapping[str, Any]], dict[str, Any] | None]


def named_arguments(forward: Callable[..., Any]) -> Namer:
    """Make a function that maps a call's ``args`` and ``kwargs`` to a dict, without Nones.

    That function returns None for a call that does not fit ``forward``'s signature.
    """
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    positional = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
    names = {each.name for each in parameters}

    def name(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any] | None:
        given = dict(zip(positional, args, strict=False)) | dict(kwargs)
        if len(given) < len(args) + len(kwargs) or not (takes_any or given.keys() <= names):
            return None
        return {key: value for key, value in given.items() if value is not None}

    return name

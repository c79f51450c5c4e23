"""Tells whether a class or function of transformers is one that the fused code was written from.

A version number would not do: most releases leave a model's code as it was, and other libraries
patch it. So ``known_code.json`` lists a hash of each known version of the code, and
``tools/known_code.py`` adds those of a new release. Code that has a listed name and another hash is
new, and must pass ``trial.py``.
"""

import ast
import functools
import inspect
import json
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from halfstep.core.amp_modes import is_avoidable
from halfstep.core.torch_private import unscripted
from halfstep.models.layers.code_hash import code_of, hash_of

TABLE = Path(__file__).with_name("known_code.json")
IN_RELEASE = "as it is in transformers"  # marks the reasons that are worth a warning
SHARED_CLASSIFIER = "transformers.modeling_layers.GenericForSequenceClassification"
_MAJOR_VERSIONS = ("4", "5")
# Imported names that users replace in a model's file, each with the module that it comes from.
_IMPORTED = {
    "CrossEntropyLoss": "torch.nn",
    "create_causal_mask": "transformers.masking_utils",
    "create_sliding_window_causal_mask": "transformers.masking_utils",
    "create_bidirectional_mask": "transformers.masking_utils",
}


class _Definition(NamedTuple):
    hash: str
    paths: list[tuple[str, ...]]  # of the functions that went into the hash
    imported: list[str]  # the names in _IMPORTED that those use


def qualified_name(definition: Any) -> str:
    """The full dotted name. Classes are matched by name, so transformers is never imported."""
    return f"{definition.__module__}.{definition.__qualname__}"


def why_unknown(definition: Any) -> str | None:
    """Why this module class or function may be anything, or None if it is transformers' own."""
    name = qualified_name(definition := _with_the_code(definition))
    if name not in _known_hashes():
        return f"{definition.__name__} is not code that halfstep knows"
    module = sys.modules[definition.__module__]
    found = _definitions(module.__file__).get(definition.__name__)
    if found is None:
        return f"the source of {definition.__name__} cannot be read"
    for path in found.paths:
        if not _comes_from(functools.reduce(getattr, path, module), module):
            return f"{'.'.join(path)} has been patched"
    for name in found.imported:
        if getattr(module, name) is not getattr(sys.modules.get(_IMPORTED[name]), name, None):
            return f"{name} has been patched"
    return None


def is_new(definition: Any) -> bool:
    """Whether halfstep knows this name, but not the code that it has in this release."""
    definition = _with_the_code(definition)
    if (hashes := _known_hashes().get(qualified_name(definition))) is None:
        return False
    found = _definitions(sys.modules[definition.__module__].__file__).get(definition.__name__)
    return release().split(".")[0] not in _MAJOR_VERSIONS or not found or found.hash not in hashes


def _with_the_code(definition: Any) -> Any:
    """A decoder's classifier has no forward of its own, and takes one that all of them share."""
    if definition.__module__.startswith("transformers.models.") and isinstance(definition, type):
        owner = next((each for each in definition.__mro__ if "forward" in vars(each)), definition)
        return owner if qualified_name(owner) == SHARED_CLASSIFIER else definition
    return definition


def release() -> str:
    return str(sys.modules["transformers"].__version__)


@functools.cache
def code_run_by(kind: type) -> tuple[tuple[Any, str], ...]:
    """Where a module class's ``forward`` is, and if we know the class, the code which that calls.

    Each is a name, after the class or the Python module that holds it.
    """
    if (owner := _with_the_code(kind)) is not kind:
        return (kind, "forward"), *code_run_by(owner)
    if qualified_name(kind) in _known_hashes():
        module = sys.modules[kind.__module__]
        if found := _definitions(module.__file__).get(kind.__name__):
            own = [(kind if len(path) == 2 else module, path[-1]) for path in found.paths]
            return *own, *((module, name) for name in found.imported)
    return ((kind, "forward"),)


def is_from_transformers(function: Any) -> bool:
    return _is_from(_without_amps_wrapper(function), "transformers")


def _without_amps_wrapper(function: Any) -> Any:
    return function.__wrapped__ if is_avoidable(function) else function


def _comes_from(function: Any, module: Any) -> bool:
    """Whether a function is the module's own, with none but transformers' wrappers around it."""
    function = unscripted(_without_amps_wrapper(function))
    # transformers has the `kernels` package turn some functions into modules.
    if isinstance(function, nn.Module) and _is_from(function.forward, "kernels"):
        return _comes_from(inspect.getclosurevars(function.forward).nonlocals.get("func"), module)
    if not hasattr(function, "__wrapped__"):
        return bool(_file_of(function) == module.__file__)
    is_wrapper = _is_from(function, "transformers", "torch", "kernels")
    return is_wrapper and _comes_from(function.__wrapped__, module)


def _is_from(function: Any, *packages: str) -> bool:
    folders = [
        path + os.sep
        for name in packages
        for path in getattr(sys.modules.get(name), "__path__", ())
    ]
    return _file_of(function).startswith(tuple(folders))


def _file_of(function: Any) -> str:
    return getattr(getattr(function, "__code__", None), "co_filename", "")


@functools.cache
def _known_hashes() -> dict[str, list[str]]:
    return json.loads(TABLE.read_bytes())  # type: ignore[no-any-return]


@functools.cache
def _definitions(file: str) -> dict[str, _Definition]:
    """The classes and functions of a file, by name."""
    try:
        found = functions_run_by(ast.parse(Path(file).read_bytes()))
    except (OSError, SyntaxError, ValueError):  # a frozen program has no sources
        return {}
    return {
        name: _Definition(hash_of(code.values()), list(code), _imported_by(code.values()))
        for name, code in found.items()
    }


def _imported_by(functions: Iterable[ast.AST]) -> list[str]:
    used = {getattr(node, "id", "") for function in functions for node in code_of(function)}
    return [name for name in _IMPORTED if name in used]


def functions_run_by(module: ast.Module) -> dict[str, dict[tuple[str, ...], ast.FunctionDef]]:
    """For each function, and each class with a forward: what a call of it runs in this file."""
    functions: dict[tuple[str, ...], ast.FunctionDef] = {}
    for node in module.body:
        if isinstance(node, ast.FunctionDef):
            functions[node.name,] = node
        elif isinstance(node, ast.ClassDef):
            methods = (each for each in node.body if isinstance(each, ast.FunctionDef))
            functions |= {(node.name, method.name): method for method in methods}

    def reached(start: tuple[str, ...]) -> dict[tuple[str, ...], ast.FunctionDef]:
        paths = [start]
        for path in paths:
            for node in code_of(functions[path]):
                is_method = (
                    isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "self"
                )
                callee = (path[0], node.attr) if is_method else (getattr(node, "id", ""),)  # type: ignore[attr-defined]
                if callee in functions and callee not in paths:
                    paths.append(callee)
        return {path: functions[path] for path in paths}

    return {path[0]: reached(path) for path in functions if path[1:] in ((), ("forward",))}

"""Hashes a library's functions, to tell whether they are those that fused code stands in for."""

import ast
import hashlib
from collections.abc import Iterable, Iterator

_LITERALS = (str, int, float)


def hash_of(functions: Iterable[ast.AST]) -> str:
    """Hash the code, ignoring comments, docstrings, annotations and the Python version."""
    words = [
        (type(node).__name__, *(v for _, v in ast.iter_fields(node) if isinstance(v, _LITERALS)))
        for function in functions
        for node in code_of(function)
    ]
    return hashlib.sha256(ascii(words).encode()).hexdigest()[:10]


def code_of(node: ast.AST) -> Iterator[ast.AST]:
    """The nodes in order, with a mark at the end of each block and call, to show the nesting."""
    yield node
    for field, value in ast.iter_fields(node):
        for child in value if isinstance(value, list) else [value]:
            is_note = field in ("annotation", "returns", "ctx") or _documents(child)
            if isinstance(child, ast.AST) and not is_note:
                yield from code_of(child)
        if field in ("body", "args"):
            yield _END


_END = ast.Pass()


def _documents(node: object) -> bool:
    if isinstance(node, ast.Expr):
        return isinstance(node.value, ast.Constant)
    return getattr(getattr(node, "func", node), "id", "") == "auto_docstring"

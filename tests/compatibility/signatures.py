"""Writes a function's parameters as text, and decides whether one list can replace another."""

import ast
import inspect
from inspect import Parameter

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def signature_text(function, *, without_self=False):
    parameters = list(inspect.signature(function).parameters.values())[without_self:]
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def accepts_every_call(new, old):
    """Whether each call that fits the text `old` fits `new`, and means the same there.

    A default of `...` in `old` stands for one that CHANGELOG.md says has changed.
    """
    if new == old:
        return True
    new, old = _parse(new), _parse(old)
    positional = [p for p in new if p.kind in _POSITIONAL]
    keywords = {p.name: p for p in new if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    kept = []
    for index, before in enumerate(old):
        found = []
        if before.kind in _VARIADIC:
            found.append(next((p for p in new if p.kind == before.kind), None))
        if before.kind == before.VAR_POSITIONAL and len(positional) != index:
            return False  # a new parameter would take the first of *args
        if before.kind in _POSITIONAL:
            found.append(positional[index] if index < len(positional) else None)
        if before.kind in (before.POSITIONAL_OR_KEYWORD, before.KEYWORD_ONLY):
            found.append(keywords.get(before.name))
        now = found[0]
        if now is None or now is not found[-1]:
            return False
        is_free = before.default == "..." and now.default is not now.empty
        if not is_free and before.default not in (now.empty, now.default):
            return False
        kept.append(now)
    return all(p in kept or p.kind in _VARIADIC or p.default is not p.empty for p in new)


def _parse(text):
    """The parameters, with each default as its source."""
    tree = ast.parse(f"def function{text}: pass")
    arguments = tree.body[0].args
    for defaults in (arguments.defaults, arguments.kw_defaults):
        defaults[:] = [node and ast.Constant(ast.unparse(node)) for node in defaults]
    names = {}
    exec(compile(ast.fix_missing_locations(tree), "<signature>", "exec"), names)
    return list(inspect.signature(names["function"]).parameters.values())

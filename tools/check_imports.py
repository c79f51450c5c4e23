"""Checks that the packages meet only at declared interfaces. ``make lint`` runs it.

- A package imports only from packages on lower floors.
- It imports no underscore module of another, and only names that are in a module's ``__all__``.
- It uses no underscore attribute that it does not define itself. torch's private names are allowed
  in ``torch_private.py`` alone.
"""

import ast
import runpy
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

_FLOORS = {"core": 1, "apex": 4}  # the others are in halfstep/_packages.py
_MAY_USE_TORCH_PRIVATELY = "halfstep.core.torch_private"
# Public despite the underscore: the methods of named tuples, torch's foreach functions, and an
# attribute that programs written for Apex read.
_PUBLIC_ATTRIBUTES = ("_asdict", "_fields", "_make", "_replace", "_foreach_", "_amp_stash")


class Module:
    def __init__(self, file: Path, packages: Path) -> None:
        self.package, _, *parts = file.relative_to(packages).with_suffix("").parts
        self.name = ".".join(parts).removesuffix(".__init__")
        self.file = file
        self.nodes = list(ast.walk(ast.parse(file.read_bytes())))

    def exports(self) -> list[str]:
        for node in self.nodes:
            if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__":
                return list(ast.literal_eval(node.value))
        return []

    def imports(self) -> Iterator[tuple[int, str]]:
        """Each line that imports, or reads a member of an import, and the dotted name it takes."""
        bound = {}
        for node in self.nodes:
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for alias in node.names:
                    bound[alias.asname or alias.name] = prefix + alias.name
                    yield node.lineno, prefix + alias.name
        for node in self.nodes:
            if isinstance(node, ast.Attribute):
                owner = bound.get(ast.unparse(node.value), "")
                if owner.startswith("halfstep"):
                    yield node.lineno, f"{owner}.{node.attr}"

    def definitions(self) -> Iterator[str]:
        """The names that it gives to functions, classes, variables and attributes of ``self``."""
        for node in self.nodes:
            if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
                yield node.name
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                yield node.id
            elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                yield from [node.attr] if ast.unparse(node.value) == "self" else []


def find_violations(packages: Path = ROOT / "packages") -> Iterator[str]:
    listed = runpy.run_path(str(packages / "core/src/halfstep/_packages.py"))["PACKAGES"]
    floors = _FLOORS | {name: package.floor for name, package in listed.items()}
    found = (Module(file, packages) for file in sorted(packages.glob("*/src/**/*.py")))
    modules = {module.name: module for module in found}
    defined: dict[str, set[str]] = {}
    for module in modules.values():
        defined.setdefault(module.package, set()).update(module.definitions())

    for module in modules.values():
        problems = [
            (line, f"imports {name}, {reason}")
            for line, name in module.imports()
            if (reason := _bad_import(module, name, modules, floors))
        ]
        if module.name != _MAY_USE_TORCH_PRIVATELY:
            problems += [
                (node.lineno, f"uses {ast.unparse(node)}, which is private to another package")
                for node in module.nodes
                if isinstance(node, ast.Attribute) and _is_private(node.attr)
                if not node.attr.startswith(_PUBLIC_ATTRIBUTES)
                if node.attr not in defined[module.package]
            ]
        yield from (f"{module.file}:{line}: {problem}" for line, problem in sorted(problems))


def _bad_import(
    importer: Module, name: str, modules: dict[str, Module], floors: dict[str, int]
) -> str | None:
    parent, _, last = name.rpartition(".")
    target = modules.get(name) or modules.get(parent)
    if target is not None and target.package == importer.package:
        return None
    if target is None and name.startswith("halfstep"):  # a member of a class, not of a module
        return None
    if any(map(_is_private, name.split("."))) and importer.name != _MAY_USE_TORCH_PRIVATELY:
        return "which is private"
    if target is None:
        return None
    if floors[target.package] >= floors[importer.package]:
        return f"but {target.package} is not on a lower floor than {importer.package}"
    if not (target.exports() if name in modules else last in target.exports()):
        return f"which no __all__ of {target.name} declares"
    return None


def _is_private(name: str) -> bool:
    return name.startswith("_") and not name.endswith("__")


if __name__ == "__main__":
    sys.exit("\n".join(find_violations()) or 0)

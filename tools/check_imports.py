"""Checks that the packages meet only at declared interfaces. ``make lint`` runs it.

- A package imports only from packages on lower floors.
- It imports no underscore module of another, and only names that are in a module's ``__all__``.
- It uses no underscore attribute that it does not define itself. torch's private names are allowed
  in ``torch_private.py`` alone.
- No modules import each other in a circle, not even inside a function or under ``TYPE_CHECKING``.
- In amp, core and models, a folder imports only the folders that ``_MAY_IMPORT`` lists for it.
"""

import ast
import graphlib
import itertools
import runpy
import sys
from collections.abc import Iterator
from importlib.util import resolve_name
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

_FLOORS = {"core": 1, "apex": 4}  # the others are in halfstep/_packages.py
_MAY_USE_TORCH_PRIVATELY = "halfstep.core.torch_private"
# Public despite the underscore: the methods of named tuples, torch's foreach functions, and an
# attribute that programs written for Apex read.
_PUBLIC_ATTRIBUTES = ("_asdict", "_fields", "_make", "_replace", "_foreach_", "_amp_stash")

_AMP_BELOW_FRONTS = {"kernels", "forward", "weights", "interop", "step"}
_AMP_FRONTS = {"scaler", "mixed_precision", "hosted"}
# Core's modules that know nothing of backends. Each may import the others.
_CORE_HELPERS = {
    "_errors", "amp_modes", "checks", "chunks", "dropout", "layouts", "overlap", "quantized",
    "subclass", "tensors", "torch_private",
}  # fmt: skip
_CORE_DISPATCH = {"_backend_mode", "backends", "op"}
_CORE_FOLDERS = {"cpu", "cuda", "optimizer_state", "simd"}
_MODELS_FOLDERS = {"ops", "layers", "huggingface", "families"}
# For each folder or top-level module of these packages: the others that it may import. None lists
# `migrations`, which only `halfstep._finder` loads.
_MAY_IMPORT: dict[str, dict[str, set[str]]] = {
    "halfstep.amp": {
        "kernels": set(),
        "forward": set(),
        "weights": {"kernels", "forward"},
        "interop": {"forward", "weights"},
        "step": _AMP_BELOW_FRONTS,
        **dict.fromkeys(_AMP_FRONTS, _AMP_BELOW_FRONTS | {"scaler"}),
        **dict.fromkeys(
            ("__init__", "diagnose", "migrations", "self_test"),
            _AMP_BELOW_FRONTS | _AMP_FRONTS | {"__init__", "diagnose"},
        ),
    },
    "halfstep.models": {
        "ops": set(),
        "layers": {"ops"},
        "huggingface": {"ops", "layers"},
        "sentence_transformers": {"layers", "huggingface"},
        **dict.fromkeys(("families", "self_test"), _MODELS_FOLDERS),
        "_fuse": _MODELS_FOLDERS | {"sentence_transformers"},
        "__init__": {"_fuse"},
        "migrations": {"_fuse"},
    },
    "halfstep.core": {
        "__init__": set(),
        **dict.fromkeys(_CORE_HELPERS | _CORE_FOLDERS, _CORE_HELPERS),
        "simd": _CORE_HELPERS | {"cuda"},
        **dict.fromkeys(_CORE_DISPATCH, _CORE_HELPERS | _CORE_DISPATCH | {"cuda"}),
        **dict.fromkeys(("doctor", "migrations"), _CORE_HELPERS | _CORE_DISPATCH | _CORE_FOLDERS),
    },
}
_MOST_TOP_MODULES_OF_AMP = 6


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
                prefix = f"{self._source_of(node)}." if isinstance(node, ast.ImportFrom) else ""
                for alias in node.names:
                    bound[alias.asname or alias.name] = prefix + alias.name
                    yield node.lineno, prefix + alias.name
        for node in self.nodes:
            if isinstance(node, ast.Attribute):
                owner = bound.get(ast.unparse(node.value), "")
                if owner.startswith("halfstep"):
                    yield node.lineno, f"{owner}.{node.attr}"
            elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
                literals = (each for each in node.args[:1] if isinstance(each, ast.Constant))
                yield from ((node.lineno, str(literal.value)) for literal in literals)

    def _source_of(self, node: ast.ImportFrom) -> str:
        folder = self.name if self.file.stem == "__init__" else self.name.rpartition(".")[0]
        return resolve_name("." * node.level + (node.module or ""), folder)

    def place(self) -> tuple[str, str]:
        """Such as ``("halfstep.amp", "step")``: its package, and its folder or name in that."""
        parts = self.name.split(".")
        return ".".join(parts[:2]), parts[2] if len(parts) > 2 else "__init__"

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
    yield from _misplaced_modules(modules)
    yield from _circles(modules)


def _misplaced_modules(modules: dict[str, Module]) -> Iterator[str]:
    for module in modules.values():
        package, part = module.place()
        if package in _MAY_IMPORT and part not in _MAY_IMPORT[package]:
            yield f"{module.file}:1: {part} has no rule in _MAY_IMPORT of {Path(__file__).name}"
    folder = modules["halfstep.amp"].file.parent
    if (count := len(list(folder.glob("*.py")))) > _MOST_TOP_MODULES_OF_AMP:
        yield f"{folder}: has {count} modules, but may have at most {_MOST_TOP_MODULES_OF_AMP}"


def _circles(modules: dict[str, Module]) -> Iterator[str]:
    lines: dict[str, dict[str, int]] = {name: {} for name in modules}  # by importer, then imported
    for module in modules.values():
        for line, name in module.imports():
            if (target := _module_of(name, modules)) not in (None, module):
                lines[module.name].setdefault(target.name, line)
    while True:
        try:
            graphlib.TopologicalSorter(lines).prepare()
            return
        except graphlib.CycleError as error:
            circle = error.args[1][::-1]
        steps = (
            f"{modules[a].file}:{lines[a][b]} imports {b}" for a, b in itertools.pairwise(circle)
        )
        yield "\n  ".join(["import circle:", *steps])
        del lines[circle[0]][circle[1]]  # so that any other circle is found too


def _module_of(name: str, modules: dict[str, Module]) -> Module | None:
    """Our module that has this name, or that holds it."""
    return modules.get(name) or modules.get(name.rpartition(".")[0])


def _bad_import(
    importer: Module, name: str, modules: dict[str, Module], floors: dict[str, int]
) -> str | None:
    target = _module_of(name, modules)
    if target is not None and target.package == importer.package:
        (package, part), (target_package, target_part) = importer.place(), target.place()
        allowed = _MAY_IMPORT.get(package, {}).get(part) if package == target_package else None
        if allowed is None or target_part in {part, *allowed}:
            return None
        return f"but {part} may not import {target_part}"
    if target is None and name.startswith("halfstep"):  # a member of a class, not of a module
        return None
    if any(map(_is_private, name.split("."))) and importer.name != _MAY_USE_TORCH_PRIVATELY:
        return "which is private"
    if target is None:
        return None
    if floors[target.package] >= floors[importer.package]:
        return f"but {target.package} is not on a lower floor than {importer.package}"
    if not (target.exports() if name in modules else name.rpartition(".")[2] in target.exports()):
        return f"which no __all__ of {target.name} declares"
    return None


def _is_private(name: str) -> bool:
    return name.startswith("_") and not name.endswith("__")


if __name__ == "__main__":
    sys.exit("\n".join(find_violations()) or 0)

"""Teaches halfstep.models the code of other releases of transformers.

    pip download --no-deps transformers==5.27.1
    python -m tools.known_code transformers-5.27.1-py3-none-any.whl   # shows what is new
    python -m tools.known_code --add *.whl                            # once it has been read

Give the wheel of a known release first, and new code is shown as its difference from that one.
Add code only if the fused forwards compute the same, and then run tests/models on that release.
"""

import argparse
import ast
import difflib
import json
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from halfstep.models.families import KNOWN_NAMES
from halfstep.models.huggingface.known_code import TABLE, functions_run_by
from halfstep.models.layers.code_hash import hash_of


def forms_in(wheel: Path) -> Iterator[tuple[str, str, list[str]]]:
    """The name, hash and lines of each definition that halfstep relies on."""
    with zipfile.ZipFile(wheel) as files:
        for module in sorted({name.rpartition(".")[0] for name in KNOWN_NAMES}):
            if (path := module.replace(".", "/") + ".py") in files.namelist():
                for name, functions in functions_run_by(ast.parse(files.read(path))).items():
                    if f"{module}.{name}" in KNOWN_NAMES:
                        code = functions.values()
                        yield f"{module}.{name}", hash_of(code), _lines(code)


def _lines(functions: Iterable[ast.FunctionDef]) -> list[str]:
    """Each function's arguments, decorators and statements, less its documentation."""
    lines = []
    for function in functions:
        lines += [f"@{ast.unparse(each)}" for each in function.decorator_list]
        lines += [f"def {function.name}", *(f"  {each.arg}," for each in function.args.args)]
        for statement in function.body[ast.get_docstring(function) is not None :]:
            lines += ast.unparse(statement).splitlines()
    return [line for line in lines if not line.startswith("@auto_docstring")]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("wheels", nargs="+", type=Path)
    parser.add_argument("--add", action="store_true", help="record the new code as known")
    options = parser.parse_args()
    known: dict[str, list[str]] = json.loads(TABLE.read_bytes())
    latest: dict[str, list[str]] = {}
    for wheel in options.wheels:
        for name, digest, lines in forms_in(wheel):
            if digest not in known.setdefault(name, []):
                known[name].append(digest)
                changes = difflib.unified_diff(latest.get(name, []), lines, n=0, lineterm="")
                print(f"== {name} in {wheel.name}", *list(changes)[2:], sep="\n")
            latest[name] = lines
    if options.add:
        rows = [f'"{name}": {json.dumps(known[name])}' for name in sorted(known)]
        TABLE.write_text("{\n" + ",\n".join(rows) + "\n}\n")


if __name__ == "__main__":
    main()

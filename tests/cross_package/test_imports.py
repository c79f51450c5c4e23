"""Importing is silent and starts nothing, and the packages depend only on core."""

import ast
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import halfstep
from halfstep._packages import PACKAGES

TREE = Path(halfstep.__file__).parent
EXTRAS = {name: package.extras[0] for name, package in PACKAGES.items()}
OPTIONAL = {
    "integrations": [
        "accelerate",
        "fairseq",
        "lightning",
        "sentence_transformers",
        "transformers",
        "trl",
    ],
    "core": {"ninja", "pybind11"},
}  # imported where they are used

# Each package gets a fork of a process that has imported torch, and nothing else.
WATCH_IMPORTS = """
import importlib, json, os, sys, tempfile, threading, warnings
import torch

def watch(name):
    events, before = [], set(sys.modules)
    def note(event, arguments):
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if writes or event.startswith(("ctypes.dlopen", "subprocess.", "os.mkdir", "os.system")):
            events.append(f"{event} {arguments[0]}")
    def state():
        return (dict(os.environ), threading.active_count(), torch.get_rng_state().tolist(),
                torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled())
    old_state = state()
    with tempfile.TemporaryFile("w+") as output:
        report = os.fdopen(os.dup(1), "w")
        os.dup2(output.fileno(), 1), os.dup2(output.fileno(), 2)
        warnings.simplefilter("always")
        sys.addaudithook(note)
        importlib.import_module(name)
        sys.stdout.flush(), output.seek(0)
        print(json.dumps({
            "output": output.read(), "events": events, "modules": sorted(set(sys.modules) - before),
            "changed": state() != old_state, "cuda": torch.cuda.is_initialized(),
        }), file=report, flush=True)

for name in sys.argv[1:]:
    if os.fork() == 0:
        watch(name)
        os._exit(0)
    os.wait()
"""


def python(script, *arguments, path=TREE.parent, flags=()):
    return subprocess.run(
        [sys.executable, "-B", *flags, "-c", script, *arguments],
        env=os.environ | {"PYTHONPATH": str(path), "HALFSTEP_BACKEND": "native"},
        capture_output=True,
        text=True,
    )


def test_each_package_imports_silently_and_starts_nothing():
    names = ["halfstep", *(f"halfstep.{name}" for name in EXTRAS), "apex"]
    result = python(WATCH_IMPORTS, *names)
    for name, line in zip(names, result.stdout.splitlines(), strict=True):
        report = json.loads(line)
        modules = report.pop("modules")
        assert report == {"output": "", "events": [], "changed": False, "cuda": False}, name
        assert name in modules
        # More of torch, such as Dynamo, would cost seconds.
        loaded = {module.partition(".")[0] for module in modules} - sys.stdlib_module_names
        assert not loaded & {"torch", "ninja", "pybind11", "tensorboard"}, name
        if name != "apex":
            siblings = {f"halfstep.{other}" for other in EXTRAS} & set(modules)
            is_made_of = {"halfstep.normalization", "halfstep.xentropy"}
            assert siblings <= {name, *(is_made_of if name == "halfstep.models" else ())}


@pytest.mark.parametrize("statement", ["import halfstep.{}", "from halfstep import {}"])
@pytest.mark.parametrize(("name", "extra"), EXTRAS.items())
def test_a_missing_package_names_its_extra(tmp_path, name, extra, statement):
    (tmp_path / "halfstep").mkdir()
    for file in TREE.glob("*.py"):
        (tmp_path / "halfstep" / file.name).symlink_to(file)
    error = python(statement.format(name), path=tmp_path, flags=["-S"]).stderr.splitlines()[-1]
    assert error.startswith(f"ModuleNotFoundError: halfstep.{name} is not installed")
    assert f'pip install ".[{extra}]"' in error


def test_the_top_level_names():
    assert set(halfstep.__all__) <= set(dir(halfstep))
    assert halfstep.set_backend is sys.modules["halfstep.core._backend_mode"].set_backend
    with pytest.raises(AttributeError, match="no attribute 'mode'"):
        _ = halfstep.mode


def imports_of(file):
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{file} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("package", ["core", *EXTRAS])
def test_a_package_imports_only_itself_lower_floors_and_torch(package):
    files = list((TREE / package).rglob("*.py"))
    assert files
    allowed = {"halfstep", "torch", *sys.stdlib_module_names, *OPTIONAL.get(package, ())}
    floor = PACKAGES[package].floor if package in PACKAGES else 1
    siblings = {name for name, other in PACKAGES.items() if other.floor >= floor} - {package}
    for file in files:
        for name in imports_of(file):
            top, second, *_ = [*name.split("."), None]
            assert top in allowed, f"{file} imports {name}"
            assert top != "halfstep" or second not in siblings, f"{file} imports {name}"

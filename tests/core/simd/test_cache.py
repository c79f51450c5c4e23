"""What the cache keeps, and that nothing wrong with it stops a kernel."""

import ctypes
import os
import pwd
import shlex
import signal
import sys
import warnings
from pathlib import Path

import pytest
import torch

from halfstep.core.simd import _build, _library
from halfstep.optimizers._simd import LIBRARY as ADAM_LIBRARY
from tests.core.simd.children import Child
from tests.core.simd.machine import TINY_MODULE, answer

pytestmark = [pytest.mark.extended, pytest.mark.filterwarnings("error::RuntimeWarning")]


def answer_and_warnings():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return answer(), [str(warning.message) for warning in caught]


def test_builds_once_and_leaves_only_the_module(machine):
    assert [answer(), answer()] == [42, 42]
    assert machine.builds == 1
    assert list(machine.cache.iterdir()) == machine.modules
    assert not list(machine.temporary.iterdir())


def test_new_sources_width_or_compiler_version_build_again(machine, monkeypatch):
    answer()
    machine.source.write_text(TINY_MODULE.replace("42", "43"))
    assert answer() == 43
    machine.set_compiler(when_asked="echo '#define ANOTHER_PATCH_LEVEL 1'")
    answer()
    other = "scalar" if _library.vector_width() != "scalar" else "neon"
    monkeypatch.setattr(_library, "vector_width", lambda: other)
    answer()
    assert machine.builds == len(machine.modules) == 4


def test_another_torch_in_another_environment_needs_no_rebuild(machine, monkeypatch):
    answer()
    monkeypatch.setattr(torch, "__version__", "9.9.9")
    monkeypatch.setattr(torch, "__file__", "/elsewhere/torch/__init__.py")
    monkeypatch.setattr(sys, "prefix", "/elsewhere")
    monkeypatch.setattr(_build, "SOURCE_ROOT", _build.SOURCE_ROOT.rename(machine.root / "moved"))
    for package in ("ninja", "pybind11"):
        monkeypatch.setitem(sys.modules, package, None)
    assert answer() == 42
    assert machine.builds == 1


def test_a_real_module_refers_to_nothing_in_torch():
    contents = Path(ADAM_LIBRARY.load().__file__).read_bytes()
    assert b"PyInit_halfstep_optimizers" in contents
    for name in (b"libtorch", b"libc10", b"_ZN2at", b"_ZN3c10", b"_ZN5torch"):
        assert name not in contents


def test_read_only_cache(machine):
    def as_an_ordinary_user():
        if os.geteuid() == 0 and sys.platform == "linux":  # give up the right to write anywhere
            version_3, nothing = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
            assert ctypes.CDLL(None).capset(version_3, nothing) == 0
        return answer_and_warnings()

    machine.cache.mkdir(mode=0o500)
    value, (warning,) = Child(as_an_ordinary_user).result()
    assert value == 42
    assert str(machine.cache) in warning
    assert "HALFSTEP_CACHE_DIR" in warning

    machine.cache.chmod(0o700)
    answer()
    machine.cache.chmod(0o500)
    assert Child(as_an_ordinary_user).result() == (42, [])
    assert machine.builds == 2


def test_cache_is_a_file(machine):
    machine.cache.write_text("mine")
    with pytest.warns(RuntimeWarning, match="cannot write to its cache"):
        assert answer() == 42
    assert machine.cache.read_text() == "mine"


def test_default_cache_folders_and_a_user_with_no_home(machine, monkeypatch):
    monkeypatch.delenv("HALFSTEP_CACHE_DIR")
    monkeypatch.setenv("HOME", str(machine.root / "home"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(machine.root / "xdg"))
    answer()
    monkeypatch.delenv("XDG_CACHE_HOME")
    answer()
    folders = {path.parent.relative_to(machine.root) for path in machine.root.rglob("*.so")}
    assert folders == {Path("xdg/halfstep"), Path("home/.cache/halfstep")}

    monkeypatch.delenv("HOME")
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    monkeypatch.chdir(machine.temporary)
    with pytest.warns(RuntimeWarning, match="no home folder"):
        assert answer() == 42
    assert not list(machine.temporary.iterdir())  # such as a folder named ~


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:4096],
        lambda data: data[:4096] + bytes(len(data) - 4096),
    ],
    ids=["empty", "truncated", "zeroed"],
)
def test_corrupt_cache_is_repaired(machine, damage):
    assert Child(answer).result() == 42  # not here: damage to a loaded library is fatal
    (module,) = machine.modules
    module.write_bytes(damage(module.read_bytes()))
    assert [Child(answer).result() for _ in range(2)] == [42, 42]
    assert machine.builds == 2


def test_killed_while_publishing(machine):
    def die_before_the_rename():
        Path.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        answer()

    assert isinstance(Child(die_before_the_rename).result(), EOFError)
    assert not machine.modules
    assert answer() == 42


def test_eight_processes_build_at_once(machine):
    # No linker goes on until all eight have started.
    links = shlex.quote(str(machine.links))
    machine.set_compiler(when_linking=f"while [ $(wc -l < {links}) -lt 8 ]; do sleep 0.05; done")
    children = [Child(answer_and_warnings) for _ in range(8)]
    assert [child.result() for child in children] == [(42, [])] * 8
    assert answer() == 42
    assert machine.builds == 8
    assert list(machine.cache.iterdir()) == machine.modules

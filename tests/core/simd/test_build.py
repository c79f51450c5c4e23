"""Whatever goes wrong with a build, a call works or names the cause."""

import os
import shlex
import shutil
import signal
import sys
import sysconfig
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ninja
import pybind11
import pytest
import torch

import halfstep
from halfstep.core._errors import KernelsUnavailableError
from halfstep.core.simd import _build, _library
from halfstep.core.simd._library import Library
from halfstep.core.simd._toolchain import find_compiler
from halfstep.optimizers import FusedAdam
from halfstep.optimizers._simd import LIBRARY as ADAM_LIBRARY
from tests.core.simd.children import PATIENCE, Child, wait_until
from tests.core.simd.machine import TINY_MODULE, Machine, answer
from tests.support.backends import use_backend

AWKWARD = "a b $HOME $(touch x) `touch x` 'c' \"d\" #e: f;[g]*\\ é"

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def refused(pattern):
    with pytest.raises(KernelsUnavailableError, match=pattern):
        answer()


def has_ended(pid):
    try:
        return not Path(f"/proc/{pid}/cmdline").read_bytes()  # empty until its parent reaps it
    except OSError:
        return True


def test_no_compiler_changes_nothing_and_names_both_cures(tmp_path, monkeypatch):
    monkeypatch.setattr(ADAM_LIBRARY, "_module", None)
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    param = torch.ones(3, requires_grad=True)
    param.grad = torch.ones(3)
    optimizer = FusedAdam([param], lr=0.5)
    with use_backend("simd"):
        with pytest.raises(RuntimeError, match=r"no C\+\+ compiler.*install GCC.*set_backend"):
            optimizer.step()
        assert param.tolist() == [1, 1, 1]
        halfstep.set_backend("auto")
        optimizer.step()
    assert optimizer.state[param]["step"] == 1
    torch.testing.assert_close(param.detach(), torch.full((3,), 0.5))


@pytest.mark.parametrize("command", ["no-such-compiler", "no-such -O2", "it's"])
def test_cxx_is_not_a_program(machine, monkeypatch, command):
    monkeypatch.setenv("CXX", command)
    refused("CXX is .* not a program")


def test_cxx_may_be_a_command(machine, monkeypatch):
    machine.source.write_text(TINY_MODULE.replace("42", "VALUE"))
    monkeypatch.setenv("CXX", shlex.join([str(machine.compiler), "-DVALUE=(6 * 9)"]))
    assert answer() == 54


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("echo '#define __GNUC__ 8'; exit", "GCC 8, which is too old; install GCC 9"),
        (
            "printf '#define __GNUC__ 4\\n#define __clang__ 1\\n#define __clang_major__ 9'; exit",
            "clang 9, which is too old",
        ),
        ("echo 'no licence' >&2; exit 1", r"not a working GCC or clang \(no licence\)"),
        ("printf '\\377'; exit", "it gave no version"),
    ],
)
def test_old_or_broken_compiler(machine, script, message):
    machine.set_compiler(when_asked=script)
    refused(message)


def test_compiler_is_not_executable_here(machine):
    machine.compiler.write_bytes(b"\x7fELF")
    refused("does not run")


def test_a_compile_error_is_quoted_and_not_cached(machine):
    machine.source.write_text("#error the reason")
    refused("(?s)failed:.*the reason")
    assert not machine.cache.exists()


def test_a_module_that_does_not_load(machine):
    machine.set_compiler(when_linking="echo junk > module.so; exit")
    refused("built but do not load")


def test_missing_build_tools(machine, monkeypatch):
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(machine.root))
    refused("Python.h is not in .*python3-dev")
    monkeypatch.setitem(sys.modules, "pybind11", None)
    refused(r"pybind11 is not installed.*\[simd\]")
    monkeypatch.setitem(sys.modules, "ninja", None)
    compiler = find_compiler()
    monkeypatch.setattr(_library, "find_compiler", lambda: compiler)
    monkeypatch.setenv("PATH", str(machine.root))
    refused(r"ninja is not installed.*\[simd\]")


def test_no_temporary_folder(machine):
    machine.temporary.rmdir()
    refused("TMPDIR")


@pytest.mark.parametrize("kill", [os.kill, os.killpg], ids=["python", "python and ninja"])
def test_a_killed_build_does_not_hold_up_the_next(machine, kill):
    find_linker = machine.stall_linker()
    child = Child(answer)
    linker = find_linker()
    try:
        kill(child.process.pid, signal.SIGKILL)
        machine.set_compiler()
        assert answer() == 42
    finally:
        os.kill(linker, signal.SIGKILL)
    assert isinstance(child.result(), EOFError)


@pytest.mark.extended
def test_a_killed_compiler_is_an_error_and_the_next_call_works(machine):
    library = Library("tiny")
    machine.set_compiler(when_linking="echo half > module.so; kill -KILL $$")
    with pytest.raises(KernelsUnavailableError, match=r"building with .* failed"):
        library.call("answer")
    machine.set_compiler()
    assert library.call("answer") == 42


def test_ctrl_c_ends_the_compiler_and_cleans_up(machine):
    def interruptible():
        signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
        return answer()

    find_linker = machine.stall_linker()
    child = Child(interruptible)
    linker = find_linker()
    os.kill(child.process.pid, signal.SIGINT)
    assert isinstance(child.result(), KeyboardInterrupt)
    wait_until(lambda: has_ended(linker))
    assert not list(machine.temporary.iterdir())


def test_a_compiler_that_hangs(machine, monkeypatch):
    machine.stall_linker()
    monkeypatch.setattr(_build, "_BUILD_SECONDS", 0.5)
    refused("did not end within")


def test_awkward_paths_stay_text(tmp_path, monkeypatch):
    machine = Machine(tmp_path / AWKWARD, monkeypatch)
    headers, programs = machine.root / "headers", machine.root / "bin"
    headers.symlink_to(pybind11.get_include())
    programs.mkdir()
    (programs / "ninja").symlink_to(shutil.which("ninja", path=ninja.BIN_DIR))
    monkeypatch.setattr(pybind11, "get_include", lambda: str(headers))
    monkeypatch.setattr(ninja, "BIN_DIR", str(programs))
    machine.set_compiler(when_linking="test -e x && exit 1")
    assert [answer(), answer()] == [42, 42]
    assert machine.builds == 1


def test_a_line_break_in_a_path_is_refused(tmp_path, monkeypatch):
    Machine(tmp_path / "two\nlines", monkeypatch)
    refused("line break")


def test_threads_share_one_build(machine):
    library = Library("tiny")
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(library.call, ["answer"] * 4)) == [42] * 4
    assert machine.builds == 1


def test_fork_during_a_build(machine, monkeypatch):
    started, finish, parent = threading.Event(), threading.Event(), os.getpid()

    def slow_in_the_parent():
        if os.getpid() == parent:
            started.set()
            finish.wait(PATIENCE)
        return find_compiler()

    monkeypatch.setattr(_library, "find_compiler", slow_in_the_parent)
    library = Library("tiny")
    with ThreadPoolExecutor(1) as pool:
        building = pool.submit(library.call, "answer")
        assert started.wait(PATIENCE)
        result = Child(lambda: library.call("answer")).result()
        finish.set()
        assert [result, building.result()] == [42, 42]

"""A tiny package to build, with a compiler and a cache that a test may break."""

import shlex
import tempfile

from halfstep.core.simd import _build
from halfstep.core.simd._library import Library
from halfstep.core.simd._toolchain import find_compiler
from tests.core.simd.children import PATIENCE, wait_until

# It builds in a fraction of a second, because it finds pybind11 but does not include it.
TINY_MODULE = """
#include <Python.h>
#if !__has_include(<pybind11/pybind11.h>)
#error pybind11 was not found
#endif
static PyObject* answer(PyObject*, PyObject*) { return PyLong_FromLong(42); }
static PyMethodDef methods[] = {{"answer", answer, METH_VARARGS, nullptr}, {}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "halfstep_tiny", nullptr, 0, methods};
PyMODINIT_FUNC PyInit_halfstep_tiny() { return PyModuleDef_Init(&module); }
"""


class Machine:
    """The tiny package, a cache, a temporary folder and a compiler of its own, under `root`."""

    def __init__(self, root, monkeypatch):
        self.root, self.cache, self.temporary = root, root / "cache", root / "tmp"
        self.source = root / "csrc/tiny/simd/module.cpp"
        for folder in (self.temporary, self.source.parent, root / "csrc/common/simd"):
            folder.mkdir(parents=True)
        self.source.write_text(TINY_MODULE)
        self._real_compiler = shlex.join(find_compiler().command)
        self.links = root / "links"
        self.links.touch()
        self.compiler = root / "compiler"
        self.set_compiler()
        monkeypatch.setattr(_build, "SOURCE_ROOT", root / "csrc")
        monkeypatch.setattr(tempfile, "tempdir", str(self.temporary))
        monkeypatch.setenv("TMPDIR", str(self.temporary))
        monkeypatch.setenv("HALFSTEP_CACHE_DIR", str(self.cache))
        monkeypatch.setenv("CXX", str(self.compiler))

    def set_compiler(self, when_asked=":", when_linking=":"):
        """The real compiler, after some shell code."""
        count = f"echo >> {shlex.quote(str(self.links))}"
        self.compiler.write_text(
            f'#!/bin/sh\ncase "$*" in\n*-dM*) {when_asked};;\n'
            f"*-shared*) {count}; {when_linking};;\nesac\n"
            f'exec {self._real_compiler} "$@"\n'
        )
        self.compiler.chmod(0o755)

    def stall_linker(self):
        """Make it write half a file and hang. Returns a function that waits for its process id."""
        pid = self.root / "pid"
        pid.touch()
        report = f"echo $$ > {shlex.quote(str(pid))}"
        self.set_compiler(
            when_linking=f"echo half > module.so; {report}; exec sleep {2 * PATIENCE}"
        )
        return lambda: wait_until(pid.read_text) or int(pid.read_text())

    @property
    def builds(self):
        return len(self.links.read_text())

    @property
    def modules(self):
        return [path for path in self.cache.iterdir() if path.suffix == ".so"]


def answer():
    """A first call, as in a new process."""
    return Library("tiny").call("answer")

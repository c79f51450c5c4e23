"""Builds ``native/`` against the installed torch, without importing that."""

import hashlib
import importlib.metadata
import importlib.util
import subprocess
import sys
import tempfile
from pathlib import Path

_SOURCES = Path(__file__).resolve().parent / "native"
_CACHE = _SOURCES.parents[2] / "build/simulated_cuda"


def build_library() -> Path:
    """The library for these sources and this torch, from the cache if it is there."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        sys.exit("the simulated cuda device needs torch; install it")
    torch = Path(spec.origin).parent
    command = [
        *("g++", "-std=c++20", "-O1", "-shared", "-fPIC", str(_SOURCES / "library.cpp")),
        *("-isystem", f"{torch}/include", f"-L{torch}/lib", "-ltorch_cpu", "-lc10"),
        *("-Xlinker", "-rpath", "-Xlinker", f"{torch}/lib"),
    ]
    sources = [file.read_bytes() for file in sorted(_SOURCES.iterdir())]
    recipe = repr((importlib.metadata.version("torch"), command, sources))
    library = _CACHE / f"{hashlib.sha256(recipe.encode()).hexdigest()[:24]}.so"
    if library.exists():
        return library

    print("Building the simulated cuda device; that takes up to a minute.", file=sys.stderr)
    _CACHE.mkdir(parents=True, exist_ok=True)
    # Built aside and renamed, so that no other process sees half a file.
    with tempfile.TemporaryDirectory(dir=_CACHE) as folder:
        built = Path(folder, library.name)
        try:
            subprocess.run([*command, "-o", built], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            sys.exit(f"the simulated cuda device needs Linux and a g++ that has C++20: {error}")
        built.replace(library)
    return library

"""Runs a script, unchanged, with every op on the CUDA kernels, then prints their launch counts.

    python tools/run_on_kernels.py SCRIPT [ARGS]

With no GPU the emulator runs them, on CPU tensors. Native mode makes any fallback an error.
"""

import argparse
import contextlib
import runpy
import sys
from pathlib import Path

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))

import torch

import halfstep
from tools.emulator import emulate
from tools.launches import count_launches, describe_launches


def main() -> None:
    parser = argparse.ArgumentParser(description="Run a script with every op on the CUDA kernels.")
    parser.add_argument(
        "--unchecked", action="store_true", help="emulate without the access checker, for speed"
    )
    parser.add_argument("script", type=Path)
    parser.add_argument("args", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()
    if not arguments.script.is_file():
        parser.error(f"{arguments.script} is not a file")

    # As `python SCRIPT ARGS` would have them.
    sys.argv = [str(arguments.script), *arguments.args]
    sys.path[0] = str(arguments.script.resolve().parent)
    halfstep.set_backend("native")
    with contextlib.ExitStack() as stack:
        if torch.version.cuda and torch.cuda.is_available():
            where = torch.cuda.get_device_name()
        else:
            where = "the emulator"
            stack.enter_context(emulate(check=not arguments.unchecked))
        launches = stack.enter_context(count_launches())
        try:
            runpy.run_path(str(arguments.script), run_name="__main__")
        finally:
            print(describe_launches(launches, where))


if __name__ == "__main__":
    main()

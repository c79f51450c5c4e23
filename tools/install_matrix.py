"""Runs ``python -m tools.install_matrix`` from any folder. The code is in install_matrix/."""

import runpy
import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    runpy.run_module("tools.install_matrix", run_name="__main__")

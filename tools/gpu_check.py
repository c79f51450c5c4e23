"""Runs ``python -m tools.gpu_check`` from any folder. The code is in gpu_check/."""

import runpy
import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    runpy.run_module("tools.gpu_check", run_name="__main__")

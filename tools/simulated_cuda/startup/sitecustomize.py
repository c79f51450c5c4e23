"""Python runs this as it starts, if ``simulating_environment`` has put this folder on its path."""

import importlib.machinery
import runpy
import sys
from pathlib import Path

from tools.simulated_cuda._imports import watch_imports

watch_imports()

# This file hides the environment's own.
_others = [entry for entry in sys.path if Path(entry) != Path(__file__).parent]
if (_hidden := importlib.machinery.PathFinder.find_spec(__name__, _others)) and _hidden.origin:
    runpy.run_path(_hidden.origin)

"""The check of floors and interfaces, on the packages with one line added."""

import shutil

import pytest

from tools.check_imports import ROOT, find_violations

AMP, CORE = "amp/src/halfstep/amp/step/engine.py", "core/src/halfstep/core/op.py"
APEX = "apex/src/amp_C.py"


def test_the_packages_pass():
    assert list(find_violations()) == []


@pytest.mark.parametrize(
    ("file", "line", "reason"),
    [
        (AMP, "from halfstep.optimizers import FusedAdam", "not on a lower floor"),
        (AMP, "def lazily(): import apex", "not on a lower floor"),
        (CORE, "from halfstep import amp", "not on a lower floor"),
        (AMP, "from halfstep.core._errors import KernelsUnavailableError", "private"),
        (AMP, "from halfstep.core import _backend_mode", "private"),
        (AMP, "import halfstep.core.cuda._gpu", "private"),
        (APEX, "from halfstep.amp.forward.policy import _find_modules", "private"),
        (APEX, "from halfstep.amp.forward.policy import device_types_of", "no __all__"),
        (AMP, "torch_private.count_dispatch_modes()", "no __all__"),
        (APEX, "mp._scaler.get_scale()", "private to another package"),
        (AMP, "torch._C._get_mkldnn_enabled()", "private to another package"),
        (CORE, "from torch.utils._pytree import tree_map", "private"),
    ],
)
def test_a_line_that_breaks_a_rule_is_named(tmp_path, file, line, reason):
    shutil.copytree(ROOT / "packages", tmp_path, dirs_exist_ok=True)
    source = (tmp_path / file).read_text()
    (tmp_path / file).write_text(f"{source}from halfstep.core import torch_private\n{line}\n")
    violations = list(find_violations(tmp_path))
    place = f"{tmp_path / file}:{source.count(chr(10)) + 2}: "
    assert violations and all(each.startswith(place) and reason in each for each in violations)

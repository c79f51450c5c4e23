"""The five ways in which installing or importing Apex is known to fail."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import apex
import fused_layer_norm_cuda
import halfstep
from tests.apex import reference
from tests.support.compare import assert_close

ROOT = Path(__file__).resolve().parents[2]

# The program of the bug reports, with no compiler to be found and a check of its result.
PROGRAM = """
import sys, warnings
import torch
{before}
warnings.simplefilter("error")
started = []
sys.addaudithook(lambda event, args: event == "subprocess.Popen" and started.append(args[1]))
import apex
torch.manual_seed(0)
output = apex.normalization.FusedLayerNorm(10)(torch.rand(3, 10))
torch.manual_seed(0)
expected = torch.nn.functional.layer_norm(torch.rand(3, 10).double(), (10,))
assert (output - expected).abs().max() < 2e-6
import amp_C, fused_adam_cuda, fused_layer_norm_cuda, xentropy_cuda
assert "torch.utils.cpp_extension" not in sys.modules and not started, started
print("ok")
"""


def run_program(folder, before="", **variables):
    inherited = {k: v for k, v in os.environ.items() if k != "HALFSTEP_BACKEND"}
    result = subprocess.run(
        [sys.executable, "-c", PROGRAM.format(before=before)],
        env=inherited | {"PATH": str(folder)} | variables,
        capture_output=True,
        text=True,
    )
    assert result.stdout == "ok\n", result.stderr


@pytest.mark.extended
def test_no_module_named_fused_layer_norm_cuda(tmp_path):
    """Runs on whichever build of torch is installed: CPU or CUDA."""
    run_program(tmp_path)


def test_input_must_be_a_cuda_tensor(backend):
    """One module serves each device in turn, since the path is chosen for each call."""
    norm, input = apex.normalization.FusedLayerNorm(10), torch.rand(3, 10)
    expected = reference.layer_norm(input.double())[0]
    for device in ("cpu", backend.device, "cpu"):
        assert_close(norm.to(device)(input.to(device)), expected)
    backend.assert_ran("normalization/forward")


@pytest.mark.extended
def test_none_type_has_no_attribute_split(tmp_path):
    run_program(tmp_path, before="torch.version.cuda = None")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_segfault_in_forward_affine(backend, dtype):
    input = backend.randn(32, 63, 768, dtype=dtype)
    weight, bias = backend.randn(2, 768, dtype=dtype)
    results = fused_layer_norm_cuda.forward_affine(input, torch.Size([768]), weight, bias, 1e-12)
    expected = reference.layer_norm(*map(reference.exact, (input, weight, bias)), 1e-12)
    assert [result.dtype for result in results] == [dtype, torch.float32, torch.float32]
    assert_close(results[0], expected[0])
    assert_close(results[1], expected[1], terms=1)
    assert_close(results[2], expected[2])
    backend.assert_ran("normalization/forward")


def test_segfault_has_no_cause_left():
    """That crash came from a binary built against another torch. No source here can be."""
    sources = [path for path in (ROOT / "csrc").rglob("*") if path.is_file()]
    includes = {
        name
        for path in sources
        for name in re.findall(r'#\s*include\s*[<"](.*)[>"]', path.read_text())
    }
    assert "common/reduce.cuh" in includes
    assert not [name for name in includes if re.match(r"(torch|ATen|c10|THC?)/", name)]


@pytest.mark.extended
def test_nvcc_version_differs_from_torchs(tmp_path):
    nvcc = tmp_path / "bin/nvcc"
    nvcc.parent.mkdir()
    nvcc.write_text(
        '#!/bin/sh\n: > "$0.ran"\necho "Cuda compilation tools, release 9.0, V9.0.176"\n'
    )
    nvcc.chmod(0o755)
    variables = {"PATH": str(nvcc.parent), "CUDA_HOME": str(tmp_path)}
    run_program(tmp_path, **variables)

    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", str(tmp_path)]
    subprocess.run(
        build,
        cwd=ROOT / "packages/apex",
        env=os.environ | variables,
        check=True,
        capture_output=True,
    )
    (wheel,) = tmp_path.glob("*.whl")
    assert wheel.name == f"apex-0.1+halfstep.{halfstep.__version__}-py3-none-any.whl"
    assert not nvcc.with_suffix(".ran").exists()

"""The op and the optimizer of BUILD.md, built from the text of that page."""

import re
import shutil
import sys
import types
from pathlib import Path

import pytest
import torch
from torch import nn

from halfstep.amp import MixedPrecision
from halfstep.core.cuda import _kernel
from halfstep.core.simd import Library, _build
from halfstep.optimizers import _simd
from tests.optimizers.reference import assert_identical, through_a_file
from tests.support.compare import DTYPES, assert_close
from tests.support.layouts import leaves

pytestmark = pytest.mark.extended

PAGE = Path(__file__).parents[2] / "BUILD.md"


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    """The page's Python files as one module, and a copy of csrc with its C++ files.

    A process can register an op only once, and a worker may leave this file and come back.
    """
    root = tmp_path_factory.mktemp("walkthroughs")
    shutil.copytree(_kernel.SOURCE_ROOT, root / "csrc", ignore=shutil.ignore_patterns("*.cpp"))
    for name in ("module.cpp", "team.cpp"):  # the shipped kernels would only slow the build
        shutil.copy(_kernel.SOURCE_ROOT / "common/simd" / name, root / "csrc/common/simd")
    # amp's stay: if a test here is the first to load them, the process keeps that module.
    shutil.copytree(_kernel.SOURCE_ROOT / "amp", root / "csrc/amp", dirs_exist_ok=True)
    files = re.findall(r"```\w+\n(?://|#) (\S+/\S+)\n(.*?)```", PAGE.read_text(), re.DOTALL)
    assert len(files) == 5
    with pytest.MonkeyPatch.context() as patch:
        module = types.ModuleType("walkthroughs")
        patch.setitem(sys.modules, module.__name__, module)
        for path, text in files:
            if path.endswith(".py"):
                exec(compile(text, path, "exec"), vars(module))
            else:
                (root / path).write_text(text)
    return module, root / "csrc"


@pytest.fixture(scope="module")
def added(built):
    module, sources = built
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, module.__name__, module)
        for user in (_kernel, _build):
            patch.setattr(user, "SOURCE_ROOT", sources)
        patch.setattr(_simd, "LIBRARY", Library("optimizers"))
        yield module


def output_and_gradient(function, input, grad):
    (input,) = leaves(input)
    output = function(input)
    return output, *torch.autograd.grad(output, input, grad.to(output.dtype))


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_op(added, backend, dtype):
    input, grad = (backend.randn(37, 29, dtype=dtype).t() for _ in range(2))
    expected = output_and_gradient(lambda x: x.relu() ** 2, input.double(), grad)
    compiled = torch.compile(added.square_relu, fullgraph=True, backend="aot_eager", dynamic=True)
    torch.compiler.reset()
    for function in (added.square_relu, compiled):
        backend.launches.clear()
        for result, exact in zip(output_and_gradient(function, input, grad), expected, strict=True):
            assert_close(result, exact)
        backend.assert_ran("normalization/square_relu")


def test_the_op_has_a_second_derivative_and_passes_opcheck(added):
    input = torch.randn(9, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(added.square_relu, input)
    results = torch.library.opcheck(torch.ops.halfstep.square_relu.default, (input,))
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("backend", ["simd"], indirect=True)
def test_an_op_without_a_simd_kernel_takes_pytorch(added, backend, monkeypatch):
    monkeypatch.delitem(added.SQUARE_RELU.backends.modules, "simd")
    assert added.square_relu(torch.tensor([-2.0, 3.0])).tolist() == [0, 9]
    assert not backend.launches


def test_the_optimizer_under_amp(added, backend):
    def start():
        torch.manual_seed(0)
        model = nn.ParameterList(backend.randn(size) for size in (8195, 7))
        exact = [param.detach().double() for param in model]
        optimizer = added.FusedAdagrad(model.parameters(), lr=0.1, lr_decay=0.5)
        return model, MixedPrecision(model, optimizer, "O2", loss_scale=4), exact

    model, mp, exact = start()
    reference = torch.optim.Adagrad(exact, lr=0.1, lr_decay=0.5)
    for factor in (1, torch.inf, 1, 1):
        for twin in exact:
            twin.grad = backend.randn(len(twin), dtype=torch.float16).double()
        mp.backward(
            sum((p * twin.grad).sum() for p, twin in zip(model, exact, strict=True)) * factor
        )
        assert mp.step().skipped == (factor != 1)
        if factor == 1:
            reference.step()
    for param, master, twin in zip(model, mp.master_params(), exact, strict=True):
        assert_close(master, twin)
        assert torch.equal(param, master.half())
    backend.assert_ran("optimizers/adagrad")

    resumed = start()[1]
    resumed.load_state_dict(through_a_file(mp.state_dict()))
    assert_identical(resumed.state_dict(), mp.state_dict())

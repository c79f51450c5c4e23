"""The first-use check, and falling back to PyTorch, on an op that adds one."""

from unittest import mock

import pytest
import torch

import halfstep
from halfstep.core._errors import KernelsUnavailableError
from halfstep.core.backends import Backends, probe_values
from halfstep.core.cuda._gpu import gpu_of
from tests.support.kernels import ADD, inline_kernel
from tools.emulator import EmulatedGpu, plug_in
from tools.launches import count_launches

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

UNBUILDABLE = inline_kernel("not_declared();", *ADD.kernel.fields)


def on_kernel(variant=ADD, amount=1.0):
    def add(input):
        output = torch.empty(input.shape)
        gpu_of(input).launch(variant, input.numel() // 64, (input.float(), output), (amount,))
        return output.to(input.dtype)

    return add


class Adding(Backends):
    def __init__(self, add):
        super().__init__("adding", torch=lambda input: input + 1, cuda=add)
        self.probe = mock.Mock(wraps=self._probe)

    def _probe(self, add, like):
        return [add(probe_values(64, seed=0, device=like.device, dtype=like.dtype)), None]

    def choose(self, *tensors):
        return super().choose(tensors, lambda add: self.probe(add, tensors[0]))


@pytest.fixture(autouse=True)
def gpu():
    gpu = EmulatedGpu()
    with plug_in(lambda: gpu):
        yield gpu


def test_the_check_runs_once_per_dtype_and_is_not_counted():
    adding = Adding(on_kernel())
    with count_launches() as launches:
        for dtype in [torch.float32, torch.float16] * 2:
            assert adding.choose(torch.ones(64, dtype=dtype)) == "cuda"
    assert adding.probe.call_count == 2 * 2
    assert not launches


def test_the_check_leaves_random_state_alone():
    state = torch.get_rng_state()
    Adding(on_kernel()).choose(torch.ones(64))
    assert torch.equal(torch.get_rng_state(), state)


def test_the_check_waits_until_graph_capture_is_over(gpu):
    adding = Adding(on_kernel())
    gpu.capturing = True
    assert adding.choose(torch.ones(64)) == "cuda"
    assert not adding.probe.called
    gpu.capturing = False
    assert adding.choose(torch.ones(64)) == "cuda"
    assert adding.probe.called


def test_one_operand_that_kernels_cannot_read_sends_the_call_to_pytorch():
    adding, input = Adding(on_kernel()), torch.ones(64)
    assert adding.choose(input, None, input.half()) == "cuda"
    assert adding.choose(input, None, input.double()) == "torch"


BAD_KERNELS = [
    pytest.param(on_kernel(amount=1.01), "adding kernels disagree with PyTorch", id="wrong"),
    pytest.param(on_kernel(amount=torch.nan), "adding kernels disagree with PyTorch", id="NaN"),
    pytest.param(on_kernel(UNBUILDABLE), "not_declared", id="unbuildable"),
]


@pytest.mark.parametrize(("add", "cause"), BAD_KERNELS)
def test_a_failed_check_warns_once_and_stays_on_pytorch(add, cause):
    adding = Adding(add)
    with pytest.warns(RuntimeWarning, match=cause):
        assert adding.choose(torch.ones(64)) == "torch"
    assert adding.choose(torch.ones(64)) == "torch"


@pytest.mark.parametrize(("add", "cause"), BAD_KERNELS)
def test_a_failed_check_is_an_error_in_native_mode(add, cause):
    halfstep.set_backend("native")
    with pytest.raises(KernelsUnavailableError, match=cause):
        Adding(add).choose(torch.ones(64))


def test_a_variant_that_will_not_build_falls_back_and_is_not_built_again(gpu):
    adding = Adding(on_kernel(UNBUILDABLE))
    gpu.compile = mock.Mock(wraps=gpu.compile)

    def call():
        return adding.run("cuda", lambda add: add(torch.ones(64)))

    with pytest.warns(RuntimeWarning, match="not_declared"):
        assert call().eq(2).all()
    assert call().eq(2).all()
    halfstep.set_backend("native")
    with pytest.raises(KernelsUnavailableError, match="not_declared"):
        call()
    assert gpu.compile.call_count == 1


def test_a_failed_launch_is_never_retried_on_pytorch():
    adding = Adding(on_kernel(inline_kernel("params.output[-1] = 0;", *ADD.kernel.fields)))
    with pytest.raises(RuntimeError, match="ILLEGAL_ADDRESS"):
        adding.run("cuda", lambda add: add(torch.ones(64)))

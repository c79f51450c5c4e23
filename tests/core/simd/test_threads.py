"""The kernels use torch's threads, survive a fork, and let other Python threads run."""

import ctypes
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from halfstep.amp.kernels._simd import scaled_norms
from halfstep.core.simd import _build, _team
from halfstep.core.simd._library import Library
from halfstep.normalization import dropout_add_layer_norm
from halfstep.optimizers import FusedAdam
from halfstep.xentropy import cross_entropy
from tests.core.simd.children import PATIENCE, Child, wait_until
from tests.support.backends import use_backend
from tests.support.compare import assert_close
from tests.support.layouts import leaves

# Each task counts itself in, and waits until the count reaches a goal.
MEETING = """
#include <unistd.h>
#include "common/simd/kernel.h"
using namespace halfstep;

bool meet(Team team, Array count, i64 tasks, i64 goal, i64 seconds) {
  const auto all_came = [&] { return __atomic_load_n(count.as<i64>(), __ATOMIC_SEQ_CST) >= goal; };
  i64 gave_up = 0;
  team.run(tasks, [&](i64) {
    __atomic_add_fetch(count.as<i64>(), 1, __ATOMIC_SEQ_CST);
    for (i64 waits = 1000 * seconds; waits && !all_came(); --waits) usleep(1000);
    if (!all_came()) __atomic_add_fetch(&gave_up, 1, __ATOMIC_SEQ_CST);
  });
  return !gave_up;
}
HALFSTEP_KERNEL(meeting, meet);
"""


@pytest.fixture(scope="module")
def meeting(tmp_path_factory):
    root = tmp_path_factory.mktemp("meeting")
    shutil.copytree(_build.SOURCE_ROOT / "common/simd", root / "common/simd")
    (root / "meeting/simd").mkdir(parents=True)
    (root / "meeting/simd/meet.cpp").write_text(MEETING)
    library = Library("meeting")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_build, "SOURCE_ROOT", root)
        patch.setattr(_build, "_BINDING_OPTIMISATION", "-O0")
        patch.setenv("HALFSTEP_CACHE_DIR", str(root))
        library.load()
    return library


@pytest.fixture(autouse=True)
def native():
    threads = torch.get_num_threads()
    with use_backend("simd") as backend:
        yield backend
    torch.set_num_threads(threads)


@pytest.fixture(params=["torch's pool", "new threads"])
def each_kind_of_team(request, monkeypatch):
    monkeypatch.setattr(_team, "_forked", request.param == "new threads")


def all_meet(meeting, tasks, seconds=PATIENCE):
    return meeting.call("meet", torch.tensor(0), tasks, tasks, seconds)


def make_inputs():
    values = torch.randn(3, 401, 763).half()
    return *values, torch.randn(763), torch.randint(763, (401,))


def run_every_op(input, residual, grad, weight, target):
    """The norm's weight gradient comes last."""
    input, logits, weight = leaves(input, input, weight)
    output = dropout_add_layer_norm(input, residual, 763, weight)
    output.backward(grad)
    loss = cross_entropy(logits, target, label_smoothing=0.1)
    loss.backward()
    param = residual.clone().requires_grad_()
    param.grad = grad
    FusedAdam([param], lr=0.1).step()
    results = (
        output,
        input.grad,
        loss,
        logits.grad,
        param,
        scaled_norms([grad], [], None),
        weight.grad,
    )
    return [result.detach() for result in results]


@pytest.mark.extended
def test_as_many_threads_as_torch_has(meeting, each_kind_of_team):
    torch.set_num_threads(3)
    assert all_meet(meeting, 3)
    assert not all_meet(meeting, 4, seconds=1)


@pytest.mark.skipif(sys.platform != "linux", reason="only there is torch sure to have OpenMP")
def test_torchs_pool_is_found():
    assert _team.team()[1]


def test_large_work_is_shared_and_small_work_is_not(monkeypatch):
    @ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
    def gomp_parallel(work, data, threads, flags):
        teams.append(threads)
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(work)(data)

    teams, address = [], ctypes.cast(gomp_parallel, ctypes.c_void_p).value
    monkeypatch.setattr(_team, "_gomp_parallel", lambda: address)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 5)
    input, residual, grad, weight, target = make_inputs()
    run_every_op(input[:2], residual[:2], grad[:2], weight, target[:2])
    assert teams == []
    run_every_op(input, residual, grad, weight, target)
    assert teams == [5] * 6  # the norm and the loss both ways, Adam, and the gradient norm


def test_only_weight_gradients_depend_on_the_number_of_threads(native, each_kind_of_team):
    inputs, results = make_inputs(), []
    for threads in (1, 2, 2):
        torch.set_num_threads(threads)
        results.append(run_every_op(*inputs))
    alone, shared, again = results
    assert all(map(torch.equal, shared, again))
    assert all(map(torch.equal, shared[:-1], alone[:-1]))
    assert_close(shared[-1], alone[-1].double())
    native.assert_ran("normalization/backward", "xentropy/backward", "optimizers/adam")


def test_several_python_threads_at_once(native):
    inputs = [make_inputs() for _ in range(4)]
    torch.set_num_threads(2)
    expected = [run_every_op(*one) for one in inputs]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda one: run_every_op(*one), inputs))
    for ours, theirs in zip(results, expected, strict=True):
        assert all(map(torch.equal, ours, theirs))
    native.assert_ran("normalization/backward", "xentropy/backward", "optimizers/adam")


def test_a_forked_child_still_has_threads(meeting):
    torch.set_num_threads(2)
    assert all_meet(meeting, 2)  # starts the pool, whose threads a fork leaves behind
    values = torch.randn(2**18)
    expected = scaled_norms([values], [], None).item()
    child = Child(lambda: (all_meet(meeting, 2), scaled_norms([values], [], None).item()))
    assert child.result() == (True, expected)


def test_the_gil_is_released(meeting):
    count = torch.tensor(0)
    with ThreadPoolExecutor(1) as pool:
        met = pool.submit(meeting.call, "meet", count, 1, 2, PATIENCE)
        wait_until(lambda: count == 1)
        count += 1  # while the kernel runs
        assert met.result()


def test_subnormals_are_flushed_only_where_eps_hides_them(each_kind_of_team):
    def decayed_moment(eps):
        param = torch.nn.Parameter(torch.zeros(2**18))
        param.grad, optimizer = torch.zeros_like(param), FusedAdam([param], eps=eps)
        optimizer.state[param]["exp_avg_sq"].copy_(values)
        with use_backend("simd"):
            optimizer.step()
        return optimizer.state[param]["exp_avg_sq"].view(torch.int32)

    torch.set_num_threads(2)
    values = torch.full((2**18,), 1e-40)
    assert not decayed_moment(1e-8).any()
    assert (values * 2).view(torch.int32).all()  # on the same two threads
    assert decayed_moment(1e-30).all()


def test_the_binding_refuses_what_it_cannot_read():
    for tensor in (torch.ones(2, dtype=torch.float64), torch.ones(2, device="meta")):
        with pytest.raises(TypeError, match="take CPU tensors of"):
            scaled_norms([tensor], [], None)
    freed = torch.ones(2)
    freed.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="freed"):
        scaled_norms([freed], [], None)

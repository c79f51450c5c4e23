import copy
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from halfstep.amp import DivergenceError, LossScaler, MixedPrecision
from halfstep.amp.forward import wrapping_order
from halfstep.optimizers import FusedAdam
from tests.amp.distributed.runs import Model, Run
from tests.amp.models import ADAMS, Net
from tests.optimizers.reference import assert_identical
from tests.support.backends import use_backend
from tests.support.compare import assert_close
from tests.support.ranks import on_cpu_backends, run_ranks

CASES = [(kind, level) for kind in ADAMS for level in ("O1", "O2")]


def train(backend, spread):
    # Each rank starts from other weights, and DDP gives it those of the first.
    runs = [Run(*case, spread, seed=dist.get_rank() if spread else 0) for case in CASES]
    results = [(run.train(range(5)), run.state()) for run in runs]
    backend.assert_ran("amp/scaled_norms", "optimizers/adam")
    return results


@pytest.mark.extended
@on_cpu_backends
def test_two_ranks_with_no_sync_equal_one_process_bit_for_bit(backend):
    with use_backend(backend) as chosen:
        expected = train(chosen, None)
    assert expected[0][0][:, 0].tolist() == [0, 1, 0, 0, 0]
    assert_identical(run_ranks(2, backend, train, "ddp"), [expected] * 2)


def real_gradients(backend, spread):
    torch.manual_seed(0)
    inputs, labels, results = torch.randn(8, 6), torch.randn(8, 3), []
    for level in ("O1", "O2"):
        model = Net()
        mp = MixedPrecision(model, FusedAdam(model.parameters()), level, loss_scale=128)
        wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True) if spread else model
        part = slice(dist.get_rank(), None, 2) if spread else slice(None)
        mp.backward(wrapped(inputs[part], labels[part]))
        mp.unscale_()
        results.append(torch.cat([master.grad.flatten() for master in mp.master_params()]))
        for _ in range(3):
            assert not mp.step().skipped
            mp.backward(wrapped(inputs[part], labels[part]))
    return results, mp.fp32_state_dict()


@on_cpu_backends
def test_gradients_of_a_real_network_are_averaged(backend):
    first, second = run_ranks(2, backend, real_gradients, True)
    assert_identical(first, second)
    for grads, expected in zip(first[0], real_gradients(None, False)[0], strict=True):
        # Each rank's part is rounded to fp16, and so is their sum.
        assert (grads - expected).abs().max() <= 2**-9 * expected.abs().max()


def disagree(backend):
    """With no DDP to share the gradients, only halfstep's own reduction makes ranks agree."""
    is_last = dist.get_rank() == 1
    for kind in ADAMS:
        run = Run(kind, "O2")
        before = run.mp.fp32_state_dict()
        run.backward(0, math.inf if is_last else 1.0)
        assert run.mp.step()[::2] == (True, 32)
        if is_last:  # the other has no gradients
            run.backward(0, math.nan)
        assert run.mp.step()[::2] == (True, 16)
        assert_identical(run.mp.fp32_state_dict(), before)
        for _ in range(2):
            if is_last:
                run.backward(0)
            result = run.mp.step()
        assert result[::2] == (False, 32)

        param, scaler = nn.Parameter(torch.ones(3)), LossScaler(2.0, max_skipped_steps=1)
        optimizer = kind([param])
        param.grad = torch.full((3,), math.inf if is_last else 1.0)
        scaler.step(optimizer)
        scaler.update()
        scaler.step(optimizer)
        with pytest.raises(DivergenceError, match="parameter 0" if is_last else "another rank"):
            scaler.update()
        assert param.eq(1).all()

    own_group = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]
    param, scaler = nn.Parameter(torch.ones(3)), LossScaler(2.0, process_group=own_group)
    param.grad = torch.full((3,), math.inf if is_last else 2.0)
    scaler.step(FusedAdam([param], lr=0.5))
    assert_close(param, torch.full((3,), 1.0 if is_last else 0.5).double())
    backend.assert_ran("amp/scaled_norms")


@on_cpu_backends
def test_ranks_skip_together_and_keep_one_scale(backend):
    run_ranks(2, backend, disagree)


def wrap_too_early(backend):
    order = r"MixedPrecision\(model, optimizer\) first, then DistributedDataParallel"
    part = (unseen := DistributedDataParallel(Model())).module.layers[0]
    MixedPrecision(part, FusedAdam(part.parameters()), "O2")
    with pytest.raises(ValueError, match=order):
        unseen([1])

    # Now that a model has been cast, each DDP is noticed as it is built.
    for level, dtype, given in [
        ("O1", torch.float32, lambda ddp: ddp),
        ("O2", torch.float32, lambda ddp: ddp),
        ("O2", torch.float32, lambda ddp: torch.compile(ddp, backend="eager")),
        ("O2", torch.float32, lambda ddp: ddp.module),
        ("O2", torch.float32, lambda ddp: ddp.module.layers[0]),
        ("O1", torch.bfloat16, lambda ddp: ddp.module),  # O1 would widen it
    ]:
        ddp = DistributedDataParallel(Model().to(dtype))
        with pytest.raises(ValueError, match=order):
            MixedPrecision(given(ddp), FusedAdam(ddp.parameters()), level)
        assert {param.dtype for param in ddp.parameters()} == {dtype}


@pytest.mark.extended
def test_wrong_order_is_refused_with_the_right_one_named():
    run_ranks(2, "torch", wrap_too_early)


def meet_wrappers_that_were_not_seen_built(backend):
    for level, model in [("O2", Model()), ("O0", Model().bfloat16())]:
        early = DistributedDataParallel(model)
        wrapping_order._wrappers.clear()  # as if no model had been cast before
        MixedPrecision(model, FusedAdam(early.parameters()), level)
        with pytest.raises(ValueError, match="first, then DistributedDataParallel"):
            early([1])
        model.compile(backend="eager")
        with pytest.raises(ValueError, match="first, then DistributedDataParallel"):
            early([1])
    emptied = DistributedDataParallel(Model())
    del emptied.module  # this must not disturb other models

    # Each rank starts from other weights, so the masters agree only if they are sent.
    run = Run(FusedAdam, "O2", "ddp", seed=dist.get_rank())
    run.mp, run.wrapped = copy.deepcopy((run.mp, run.wrapped))
    run.train(range(1))
    return run.mp.fp32_state_dict()


def test_a_wrapper_from_before_any_cast_is_refused_and_a_copied_one_is_served():
    assert_identical(*run_ranks(2, "torch", meet_wrappers_that_were_not_seen_built))

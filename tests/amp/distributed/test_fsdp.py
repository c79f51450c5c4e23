import math

import pytest
import torch
import torch.distributed as dist

from halfstep.amp import MixedPrecision
from halfstep.optimizers import FusedAdam
from tests.amp.distributed.runs import Model, Run, flat_weights, shard, whole
from tests.amp.models import ADAMS
from tests.optimizers.reference import assert_identical
from tests.support.compare import assert_close
from tests.support.ranks import on_cpu_backends, run_ranks

pytestmark = pytest.mark.extended


def train(backend, mesh_shape):
    results = []
    for kind in ADAMS:
        run = Run(kind, "O1", "fsdp", mesh_shape=mesh_shape)
        history = run.train(range(5))

        # An overflow that only one shard on one rank holds.
        run.backward(5)
        if dist.get_rank() == 1:
            run.model.layers[0].weight.grad.to_local()[0, 0] = math.inf
        assert run.mp.step().skipped

        run.backward(5)
        run.mp.unscale_()
        norm = torch.nn.utils.clip_grad_norm_(run.mp.master_params(), 0.5).full_tensor()
        run.mp.step()
        results.append((history, norm, flat_weights(run)))
    backend.assert_ran("amp/scaled_norms", "optimizers/adam")
    return results


@on_cpu_backends
@pytest.mark.parametrize("mesh_shape", [(2,), (3, 1)], ids=["sharded", "replicated"])
def test_ranks_follow_one_process(backend, mesh_shape):
    first, *others = run_ranks(math.prod(mesh_shape), backend, train, mesh_shape)
    assert_identical(others, [first] * len(others))
    for kind, (history, norm, weights) in zip(ADAMS, first, strict=True):
        alone = Run(kind, "O1")
        expected = alone.train(range(5)).double()
        assert_close(history, expected, terms=expected.abs())
        alone.backward(5)
        alone.mp.unscale_()
        assert_close(norm, torch.nn.utils.clip_grad_norm_(alone.mp.master_params(), 0.5).double())
        alone.mp.step()
        assert_close(weights, flat_weights(alone).double())


def train_16_bit_shards(backend, sharded):
    torch.manual_seed(0)
    model = shard(Model().bfloat16()) if sharded else Model().bfloat16()
    optimizer = FusedAdam(model.parameters(), lr=1e-3)
    for step in range(3):
        model([step, step + 1]).backward()
        optimizer.step()
        optimizer.zero_grad()
    if sharded:
        backend.assert_ran("optimizers/adam")
    return torch.cat([whole(state["master"]).flatten() for state in optimizer.state.values()])


@on_cpu_backends
def test_fused_adam_keeps_masters_of_16_bit_shards(backend):
    for masters in run_ranks(2, backend, train_16_bit_shards, True):
        assert_close(masters, train_16_bit_shards(None, False).double())


def shard_out_of_order(backend):
    order = "call fully_shard first, with a MixedPrecisionPolicy, then build the optimizer"
    for level in ("O2", "O3"):
        model = shard(Model())
        with pytest.raises(ValueError, match=f"cannot cast sharded parameters.*{order}"):
            MixedPrecision(model, FusedAdam(model.parameters()), level)

    model = Model()
    optimizer = FusedAdam(model.parameters())
    with pytest.raises(ValueError, match=f"before the model was sharded.*{order}"):
        MixedPrecision(shard(model), optimizer)

    for level in ("O1", "O2"):
        run = Run(FusedAdam, level)
        run.model.layers.append(Model())
        shard(run.model.layers[-1])  # only a part: the optimizer still finds gradients
        run.backward(0)
        with pytest.raises(ValueError, match=order):
            run.mp.step()


def test_wrong_order_is_refused_with_the_right_one_named():
    run_ranks(2, "torch", shard_out_of_order)

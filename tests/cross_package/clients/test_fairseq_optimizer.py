"""The step from ``multiply_grads`` to ``zero_grad``, against fairseq on the same gradients."""

import copy
import functools
import gzip
import sys
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from fairseq.trainer import Trainer
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from halfstep.integrations.fairseq import enable
from halfstep.optimizers.planner import Planner
from tests.cross_package.clients.fairseq_optimizers import (
    WITH_MASTERS,
    Criterion,
    Model,
    Task,
    assert_same,
    assert_same_step,
    config_of,
    grads_of,
    on_each_backend,
    pair,
    plain_fairseq,  # noqa: F401
    precision_of,
    sample,
    state_of,
    take_step,
)
from tests.support.ranks import run_ranks
from tools.simulated_cuda import is_simulated


@on_each_backend()
@pytest.mark.parametrize("clip", [0.0, 8.0])
def test_steps_are_fairseqs(backend, precision, clip):
    ours, plain = pair(backend, precision, clip, ema__store_ema=True, ema__ema_fp32=True)
    steps = [
        [sample(0, unused=1)],
        [sample(1), sample(2, unused=3)],  # as with --update-freq
        [sample(3, factor=0.1, unused=0)],
        [sample(4, size=torch.tensor(3))],
        [sample(5)],
    ]
    clipped = []
    for samples in steps:
        clipped.append(assert_same_step(ours, plain, precision, *samples).get("clip"))
        if precision == "fp32" or precision in WITH_MASTERS:
            assert_same(*(grads_of(each.get_model().parameters()) for each in (ours, plain)))
    assert clipped == ([100, 0, 0, 100, 100] if clip else [None] * 5)
    rounding = next(ours.get_model().parameters()).dtype
    assert_same(ours.ema.fp32_params, plain.ema.fp32_params, rounding)
    backend.assert_ran("amp/scaled_norms", "optimizers/adam")


class LargeOps(TorchDispatchMode):
    """Counts torch's ops that read or write the values of the largest parameter's tensors."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, op, _, args=(), kwargs=None):
        if not op.is_view and any(
            torch.is_tensor(a) and a.numel() > 4000 for a in tree_leaves(args)
        ):
            self.counts[op.overloadpacket.__name__] += 1
        return op(*args, **(kwargs or {}))


@on_each_backend()
def test_a_step_is_one_norm_pass_and_one_adam_pass(backend, precision):
    ours, _ = pair(backend, precision, clip=0.0 if precision in ("fp32", "amp") else 1.0)
    ops, backward = LargeOps(), ours.optimizer.backward
    with ops:  # a plan holds only under the same modes
        take_step(ours, sample(0))
    backend.launches.clear()

    def count_what_follows(loss):
        backward(loss)
        ops.counts.clear()

    ours.optimizer.backward = count_what_follows
    with ops, mock.patch.object(Planner, "plan", side_effect=AssertionError("planned again")):
        take_step(ours, sample(1))
        ours.zero_grad()
    if backend.has_kernels:
        assert not ops.counts.keys() - {"new_empty"}
        launches = {path.rpartition(".")[0]: n for path, n in backend.launches.items()}
        assert (launches["amp/scaled_norms"], launches["optimizers/adam"]) == (1, 1)
    assert all(master.grad is None for master in ours.optimizer.optimizer.param_groups[0]["params"])


@on_each_backend("fp16", "flat-fp16", "efficient-fp16", "amp")
@pytest.mark.parametrize("clip", [0.0, 8.0])
def test_an_overflow_is_skipped_and_the_scale_moves_alike(backend, precision, clip):
    ours, plain = pair(backend, precision, clip)
    factors = [1, float("inf"), 1, float("nan"), 1, 1, 1, 1]
    scales = [
        assert_same_step(ours, plain, precision, sample(seed, factor))["loss_scale"]
        for seed, factor in enumerate(factors)
    ]
    assert ours.get_num_updates() == 6
    assert min(scales) <= 2
    if precision == "amp":
        assert ours.optimizer.scaler.state_dict() == plain.optimizer.scaler.state_dict()


@on_each_backend("fp32", "bf16", "efficient-bf16")
@pytest.mark.parametrize("factor", [float("nan"), 1.5e38 if is_simulated() else 1e30])
def test_a_norm_that_is_not_finite_stops_the_run(backend, precision, factor, tmp_path):
    """Large gradients count too, once their squares overflow. The simulated device's cannot."""
    ours, plain = pair(backend, precision, 8.0, checkpoint__save_dir=str(tmp_path))
    assert_same_step(ours, plain, precision, sample(0))
    for trainer in (plain, ours):
        (tmp_path / "crash.pt").unlink(missing_ok=True)
        with pytest.raises(FloatingPointError, match="Nan/Inf"):
            take_step(trainer, sample(1, factor))
        assert (tmp_path / "crash.pt").exists()
    assert_same(state_of(ours), state_of(plain), precision_of(precision))


@on_each_backend()
def test_each_resumes_the_others_state(backend, precision):
    ours, plain = pair(backend, precision, 8.0, common__fp16_scale_window=100)
    assert_same_step(ours, plain, precision, sample(0))
    take_step(plain, sample(1))  # so that loading has to change something
    for loader, saver in [(ours, plain), (plain, ours)]:
        loader.get_model().load_state_dict(saver.get_model().state_dict())
        loader.optimizer.load_state_dict(copy.deepcopy(saver.optimizer.state_dict()))
        loader.set_num_updates(saver.get_num_updates())
        for own, other in zip(state_of(loader)[1], state_of(saver)[1], strict=True):
            own.data.copy_(other)
        assert_same_step(ours, plain, precision, sample(2))


def trainer_with(optimizer, device_type, precision):
    enable()
    cfg = config_of(device_type, precision, (("optimizer___name", optimizer),))
    trainer = Trainer(cfg, Task(cfg.task), Model(), Criterion(None))
    assert trainer.optimizer
    return trainer


@on_each_backend("fp16", "efficient-fp16")
@pytest.mark.parametrize("optimizer", ["adam", "compact_adam"])
def test_the_state_of_an_earlier_release_resumes(backend, precision, optimizer):
    """Commit 0831931 saved after sample 0, and recorded the weights after resuming on sample 1."""
    with gzip.open(Path(__file__).with_name("fairseq_0831931.pt.gz")) as file:
        saved = torch.load(file, weights_only=True)[f"{optimizer} {precision}"]
    trainer = trainer_with(optimizer, backend.device.type, precision)
    trainer.get_model().load_state_dict(saved["model"])
    trainer.reinitialize()
    assert type(trainer.optimizer).__name__ == saved["name"]
    trainer.optimizer.load_state_dict(copy.deepcopy(saved["optimizer"]))
    states = trainer.optimizer.state_dict()["state"], saved["optimizer"]["state"]
    torch.testing.assert_close(*states, rtol=0, atol=0, check_device=False)
    take_step(trainer, sample(1))
    assert_same(dict(trainer.get_model().state_dict()), saved["resumed"])
    backend.assert_ran(f"optimizers/{optimizer}")


@on_each_backend("fp32", "bf16")
def test_bmuf_steps_as_in_fairseq(backend, precision):
    ours, plain = pair(backend, precision, 8.0, optimization__use_bmuf=True)
    for seed in range(2):
        assert_same_step(ours, plain, precision, sample(seed))
    backend.assert_ran("amp/scaled_norms", "optimizers/adam")


@on_each_backend("fp16")
def test_the_parameter_that_overflowed_is_still_named(backend, precision, caplog):
    ours, _ = pair(backend, precision, optimization__debug_param_names=True)
    with caplog.at_level("INFO"):
        take_step(ours, sample(0, float("inf"), unused=1))
    assert "overflow in param weights.0" in caplog.text
    assert "overflow in param weights.1" not in caplog.text


def train_on_a_rank(backend):
    def without_devices(device_ids, output_device, **options):
        return nn.parallel.DistributedDataParallel(**options)

    wrapping, rank = sys.modules["fairseq.models.distributed_fairseq_model"], dist.get_rank()
    wrapping.DistributedDataParallel = without_devices  # fairseq names a GPU
    wrapping.LegacyDistributedDataParallel = functools.partial(
        lambda kind, **options: kind(**{**options, "buffer_size": 1000}),
        wrapping.LegacyDistributedDataParallel,
    )
    sys.modules["fairseq.optim.adam"].get_fused_adam_class = lambda: None
    weights = []
    for ddp_backend, bucket_views in [
        ("pytorch_ddp", False),
        ("c10d", True),
        ("legacy_ddp", False),
    ]:
        for precision in ("fp32", "fp16", "efficient-fp16"):
            settings = {
                "distributed_training__distributed_world_size": 2,
                "distributed_training__ddp_backend": ddp_backend,
                "distributed_training__gradient_as_bucket_view": bucket_views,
            }
            ours, plain = pair(backend, precision, 4.0, **settings)
            for step in range(3):
                samples = [sample(4 * step + 2 * rank + each) for each in range(2)]
                assert_same_step(ours, plain, precision, *samples)
            weights += [weight.detach() for weight in ours.get_model().parameters()]
    backend.assert_ran("amp/scaled_norms", "optimizers/adam")
    return weights


@pytest.mark.parametrize("backend", ["emulator"])
def test_two_ranks_step_as_in_fairseq(backend):
    first, second = run_ranks(2, backend, train_on_a_rank)
    assert all(map(torch.equal, first, second))

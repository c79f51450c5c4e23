import atexit
import contextlib
import gc
import math
import sys
import weakref
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from halfstep.amp import DivergenceError, LossScaler, MixedPrecision, TensorBoardLogger
from halfstep.optimizers import FusedAdam
from tests.amp.models import ADAMS, Run, Weights
from tests.support.backends import AVAILABLE
from tests.support.device_features import CudaFeatures, EmulatedFeatures

CPU = torch.device("cpu")


class Events:
    """A folder's event files, as TensorBoard reads them."""

    def __init__(self, folder):
        from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

        self._reader = EventAccumulator(str(folder), {"scalars": 0, "histograms": 0}).Reload()
        self.histogram_tags = set(self._reader.Tags()["histograms"])

    def scalars(self, tag):
        return [(event.step, event.value) for event in self._reader.Scalars(tag)]

    def steps(self, tag):
        return [step for step, _ in self.scalars(tag)]

    def exponents(self, layer):
        """For each step, how many values lie in each [2^n, 2^(n+1))."""
        found = {}
        for event in self._reader.Histograms(f"gradient_exponents/{layer}"):
            bins = event.histogram_value
            pairs = zip(bins.bucket_limit, bins.bucket, strict=True)
            found[event.step] = {limit - 1: count for limit, count in pairs if count}
            assert (bins.min, bins.max - 1) == (min(found[event.step]), max(found[event.step]))
            assert bins.num == sum(bins.bucket)
        return found


def attach(*arguments, **options):
    return contextlib.closing(TensorBoardLogger(*arguments, **options))


@pytest.mark.parametrize("optimizer", ADAMS)
@pytest.mark.parametrize("unscales", [False, True])
def test_every_step_is_written(tmp_path, optimizer, unscales):
    run, norms = Run(CPU, optimizer=optimizer), []
    with attach(run.mp, tmp_path, every=3):
        for step in range(1, 8):
            run.mp.backward(run.loss(step) * (math.inf if step in (2, 3) else 1))
            if unscales:
                run.mp.unscale_()
            norms.append((step, run.mp.step().grad_norm.item()))
        assert Events(tmp_path).steps("amp/loss_scale") == [1, 2, 3, 4, 5, 6]

    events = Events(tmp_path)
    scales = [1024, 512, 256, 256, 256, 512, 512]
    assert events.scalars("amp/loss_scale") == list(enumerate(scales, 1))
    assert events.scalars("amp/skipped_steps") == list(enumerate([0, 1, 2, 2, 2, 2, 2], 1))
    assert events.scalars("amp/grad_norm") == [norms[0], *norms[3:]]
    assert events.histogram_tags == {f"gradient_exponents/{n}" for n in ("first", "norm", "last")}
    assert events.steps("gradient_underflow/last") == [3, 6]


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("optimizer", ADAMS)
def test_histograms_count_every_scaled_gradient_of_a_layer(tmp_path, level, optimizer):
    run = Run(CPU, level, optimizer)
    with attach(run.mp, tmp_path, every=1):
        run.mp.backward(run.loss(0))
        values = [
            value for p in run.model.first.parameters() for value in p.grad.flatten().tolist()
        ]
        run.mp.step()
    expected = Counter(math.floor(math.log2(abs(value) * 1024)) for value in values if value)
    assert len(expected) > 3
    assert Events(tmp_path).exponents("first") == {1: expected}


def test_underflow_at_the_edges_of_fp16(tmp_path):
    model = Weights(CPU, (8,), (2,), (0,), (2,))
    mp = MixedPrecision(model, FusedAdam(model.parameters()), "O1", loss_scale=4.0)
    scaled = [0, 2**-130, -(2**-25), 0.999 * 2**-14, 2**-14, -1.5, math.inf, math.nan]
    with attach(mp, tmp_path, every=1):
        mp.backward(model([torch.tensor(scaled) / 4, torch.zeros(2), torch.zeros(0), None]))
        mp.step()
    events = Events(tmp_path)
    assert events.exponents("0") == {1: {-130: 1, -25: 1, -15: 1, -14: 1, 0: 1}}
    assert events.scalars("gradient_underflow/0") == [(1, 4 / 8)]
    assert events.scalars("gradient_zeros/0") == [(1, 1 / 8)]
    assert events.scalars("gradient_zeros/1") == [(1, 1)]
    assert events.histogram_tags == {"gradient_exponents/0"}


def test_large_sparse_and_foreign_parameters(tmp_path):
    model, foreign = nn.Sequential(nn.Embedding(9, 4, sparse=True)), torch.ones(2**20 + 3)
    optimizer = torch.optim.SGD([*model.parameters(), foreign.requires_grad_()], lr=0.1)
    mp = MixedPrecision(model, optimizer, "O1", loss_scale=8.0)
    with attach(mp, tmp_path, every=1):
        mp.backward(model(torch.tensor([1, 1, 5])).sum() + foreign.sum())
        mp.step()
    assert Events(tmp_path).exponents("0") == {1: {3: 4, 4: 4}}
    assert Events(tmp_path).exponents("outside_the_model") == {1: {3: 2**20 + 3}}


def test_training_is_unchanged(tmp_path):
    plain, logged = Run(CPU).train(range(4), overflow_at=1), Run(CPU)
    with attach(logged.mp, tmp_path, every=1):
        logged.train(range(4), overflow_at=1)
    assert all(map(torch.equal, plain.mp.master_params(), logged.mp.master_params()))


@pytest.mark.parametrize(
    "backend", [name for name in AVAILABLE if name in ("emulator", "cuda")], indirect=True
)
def test_only_every_nth_step_waits_for_the_device(backend, tmp_path):
    pytest.importorskip("tensorboard")  # the GPU check runs with pytest alone
    features = CudaFeatures() if backend.name == "cuda" else EmulatedFeatures()
    scaler = LossScaler(1024.0, max_skipped_steps=None)
    run = Run(backend.device, loss_scale=scaler).train([0])  # takes the first-use checks

    def step_without_sync():
        run.mp.backward(run.loss(0))
        with features.forbid_syncs():
            run.mp.step()

    with attach(run.mp, tmp_path, every=4):
        step_without_sync()
        step_without_sync()
        with pytest.raises(RuntimeError, match="synchronizing"):
            step_without_sync()
    assert Events(tmp_path).steps("amp/grad_norm") == [2, 3]
    backend.assert_ran("amp/scaled_norms", "optimizers/adam")


def test_nothing_is_read_during_graph_capture(tmp_path):
    run = Run(CPU)
    with attach(run.mp, tmp_path, every=1):
        with (
            mock.patch("torch.cuda.is_initialized", return_value=True),
            mock.patch("torch.cuda.is_current_stream_capturing", return_value=True),
        ):
            run.train([0])
        run.train([1])
    assert Events(tmp_path).steps("amp/loss_scale") == [2]
    assert Events(tmp_path).steps("gradient_zeros/last") == [2]


def test_a_resumed_run_goes_on_counting(tmp_path):
    run = Run(CPU)
    with attach(run.mp, tmp_path, every=2):
        run.load(Run(CPU).train(range(3)).state()).train(range(2))
    assert Events(tmp_path).steps("amp/loss_scale") == [4, 5]
    assert Events(tmp_path).steps("gradient_zeros/last") == [4]


def test_the_step_that_diverges_is_written(tmp_path):
    run = Run(CPU, loss_scale=LossScaler(1.0, max_skipped_steps=2))
    with pytest.raises(DivergenceError), attach(run.mp, tmp_path):
        run.train([0, 0, 0], overflow_at=0)
    assert Events(tmp_path).scalars("amp/skipped_steps") == [(1, 1), (2, 2)]


def test_close_detaches_and_leaves_your_writer_open(tmp_path):
    from torch.utils.tensorboard import SummaryWriter

    run = Run(CPU)
    with SummaryWriter(tmp_path) as writer:
        with attach(run.mp, writer) as logger:
            run.train([0])
        logger.close()
        run.train([1])
        assert writer.file_writer is not None
    assert Events(tmp_path).steps("amp/loss_scale") == [1]


def test_an_open_logger_does_not_keep_the_model_alive(tmp_path):
    run = Run(CPU)
    with attach(run.mp, tmp_path, every=1):
        weight = weakref.ref(run.train([0]).model.first.weight)
        del run
        gc.collect()
        assert weight() is None


def test_rank_zero_alone_writes_and_exit_writes_the_rest(tmp_path, monkeypatch):
    def train(rank):
        atexit._clear()  # a forked process has pytest's handlers, and runs none by itself
        store = dist.FileStore(str(tmp_path / "store"), 2)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
        TensorBoardLogger(run.mp, tmp_path / f"rank{rank}", every=2)
        for step in range(3):
            bias = run.model.last.bias
            bias.grad = torch.full_like(bias, math.inf if (rank, step) == (1, 2) else 1)
            run.mp.step()
        dist.destroy_process_group()
        atexit._run_exitfuncs()

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    run = Run(CPU)
    torch.multiprocessing.start_processes(train, nprocs=2, start_method="fork")
    assert Events(tmp_path / "rank0").scalars("amp/skipped_steps") == [(1, 0), (2, 0), (3, 1)]
    assert not (tmp_path / "rank1").exists()


def test_torchruns_rank_counts_before_there_is_a_process_group(tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    run = Run(CPU)
    with attach(run.mp, tmp_path, every=1):
        run.train([0])
    assert not list(tmp_path.iterdir())


def test_missing_extra(tmp_path, monkeypatch):
    for name in list(sys.modules):
        if name.startswith(("tensorboard", "torch.utils.tensorboard")):
            monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    run = Run(CPU)
    with pytest.raises(ImportError, match=r'pip install "\.\[tensorboard\]"'):
        TensorBoardLogger(run.mp, tmp_path, every=1)
    run.train([0])
    assert not list(tmp_path.iterdir())


def test_bad_arguments(tmp_path):
    run = Run(CPU)
    with pytest.raises(TypeError, match="mp must be a MixedPrecision"):
        TensorBoardLogger(run.model, tmp_path)
    with pytest.raises(TypeError, match="destination must be a path or a SummaryWriter"):
        TensorBoardLogger(run.mp, None)
    for every in (0, 1.5):
        with pytest.raises(ValueError, match="every must be"):
            TensorBoardLogger(run.mp, tmp_path, every)
    assert not list(tmp_path.iterdir())
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="file"):
        TensorBoardLogger(run.mp, tmp_path / "file")

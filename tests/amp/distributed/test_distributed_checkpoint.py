"""torch.distributed.checkpoint saves on two ranks, and loads into fresh objects on any number."""

import itertools

import pytest
import torch

from halfstep.optimizers import FusedAdam
from tests.amp.distributed.runs import Run, flat_weights, whole
from tests.amp.models import ADAMS
from tests.amp.test_checkpoints import TORCH_OPTIMIZERS
from tests.amp.test_optimizer_kinds import Run as EmbeddingRun
from tests.optimizers.reference import assert_identical
from tests.support.compare import assert_close
from tests.support.ranks import on_cpu_backends, run_ranks

pytestmark = pytest.mark.extended

CASES = [(kind, *rest) for kind in ADAMS for rest in (("O1", "fsdp"), ("O2", "ddp"))]


def save(backend, folder):
    import torch.distributed.checkpoint as dcp

    results = []
    for number, case in enumerate(CASES):
        run = Run(*case)
        run.train(range(3))
        dcp.save(run.state(), checkpoint_id=folder / str(number))
        saved = whole(run.state())
        results.append((saved, run.train(range(3, 5)), flat_weights(run)))
    return results


def load(backend, folder, spreads=True):
    import torch.distributed.checkpoint as dcp

    results = []
    for number, (kind, level, spread) in enumerate(CASES):
        run = Run(kind, level, spread if spreads else None, seed=1)
        state = run.state()
        dcp.load(state, checkpoint_id=folder / str(number))
        run.model.load_state_dict(state["model"])
        run.mp.load_state_dict(state["mp"])
        loaded = whole(run.state())
        results.append((loaded, run.train(range(3, 5)), flat_weights(run)))
    backend.assert_ran("amp/scaled_norms", "optimizers/adam")
    return results


@on_cpu_backends
def test_two_ranks_save_and_one_two_or_three_resume(backend, tmp_path):
    expected = run_ranks(2, backend, save, tmp_path)[0]
    assert_identical(run_ranks(2, backend, load, tmp_path), [expected] * 2)
    for results in (
        *run_ranks(3, backend, load, tmp_path),
        *run_ranks(1, backend, load, tmp_path, False),
    ):
        for (state, history, weights), unbroken in zip(results, expected, strict=True):
            assert_identical(state, unbroken[0])
            assert_close(history, unbroken[1].double(), terms=unbroken[1].abs())
            assert_close(weights, unbroken[2].double())


def resume_each_of_torch(backend, folder):
    import torch.distributed.checkpoint as dcp

    for number, case in enumerate(itertools.product(TORCH_OPTIMIZERS, (0, 2), ("O1", "O2"))):
        run, fresh = EmbeddingRun(*case), EmbeddingRun(case[0], 0, case[2], lr=0.5)
        dcp.save(run.state(), checkpoint_id=folder / str(number))
        dcp.load(state := fresh.state(), checkpoint_id=folder / str(number))
        assert_identical(fresh.load(state).train(2).state(), run.train(2).state(), str(case))


def test_each_optimizer_of_torch_resumes_in_fresh_objects(tmp_path):
    run_ranks(2, "torch", resume_each_of_torch, tmp_path)


def use_torch_helpers(backend, folder, saves):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    run = Run(FusedAdam, "O1", "fsdp", seed=int(saves))
    if saves:
        run.train(range(3))
    state = dict(zip(("model", "optim"), get_state_dict(run.model, run.optimizer), strict=True))
    if saves:
        dcp.save(state, checkpoint_id=folder)
    else:
        dcp.load(state, checkpoint_id=folder)
        set_state_dict(
            run.model,
            run.optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optim"],
        )
    return whole({"model": run.model.state_dict(), "optim": run.optimizer.state_dict()})


def test_fused_adam_with_get_state_dict_and_set_state_dict(tmp_path):
    expected = run_ranks(2, "torch", use_torch_helpers, tmp_path, True)[0]
    assert expected["optim"]["state"][0]["step"] == 2
    assert_identical(run_ranks(3, "torch", use_torch_helpers, tmp_path, False), [expected] * 3)


class Foreign(torch.optim.AdamW):
    """Stands for an optimizer from another library, whose first state cannot be foreseen."""


def load_what_cannot_fit(backend, folder):
    import torch.distributed.checkpoint as dcp

    run, fresh = Run(Foreign, "O2"), Run(Foreign, "O2")
    run.train(range(1))
    dcp.save(run.state(), checkpoint_id=folder)
    state = fresh.state()
    dcp.load(state, checkpoint_id=folder)
    with pytest.raises(ValueError, match=r"lacks the state of 'layers\.0\.weight'"):
        fresh.mp.load_state_dict(state["mp"])

    with pytest.raises(ValueError, match="not sharded, unlike its parameter"):
        Run(FusedAdam, "O1", "fsdp").mp.load_state_dict(Run(FusedAdam, "O1").mp.state_dict())


def test_state_that_would_be_lost_in_silence_is_refused(tmp_path):
    run_ranks(2, "torch", load_what_cannot_fit, tmp_path)

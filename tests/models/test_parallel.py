"""Fused models under nn.DataParallel and DistributedDataParallel."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

from halfstep.amp import MixedPrecision
from halfstep.models import fuse
from halfstep.optimizers import FusedAdam
from tests.models import decoders
from tests.models.encoders import (
    HAS_MODERNBERT,
    assert_near,
    assert_same_gradients,
    batch_for,
    exact_twin,
    on_cpu,
    tiny,
)
from tests.support.backends import ON_CUDA_DEVICE
from tests.support.ranks import one_rank, run_ranks

pytestmark = pytest.mark.filterwarnings("ignore:Was asked to gather along dimension 0")
on_a_gpu = pytest.mark.parametrize("backend", ON_CUDA_DEVICE, indirect=True)

CLASSIFIER, TAGGER = "BertForSequenceClassification", "BertForTokenClassification"
MASKED_LM, CAUSAL_LM = "BertForMaskedLM", "LlamaForCausalLM"
MODERNBERT = [f"Modern{name}" for name in (CLASSIFIER, MASKED_LM) if HAS_MODERNBERT]
TOLERANCES = {torch.float16: 0.02, torch.bfloat16: 0.15}


def case(name, device):
    """A model, and a batch with labels in both halves.

    A parameter of three elements comes first, so that a replica's copies of all the others are
    misaligned in their flat buffer.
    """
    if name == CAUSAL_LM:
        model = decoders.tiny(name, use_cache=False)  # DataParallel would gather a cache
        batch = batch_for("RobertaModel", "right", device)
        batch["labels"] = batch["input_ids"].where(batch["attention_mask"].bool(), -100)
    else:
        model, batch = tiny(name), batch_for(name, "right", device)
        if batch["labels"].dim() == 2:
            batch["labels"][:, 0] = 1
    model.offset = nn.Parameter(torch.zeros(3))
    return model, batch


def halves(batch):
    pairs = zip(*(tensor.chunk(2) for tensor in batch.values()), strict=True)
    return [dict(zip(batch, half, strict=True)) for half in pairs]


def launches_of(backend, work):
    """Those that only fused layers and losses make, however their weights are aligned."""
    backend.launches.clear()
    work()
    parts = ("attention_forward", "gelu", "activation", "xentropy/forward")
    return {path: n for path, n in backend.launches.items() if any(p in path for p in parts)}


def assert_like_unfused(
    parallel, model, twin, batch, tolerance=1e-4, backward=torch.Tensor.backward
):
    output = parallel(**batch)
    backward(output.loss.mean())
    expected = [twin(**half) for half in halves(on_cpu(batch))]
    losses = torch.stack([each.loss for each in expected])
    losses.mean().backward()
    assert_near(output.loss, losses, tolerance)
    assert_near(output.logits, torch.cat([each.logits for each in expected]), tolerance)
    model.offset.grad = None  # a broadcast gives an unused parameter zeros
    assert_same_gradients(model, twin, tolerance)


def assert_each_replica_is_fused(backend, parallel, model, batch):
    """Run it after the first-use checks, which two threads would miscount."""
    alone = launches_of(backend, lambda: [model(**half) for half in halves(batch)])
    together = launches_of(backend, lambda: parallel(**batch))
    assert bool(alone) == backend.has_kernels
    # A replica may launch more, since its logits are not deferred.
    assert all(together.get(path, 0) >= count for path, count in alone.items()), (together, alone)


@on_a_gpu
@pytest.mark.parametrize("name", [CLASSIFIER, TAGGER, MASKED_LM, CAUSAL_LM, *MODERNBERT])
def test_replicas_run_fused_and_give_the_unfused_results(backend, two_gpus, name):
    model, batch = case(name, backend.device)
    twin = exact_twin(model)
    parallel = nn.DataParallel(fuse(model.to(backend.device)), two_gpus)
    model(**batch)  # what a model has decided for itself must not reach its replicas
    assert_like_unfused(parallel, model, twin, batch)
    assert_each_replica_is_fused(backend, parallel, model, batch)

    with torch.no_grad():
        for param in (*model.parameters(), *twin.parameters()):
            param.mul_(0.9)
        logits = parallel.eval()(**batch).logits
        assert_near(logits, twin.eval()(**on_cpu(batch)).logits)


@on_a_gpu
def test_replicas_that_return_a_cache_give_the_unfused_results(backend, two_gpus):
    model, batch = case(CAUSAL_LM, backend.device)
    model.config.use_cache = True
    twin = exact_twin(model)
    parallel = nn.DataParallel(fuse(model.to(backend.device)), two_gpus)
    assert_like_unfused(parallel, model, twin, batch)
    assert parallel(**batch).past_key_values.get_seq_length() == batch["input_ids"].shape[1]


@on_a_gpu
def test_replicas_draw_their_own_dropout_masks(backend, two_gpus):
    model = fuse(tiny(TAGGER, dropout=0.1).to(backend.device))
    model.dropout.p = model.bert.embeddings.dropout.p = 0.0  # only the fused layers' is left
    batch = {k: torch.cat([v, v]) for k, v in batch_for(TAGGER, "full", backend.device).items()}
    first, second = nn.DataParallel(model, two_gpus)(**batch).logits.chunk(2)
    assert (first != second).all()


@on_a_gpu
@pytest.mark.parametrize("name", [CLASSIFIER, CAUSAL_LM])
def test_replicas_with_lora(backend, two_gpus, name):
    peft = pytest.importorskip("peft")
    model, batch = case(name, backend.device)
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False))
    twin = exact_twin(model)
    parallel = nn.DataParallel(fuse(model.to(backend.device)), two_gpus)
    assert_like_unfused(parallel, model, twin, batch)
    assert_each_replica_is_fused(backend, parallel, model, batch)


@on_a_gpu
@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("name", [CLASSIFIER, MASKED_LM])
def test_replicas_with_gradient_checkpointing(backend, two_gpus, name, reentrant):
    model, batch = case(name, backend.device)
    twin = exact_twin(model)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    parallel = nn.DataParallel(fuse(model.to(backend.device)), two_gpus)
    assert_like_unfused(parallel, model, twin, batch)
    assert_each_replica_is_fused(backend, parallel, model, batch)


@on_a_gpu
@pytest.mark.parametrize(
    ("name", "level", "dtype", "wraps_first"),
    [
        (CLASSIFIER, "O1", torch.float16, False),
        (CLASSIFIER, "O2", torch.float16, False),
        (CLASSIFIER, "O1", torch.bfloat16, True),
        (TAGGER, "O2", torch.bfloat16, True),
        (MASKED_LM, "O1", torch.float16, True),
        (CAUSAL_LM, "O1", torch.bfloat16, False),
    ],
    ids=str,
)
def test_replicas_with_mixed_precision(backend, two_gpus, name, level, dtype, wraps_first):
    model, batch = case(name, backend.device)
    twin = exact_twin(model)
    parallel = nn.DataParallel(fuse(model.to(backend.device)), two_gpus)
    optimizer = FusedAdam(model.parameters())
    mp = MixedPrecision(
        parallel if wraps_first else model, optimizer, level, dtype=dtype, loss_scale=64
    )
    assert_like_unfused(parallel, model, twin, batch, TOLERANCES[dtype], mp.backward)
    assert not mp.step().skipped
    assert_each_replica_is_fused(backend, parallel, model, batch)

    seen = []  # torch gives its threads autocast's default dtype, whatever the caller's is
    last = [module for module in model.modules() if isinstance(module, nn.Linear)][-1]
    last.register_forward_hook(lambda module, args, output: seen.append(output.dtype))
    parallel(**batch)
    assert seen == [dtype] * 2


@on_a_gpu
@pytest.mark.parametrize("name", [CLASSIFIER, MASKED_LM, CAUSAL_LM])
def test_the_trainer_wraps_the_model_by_itself(backend, two_gpus, tmp_path, name):
    if two_gpus != [0, 1] or torch.cuda.device_count() > 2:
        pytest.skip("needs exactly two GPUs")
    pytest.importorskip("accelerate")
    from tests.integrations import trainer_runs as runs

    model, batch = case(name, "cpu")
    data = [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)] * 4
    options = dict(data=data, max_steps=2, per_device_train_batch_size=2)
    stock = runs.train(
        copy.deepcopy(model), tmp_path, backend.device, runs.transformers.Trainer, **options
    )
    ours = runs.build(
        model, tmp_path, backend.device, keywords={"loss_scale": 64}, fp16=True, **options
    )
    devices = set()
    model.register_forward_hook(lambda module, args, output: devices.add(output.loss.device.index))
    assert bool(launches_of(backend, ours.train)) == backend.has_kernels
    assert devices == {0, 1}
    for key in ("loss", "grad_norm"):
        assert runs.logged(ours, key) == pytest.approx(runs.logged(stock, key), rel=0.01)
    assert ours.evaluate()["eval_loss"] == pytest.approx(stock.evaluate()["eval_loss"], rel=0.01)


LAYERS = 4
OVERLAP_CASES = [(name, level) for name in (CLASSIFIER, MASKED_LM) for level in (None, "O1", "O2")]


def check_overlap(backend, name, level):
    """Each layer is reduced while those below it have yet to run. Returns one of the gradients.

    A layer's last bucket may be shared with the next layer down, and so wait for that one.
    """
    torch.manual_seed(0)
    model = fuse(tiny(name, num_hidden_layers=LAYERS).to(backend.device))
    mp = level and MixedPrecision(model, FusedAdam(model.parameters()), level, loss_scale=64)
    ddp = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.004)
    layers = model.bert.encoder.layer
    depth_of = {param: depth for depth in range(LAYERS) for param in layers[depth].parameters()}
    norms_done = {}  # by depth, when its last bucket went out

    def reduce(state, bucket):
        depths = {depth_of[param] for param in bucket.parameters() if param in depth_of}
        norms_done.update(dict.fromkeys(depths, backend.launches["normalization/backward.cu"]))
        work = dist.all_reduce(bucket.buffer().div_(dist.get_world_size()), async_op=True)
        return work.get_future().then(lambda future: future.value()[0])

    ddp.register_comm_hook(None, reduce)
    torch.manual_seed(dist.get_rank())
    for _ in range(2):  # DDP sorts its buckets by what it sees in the first backward
        model.zero_grad()
        loss = ddp(**batch_for(name, device=backend.device)).loss
        backend.launches.clear()
        mp.backward(loss) if mp else loss.backward()
    norms_left = [
        backend.launches["normalization/backward.cu"] - norms_done[d] for d in range(LAYERS)
    ]
    assert all(left >= 2 * (depth - 1) for depth, left in enumerate(norms_left)), norms_left
    return layers[0].output.dense.weight.grad + 0


@pytest.mark.parametrize("backend", ["emulator", "cuda"], indirect=True)
@pytest.mark.parametrize(("name", "level"), OVERLAP_CASES)
def test_ddp_overlaps_communication_with_backward(backend, name, level):
    with one_rank(backend.device):
        assert check_overlap(backend, name, level).any()


def _check_every_overlap(backend):
    return [check_overlap(backend, *each) for each in OVERLAP_CASES]


@pytest.mark.extended
def test_two_ranks_overlap_and_agree():
    first, second = run_ranks(2, "emulator", _check_every_overlap)
    assert all(map(torch.equal, first, second))

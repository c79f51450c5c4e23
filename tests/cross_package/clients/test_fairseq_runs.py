"""Fused layers inside fairseq's Trainer: its tasks, DDP backends, EMA and validation."""

import copy
import logging
import random
import sys

import pytest
import torch
import torch.distributed as dist
from fairseq.logging import metrics
from torch import nn

from halfstep.integrations.fairseq import _forward
from tests.cross_package.clients.test_fairseq_user_dir import build, config_of, reports
from tests.support.ranks import run_ranks

# With SGD, each difference in a gradient shows in the weights.
COMMON = """--dataset-impl raw --optimizer sgd --lr 0.1 --dropout 0 --attention-dropout 0
    --batch-size 4 --distributed-world-size 1"""
ENCODER, DECODER = (
    f"--{side}-layers 2 --{side}-embed-dim 16 --{side}-ffn-embed-dim 24 --{side}-attention-heads 2"
    for side in ("encoder", "decoder")
)
BLOCKS = "--sample-break-mode complete --tokens-per-sample 12"
CLASSIFYING = """--task sentence_prediction --criterion sentence_prediction --num-classes 2
    --init-token 0 --max-positions 64"""
TASKS = {
    "translation": f"""-s de -t en --arch transformer_iwslt_de_en {ENCODER} {DECODER}
        --criterion label_smoothed_cross_entropy --label-smoothing 0.1 --report-accuracy
        --share-all-embeddings --activation-fn gelu""",
    "language_modeling": f"""--task language_modeling --arch transformer_lm {DECODER}
        --decoder-input-dim 16 --decoder-output-dim 16 {BLOCKS}""",
    "masked_lm": f"""--task masked_lm --criterion masked_lm --arch roberta_base {ENCODER}
        {BLOCKS} --mask-prob 0.4""",
    "denoising": f"""--task denoising --arch bart_base {ENCODER} {DECODER} {BLOCKS}
        --mask 0.3 --replace-length 1 --rotate 0""",
    "roberta classes": f"{CLASSIFYING} --arch roberta_base {ENCODER}",
    "bart classes": f"{CLASSIFYING} --arch bart_base {ENCODER} {DECODER} --add-prev-output-tokens",
}


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """One folder, in the layout of each task."""
    folder, generator = tmp_path_factory.mktemp("corpus"), random.Random(0)
    for name in ("input0", "label"):
        (folder / name).mkdir()
    for name in ("dict", "dict.de", "dict.en", "input0/dict", "label/dict"):
        (folder / f"{name}.txt").write_text("".join(f"{n} 1\n" for n in range(10)))
    for name in ("train", "train.de-en.de", "train.de-en.en", "input0/train"):
        rows = (generator.choices("0123456789", k=generator.randint(2, 9)) for _ in range(64))
        (folder / name).write_text("".join(" ".join(row) + "\n" for row in rows))
    (folder / "label/train").write_text("0\n1\n" * 32)
    return folder


def pair(corpus, task, options="--cpu", **groups):
    metrics.reset()  # a criterion may have left a meter of another kind
    cfg = copy.deepcopy(config_of(str(corpus), *f"{COMMON} {TASKS[task]} {options}".split()))
    for group, settings in groups.items():
        cfg[group].update(settings)
    trainers = build(cfg, fused=True), build(cfg, fused=False)
    dummy = batch(trainers[0], 0)
    for trainer in trainers:
        trainer.reset_dummy_batch(dummy)
    return trainers


def batch(trainer, number):
    dataset = trainer.task.dataset("train")
    return dataset.collater([dataset[index] for index in range(4 * number, 4 * number + 4)])


def assert_same_steps(ours, plain, steps, tolerance=1e-4):
    """Each step is a list of the numbers of its batches, with None for a dummy batch."""
    before = [each.detach().float().clone() for each in plain.get_model().parameters()]
    for numbers in steps:
        samples = [{} if number is None else batch(plain, number) for number in numbers]
        logs = [trainer.train_step(copy.deepcopy(samples)) for trainer in (ours, plain)]
        assert_same_logs(*logs, tolerance)
    weights = [
        [each.detach().float() for each in t.get_model().parameters()] for t in (ours, plain)
    ]
    first, second, start = map(nn.utils.parameters_to_vector, (*weights, before))
    assert (first - second).norm() < tolerance * (second - start).norm()


def assert_same_logs(log, expected, tolerance=1e-4):
    assert log.keys() == expected.keys()
    for key, value in expected.items():  # fairseq rounds them to three digits
        assert float(log[key]) == pytest.approx(float(value), rel=tolerance, abs=1.5e-3), key


@pytest.fixture(autouse=True)
def fused_passes(monkeypatch, caplog):
    """Has an item for each encoder and decoder that ran fused."""
    caplog.set_level(logging.INFO)
    passes, encode = [], _forward.encode
    monkeypatch.setattr(_forward, "encode", lambda *a, **k: passes.append(1) or encode(*a, **k))
    return passes


@pytest.mark.parametrize("backend", ["torch", "cuda"], indirect=True)
@pytest.mark.parametrize("task", TASKS)
def test_each_task_trains_and_validates(backend, corpus, task, fused_passes, caplog):
    ours, plain = pair(corpus, task, "--cpu" * (backend.device.type == "cpu"))
    assert_same_steps(ours, plain, [[0], [1, 2], [3, None]])
    assert_same_logs(*(trainer.valid_step(batch(plain, 4)) for trainer in (ours, plain)))
    assert len(fused_passes) in (6, 12)
    (line,) = reports(caplog)
    assert line.endswith("left: SGD (not fairseq's Adam)")


def test_ema_layerdrop_and_validation_with_bleu(corpus, fused_passes):
    options = """--cpu --encoder-layerdrop 0.3 --decoder-layerdrop 0.3
        --left-pad-target --checkpoint-activations --eval-bleu
        --eval-bleu-args {"beam":2,"max_len_b":6}"""
    ours, plain = pair(corpus, "translation", options, ema={"store_ema": True, "ema_decay": 0.5})
    sample = batch(plain, 5)
    for steps in ([[0], [1]], [[2], [3]]):
        assert_same_steps(ours, plain, steps)
        logs = [t.task.valid_step(sample, t.model, t.criterion)[2] for t in (ours, plain)]
        assert_same_logs(*logs)
        assert logs[0]["_bleu_sys_len"]
    averages = [trainer.ema.get_model().eval() for trainer in (ours, plain)]
    torch.testing.assert_close(*(model.state_dict() for model in averages))
    assert_same_logs(
        ours.criterion(averages[0], sample)[2], plain.criterion(averages[1], sample)[2]
    )
    assert len(fused_passes) == 2 * (4 + 2 + 1)


def train_on_a_rank(backend, corpus):
    def without_devices(device_ids, output_device, **options):
        return nn.parallel.DistributedDataParallel(**options)

    wrapping, rank = sys.modules["fairseq.models.distributed_fairseq_model"], dist.get_rank()
    wrapping.DistributedDataParallel = without_devices  # fairseq names a GPU
    passes, encode, weights = [], _forward.encode, []
    _forward.encode = lambda *a, **k: passes.append(1) or encode(*a, **k)
    layerdrop = "--encoder-layerdrop 0.4 --find-unused-parameters"
    for task, ddp_backend, options in [
        ("translation", "pytorch_ddp", "--checkpoint-activations"),
        ("translation", "c10d", f"{layerdrop} --decoder-layerdrop 0.4"),
        ("translation", "legacy_ddp", "--decoder-layerdrop 0.4 --heartbeat-timeout 600"),
        ("masked_lm", "pytorch_ddp", layerdrop),
        ("roberta classes", "pytorch_ddp", "--find-unused-parameters"),
    ]:
        distributed = {"distributed_world_size": 2, "ddp_backend": ddp_backend}
        ours, plain = pair(corpus, task, f"--cpu {options}", distributed_training=distributed)
        assert ours.model is not ours.get_model()
        steps = [[rank], [2 + rank, 4 + rank], [None if rank else 6], [7 + rank]]
        passes.clear()
        assert_same_steps(ours, plain, steps)
        assert len(passes) in (5, 10)
        weights += [weight.detach() for weight in ours.get_model().parameters()]
    return weights


@pytest.mark.parametrize("backend", ["torch"])
def test_each_ddp_backend(backend, corpus):
    first, second = run_ranks(2, backend, train_on_a_rank, corpus)
    assert all(map(torch.equal, first, second))

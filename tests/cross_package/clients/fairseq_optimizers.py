"""Pairs of Trainers, ours and plain fairseq's, whose gradients depend only on the sample."""

import copy
import functools
import inspect
import sys

import fairseq.trainer
import pytest
import torch
from fairseq import options
from fairseq.criterions import FairseqCriterion
from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from fairseq.logging import metrics
from fairseq.models import BaseFairseqModel
from fairseq.tasks import FairseqTask
from fairseq.trainer import Trainer
from torch import bfloat16, float16, float32, nn
from torch.utils._pytree import tree_leaves

from halfstep.integrations.fairseq._optimizer import fuse_optimizer
from tests.support.backends import AVAILABLE

# Adam's eps is large, so that a wrong factor on the gradients would show in the weights.
COMMAND = """unread --arch transformer --optimizer adam --adam-eps 0.1 --lr 0.05 --weight-decay 0.2
    --distributed-world-size 1 --fp16-init-scale 8 --fp16-scale-window 3 --max-tokens 8"""

PRECISIONS = {
    "fp32": [],
    "fp16": ["fp16", "fp16_no_flatten_grads"],
    "flat-fp16": ["fp16"],
    "efficient-fp16": ["fp16", "memory_efficient_fp16"],
    "bf16": ["bf16"],
    "efficient-bf16": ["bf16", "memory_efficient_bf16"],
    "amp": ["amp"],
}

WITH_MASTERS = ("fp16", "flat-fp16", "bf16")

SHAPES = [(33, 7), (5,), (), (70, 64), (3, 2, 4)]

PLAIN_BUILD = inspect.unwrap(Trainer._build_optimizer)


def on_each_backend(*precisions, among=AVAILABLE):
    """A CPU has no GradScaler for --amp."""
    pairs = [
        (backend, precision)
        for backend in AVAILABLE
        for precision in precisions or PRECISIONS
        if backend in among and (backend.startswith("cuda") or precision != "amp")
    ]
    return pytest.mark.parametrize(("backend", "precision"), pairs, indirect=["backend"])


@pytest.fixture(autouse=True)
def plain_fairseq(monkeypatch, backend):
    monkeypatch.setattr(Trainer, "_build_optimizer", PLAIN_BUILD)
    monkeypatch.setattr(sys.modules["fairseq.optim.adam"], "get_fused_adam_class", lambda: None)
    monkeypatch.setattr(fairseq.utils, "multi_tensor_l2norm_available", False)
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    if getattr(backend, "device", torch.device("cpu")).type == "cpu":
        # fairseq asks for a GPU to flatten its masters, and after an overflow.
        monkeypatch.setattr(torch.cuda, "current_device", lambda: None)
        monkeypatch.setattr(torch.Tensor, "cuda", lambda tensor: tensor)


class Model(BaseFairseqModel):
    """Its gradients depend only on the sample."""

    def __init__(self):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        self.weights = nn.ParameterList(torch.randn(s, generator=generator) for s in SHAPES)

    def forward(self, seed, factor, unused):
        generator = torch.Generator().manual_seed(seed)
        used = [weight for index, weight in enumerate(self.weights) if index != unused]
        grads = [factor * 2 * torch.rand(weight.shape, generator=generator) for weight in used]
        return sum((w.float() * g.to(w.device)).sum() for w, g in zip(used, grads, strict=True))


class Criterion(FairseqCriterion):
    def forward(self, model, sample):
        return model(*sample["input"]), sample["size"], {"ntokens": 1, "nsentences": 1}

    @staticmethod
    def logging_outputs_can_be_summed():
        return True

    @staticmethod
    def reduce_metrics(logging_outputs):
        metrics.log_scalar("loss", 0)


class Task(FairseqTask):
    target_dictionary = None


def sample(seed, factor=1.0, unused=None, size=7):
    return {"input": (seed, factor, unused), "size": size}


@functools.cache
def base_config():
    parsed = options.parse_args_and_arch(options.get_training_parser(), COMMAND.split())
    return convert_namespace_to_omegaconf(parsed)


@functools.cache
def config_of(device_type, precision, settings):
    cfg = copy.deepcopy(base_config())
    cfg.common.cpu = device_type == "cpu"
    for name in PRECISIONS[precision]:
        cfg.common[name] = True
    for path, value in settings:
        section, name = path.split("__", 1)
        cfg[section][name] = value
    return cfg


def pair(backend, precision, clip=0.0, kind=Trainer, task=Task, **settings):
    """Our Trainer and plain fairseq's. A setting is named as ``section__option``."""
    settings["optimization__clip_norm"] = clip
    cfg = config_of(backend.device.type, precision, tuple(settings.items()))
    ours, plain = (kind(cfg, task(cfg.task), Model(), Criterion(None)) for _ in range(2))
    assert fuse_optimizer(ours) is None
    return ours, plain


def precision_of(precision):
    """Without masters, plain fairseq rounds the multiplied gradients and the weights to 16 bits."""
    return {"efficient-fp16": float16, "efficient-bf16": bfloat16}.get(precision, float32)


def assert_same(actual, expected, dtype=float32):
    actual, expected = tree_leaves(actual), tree_leaves(expected)
    for ours, theirs in zip(actual, expected, strict=True):
        if not torch.is_tensor(theirs):
            assert (type(ours), ours) == (type(theirs), theirs)
            continue
        eps = max(torch.finfo(each).eps for each in (dtype, theirs.dtype))
        tolerance = max(2e-5, 2 * eps)
        floor = tolerance * theirs.detach().abs().max().item()
        torch.testing.assert_close(ours.cpu(), theirs.cpu(), rtol=tolerance, atol=floor)


def state_of(trainer):
    optimizer = trainer.optimizer
    masters = optimizer.optimizer.param_groups[0]["params"]
    saved = optimizer.state_dict()
    states = [sorted(state.items()) for _, state in sorted(saved.pop("state").items())]
    names = type(optimizer).__name__, trainer.get_num_updates()
    return [*trainer.get_model().parameters()], masters, states, saved, names


def take_step(trainer, *samples):
    """What it logged, before rounding."""
    with metrics.aggregate(new_root=True) as meters:
        trainer.train_step(list(samples))
    logged = [name for name in ("gnorm", "clip", "loss_scale") if name in meters]
    return {name: torch.tensor(float(meters[name].val)) for name in logged}


def assert_same_step(ours, plain, precision, *samples):
    logged, expected = take_step(ours, *samples), take_step(plain, *samples)
    assert logged.keys() == expected.keys()
    assert_same(logged, expected)
    assert_same(state_of(ours), state_of(plain), precision_of(precision))
    return logged


def grads_of(params):
    return [None if param.grad is None else param.grad.clone() for param in params]

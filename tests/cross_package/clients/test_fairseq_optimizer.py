"""The step from ``multiply_grads`` to ``zero_grad``, against fairseq on the same gradients."""

import copy
import functools
import gzip
import inspect
import sys
import textwrap
from collections import Counter
from pathlib import Path
from unittest import mock

import fairseq.trainer
import pytest
import torch
import torch.distributed as dist
from fairseq import options
from fairseq.criterions import FairseqCriterion
from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from fairseq.logging import metrics
from fairseq.models import BaseFairseqModel
from fairseq.optim import FP16Optimizer
from fairseq.optim.adam import Adam
from fairseq.tasks import FairseqTask
from fairseq.trainer import Trainer
from torch import bfloat16, float16, float32, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from halfstep.integrations.fairseq import enable
from halfstep.integrations.fairseq._optimizer import fuse_optimizer
from halfstep.optimizers.planner import Planner
from tests.support.backends import AVAILABLE
from tests.support.ranks import run_ranks
from tools.simulated_cuda import is_simulated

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


def look_and_edit(optimizer):
    """Keeps the gradients that the optimizer has, and then changes one."""
    params = list(optimizer.params)
    vars(optimizer).setdefault("seen", []).append(grads_of(params))
    params[0].grad.data.mul_(3)


def looking_at(method):
    def looking(optimizer, *args, **kwargs):
        look_and_edit(optimizer)
        return method(optimizer, *args, **kwargs)

    return functools.wraps(method)(looking)


class SteppingTask(Task):
    def optimizer_step(self, optimizer, model, update_num):
        look_and_edit(optimizer)
        optimizer.step()
        optimizer.seen.append([param.detach().clone() for param in optimizer.params])


class ClippingTask(Task):
    def train_step(self, sample, model, criterion, optimizer, update_num, ignore_grad=False):
        result = super().train_step(sample, model, criterion, optimizer, update_num, ignore_grad)
        optimizer.multiply_grads(0.5)
        look_and_edit(optimizer)
        if not hasattr(optimizer, "_grad_scaler"):  # which unscales only once a step
            optimizer.seen.append(optimizer.clip_grad_norm(1e3))
        look_and_edit(optimizer)
        return result


class ClippingTrainer(Trainer):
    def clip_grad_norm(self, clip_norm):
        look_and_edit(self.optimizer)
        return super().clip_grad_norm(clip_norm)


def edited_trainer(line="look_and_edit(self.optimizer)"):
    """As in a copy of fairseq with a line added to its trainer.py."""
    source, mark = textwrap.dedent(inspect.getsource(Trainer.train_step)), "# clip grads"
    assert mark in source
    names = {**vars(fairseq.trainer), "look_and_edit": look_and_edit}
    exec(source.replace(mark, line), names)
    return type("Trainer", (Trainer,), {"train_step": names["train_step"]})


@on_each_backend(among=("emulator", "cuda"))  # no backend has a part in this choice
@pytest.mark.parametrize(
    "place",
    ["optimizer_step", "train_step", "subclass", "edited", "hook", "instance", "patched class"],
)
def test_user_code_sees_and_changes_what_it_would_in_fairseq(
    backend, precision, place, monkeypatch
):
    task = {"optimizer_step": SteppingTask, "train_step": ClippingTask}.get(place, Task)
    kind = edited_trainer() if place == "edited" else ClippingTrainer
    kind = kind if place in ("subclass", "edited") else Trainer
    ours, plain = pair(backend, precision, 8.0, kind, task)
    for optimizer in (ours.optimizer, plain.optimizer):
        if place == "hook":
            optimizer.optimizer.register_step_pre_hook(lambda *_, o=optimizer: look_and_edit(o))
        elif place == "instance":
            optimizer.step = functools.partial(looking_at(type(optimizer).step), optimizer)
    if place == "patched class":
        stock = type(plain.optimizer)
        monkeypatch.setattr(stock, "step", looking_at(stock.step))
    for seed in range(2):
        assert_same_step(ours, plain, precision, sample(seed))
    assert_same(ours.optimizer.seen, plain.optimizer.seen, precision_of(precision))
    backend.assert_ran("amp/scaled_norms", "optimizers/adam")


@on_each_backend("fp32", "amp", among=("emulator", "cuda"))
def test_a_trainer_that_multiplies_twice(backend, precision):
    kind = edited_trainer("self.optimizer.multiply_grads(0.5)")
    assert_same_step(*pair(backend, precision, 8.0, kind), precision, sample(0))


@on_each_backend("fp16", among=("emulator", "cuda"))
@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (Adam, "step"),
        (fairseq.utils, "clip_grad_norm_"),
        (fairseq.optim.FairseqOptimizer, "multiply_grads"),
        (FP16Optimizer, "_sync_fp32_params_to_fp16"),
    ],
    ids=["adam", "clipping", "multiplying", "masters"],
)
def test_a_patch_of_what_the_kernels_replace_still_runs(
    backend, precision, owner, name, monkeypatch
):
    calls, function = [], getattr(owner, name)
    patch = functools.wraps(function)(lambda *args: calls.append(1) or function(*args))
    monkeypatch.setattr(owner, name, patch)
    cfg = config_of(backend.device.type, precision, ())
    trainer = Trainer(cfg, Task(cfg.task), Model(), Criterion(None))
    reason = fuse_optimizer(trainer)
    take_step(trainer, sample(0))
    assert calls
    assert f".{name} has been patched" in reason


@on_each_backend(*WITH_MASTERS)
def test_the_masters_gradients_are_made_for_whoever_asks(backend, precision):
    ours, plain = pair(backend, precision, 8.0)

    def through_fp32_params(optimizer):
        masters = optimizer.fp32_params
        return masters.values() if isinstance(masters, dict) else masters

    for seed, masters_of in enumerate([through_fp32_params, lambda optimizer: optimizer.params]):
        assert_same_step(ours, plain, precision, sample(seed, unused=1))
        assert_same(*(grads_of(masters_of(each.optimizer)) for each in (ours, plain)))
    assert_same_step(ours, plain, precision, sample(2))
    for trainer in (ours, plain):
        trainer.zero_grad()
    assert_same(*(grads_of(each.optimizer.params) for each in (ours, plain)))


@on_each_backend("fp32", "fp16", "flat-fp16")
def test_changes_between_steps_count_as_in_fairseq(backend, precision):
    def edit_a_weight(trainer):  # which a master overwrites
        trainer.get_model().weights[0].data.fill_(2)

    def replace_a_masters_memory(trainer):
        master = trainer.optimizer.optimizer.param_groups[0]["params"][0]
        master.data = master.data * 0.5

    def clear_the_state(trainer):
        trainer.optimizer.optimizer.state.clear()

    def freeze_the_last_weight(trainer):
        trainer.get_model().weights[-1].requires_grad_(False)

    def swap_adam(trainer):
        trainer.optimizer.optimizer = Adam(list(trainer.optimizer.params), lr=0.1, eps=0.1)

    ours, plain = pair(backend, precision, 8.0)
    assert_same_step(ours, plain, precision, sample(0))
    changes = edit_a_weight, replace_a_masters_memory, clear_the_state, freeze_the_last_weight
    for seed, change in enumerate([*changes, swap_adam], 1):
        change(ours), change(plain)
        assert_same_step(ours, plain, precision, sample(seed))


@on_each_backend("fp16")
def test_a_users_own_wrapper_is_left_as_it_is(backend, precision, monkeypatch):
    own = type("Own", (FP16Optimizer,), {})
    monkeypatch.setattr(fairseq.optim, "FP16Optimizer", own)
    ours, plain = pair(backend, precision, 8.0)
    assert_same_step(ours, plain, precision, sample(0))
    assert type(ours.optimizer) is own
    backend.assert_ran("optimizers/adam")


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

"""halfstep.integrations.fairseq, against fairseq's own code."""

import functools
import json
import logging
import random
import re
import subprocess
import sys
from pathlib import Path

import fairseq
import pytest
import torch
from fairseq import options, tasks, utils
from fairseq.criterions.label_smoothed_cross_entropy import LabelSmoothedCrossEntropyCriterion
from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from fairseq.distributed import ModuleProxyWrapper
from fairseq.optim.adam import Adam
from fairseq.trainer import Trainer
from torch import bfloat16, float16, float32

import halfstep
from halfstep.integrations.fairseq import USER_DIR, enable
from tests.apex.models import give_gradients, parameters
from tests.cross_package.clients.baseline import WITHOUT_SHIM
from tests.cross_package.clients.fairseq_layers import reports
from tests.support.compare import assert_close
from tests.support.layouts import leaves

# Adam's eps is large, and so is the decay, so that another formula for either would show.
COMMAND = """-s de -t en --dataset-impl raw --arch transformer --share-decoder-input-output-embed
    --encoder-layers 1 --decoder-layers 1 --encoder-embed-dim 24 --decoder-embed-dim 24
    --encoder-ffn-embed-dim 32 --decoder-ffn-embed-dim 32 --encoder-attention-heads 2
    --decoder-attention-heads 2 --dropout 0 --lr 1e-2 --weight-decay 0.5 --clip-norm 1
    --max-tokens 48 --num-workers 0 --distributed-world-size 1 --log-format json --log-interval 1
    --no-epoch-checkpoints --disable-validation"""
GENERATE = "-s de -t en --dataset-impl raw --max-len-b 5 --num-workers 0 --cpu"
ADAM = "--optimizer adam --adam-eps 1e-3"
SMOOTHED = "--criterion label_smoothed_cross_entropy --label-smoothing 0.1"
ALL_FUSED = (
    "fused: 5 LayerNorm, 2 layers, LabelSmoothedCrossEntropyCriterion with the output projection, "
    "Adam; left: nothing"
)
KERNELS = ("normalization/backward", "xentropy/backward", "optimizers/adam")
FP16 = "--fp16 --fp16-no-flatten-grads --fp16-init-scale 8"
PRECISIONS = {
    "fp32": ("", float32),
    "fp16": (FP16, float16),
    "efficient-fp16": ("--memory-efficient-fp16 --fp16-init-scale 8", float16),
    "bf16": ("--bf16", bfloat16),
    "efficient-bf16": ("--memory-efficient-bf16", bfloat16),
    "flat-fp16": ("--fp16 --fp16-init-scale 8", float16),
    "amp": ("--amp --fp16-init-scale 8", float16),
}
# fairseq has these two only on a GPU.
BACKEND_PRECISIONS = [
    (backend, precision)
    for backend in ("torch", "emulator", "cuda", "cuda-torch")
    for precision in PRECISIONS
    if backend.startswith("cuda") or precision not in ("flat-fp16", "amp")
]
PLAIN_BUILD = Trainer._build_optimizer


@pytest.fixture(autouse=True)
def restored_trainer(monkeypatch, caplog):
    monkeypatch.setattr(Trainer, "_build_optimizer", PLAIN_BUILD)
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    caplog.set_level(logging.INFO)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder, generator = tmp_path_factory.mktemp("data"), random.Random(0)
    for language in ("de", "en"):
        (folder / f"dict.{language}.txt").write_text("".join(f"{n} 1\n" for n in range(33)))
    for split, count in (("train", 200), ("test", 8)):  # fairseq drops a smaller batch
        rows = (generator.choices("0123456789", k=generator.randint(2, 9)) for _ in range(count))
        text = "".join(" ".join(row) + "\n" for row in rows)
        for language in ("de", "en"):
            (folder / f"{split}.de-en.{language}").write_text(text)
    return folder


def arguments_for(data, extra="", criterion=SMOOTHED, optimizer=ADAM):
    return [str(data), *f"{COMMAND} {criterion} {optimizer} {extra}".split()]


@functools.cache
def config_of(*arguments):
    parsed = options.parse_args_and_arch(options.get_training_parser(), list(arguments))
    parsed.tpu = False  # --bf16 sets it; fairseq-hydra-train's common.bf16 does not
    return convert_namespace_to_omegaconf(parsed)


def build(cfg, *, fused, apex=False):
    """A Trainer with its optimizer. Without `apex`, fairseq does not see the Apex names."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "_build_optimizer", PLAIN_BUILD)
        if not apex:
            patch.setattr(sys.modules["fairseq.modules.layer_norm"], "has_fused_layernorm", False)
            patch.setattr(sys.modules["fairseq.optim.adam"], "get_fused_adam_class", lambda: None)
        if fused:
            enable()
        torch.manual_seed(0)
        task = tasks.setup_task(cfg.task)
        task.load_dataset("train")
        model = task.build_model(cfg.model)
        trainer = Trainer(cfg, task, model, task.build_criterion(cfg.criterion))
        assert trainer.optimizer
    return trainer


def pair(data, backend, extra="", apex=False, **choices):
    """Our Trainer and plain fairseq's."""
    extra += " --cpu" if backend.device.type == "cpu" else ""
    cfg = config_of(*arguments_for(data, extra, **choices))
    return build(cfg, fused=True, apex=apex), build(cfg, fused=False)


def batch(trainer, number=0):
    dataset = trainer.task.dataset("train")
    return dataset.collater([dataset[index] for index in range(5 * number, 5 * number + 5)])


def train(trainer, steps):
    """The unrounded loss, nll_loss and sample size of each step."""
    logs = []
    hook = trainer.get_criterion().register_forward_hook(lambda *call: logs.append(call[2][2]))
    for step in steps:
        trainer.train_step([batch(trainer, step)])
    hook.remove()
    keys = ("loss", "nll_loss", "sample_size")
    return [float(log[key]) for log in logs for key in keys if key in log]


def assert_same_losses(losses, expected, dtype=float32):
    """16-bit runs round differently at each norm."""
    assert losses == pytest.approx(expected, rel=max(1e-5, 2 * torch.finfo(dtype).eps))


def layout(value):
    if isinstance(value, dict):
        return {key: layout(item) for key, item in value.items()}
    return (value.dtype, value.shape) if torch.is_tensor(value) else type(value)


@pytest.mark.parametrize(("backend", "precision"), BACKEND_PRECISIONS, indirect=["backend"])
def test_compact_adam_follows_adam_and_each_resumes_the_other(backend, precision, data, tmp_path):
    enable()
    flags, dtype = PRECISIONS[precision]
    flags += " --encoder-ffn-embed-dim 192 --lr 1e-3" + " --cpu" * (backend.device.type == "cpu")

    def trainer(name, checkpoint=None):
        cfg = config_of(*arguments_for(data, flags, optimizer=f"--optimizer {name}"))
        made = build(cfg, fused=True)
        if checkpoint:
            enable()
            made.load_checkpoint(files[checkpoint])
        return made

    histories, files, position = {}, {}, {"train_iterator": {"epoch": 1}}
    for name in ("compact_adam", "adam"):
        first = train(run := trainer(name), range(2))
        run.consolidate_optimizer()
        files[name] = run.save_checkpoint(str(tmp_path / f"{name}.pt"), position)
        histories[name] = first, train(run, range(2, 5))
    backend.assert_ran("optimizers/compact_adam", "optimizers/adam")
    close = functools.partial(pytest.approx, rel=max(1e-3, 2 * torch.finfo(dtype).eps))
    assert histories["compact_adam"][0] == close(histories["adam"][0])
    for loader, saver in [("compact_adam", "adam"), ("adam", "compact_adam")]:
        assert train(trainer(loader, saver), range(2, 5)) == close(histories[saver][1])
    if "efficient" in precision:  # otherwise fairseq drops its own masters
        resumed = trainer("compact_adam", "compact_adam")
        assert train(resumed, range(2, 5)) == histories["compact_adam"][1]


@pytest.mark.parametrize(("backend", "precision"), BACKEND_PRECISIONS, indirect=["backend"])
def test_training_matches_and_each_resumes_the_other(backend, precision, data, tmp_path, caplog):
    extra, dtype = PRECISIONS[precision]
    ours, plain = pair(data, backend, extra)
    assert reports(caplog) == [ALL_FUSED]
    assert_same_losses(train(ours, range(3)), train(plain, range(3)), dtype)
    backend.assert_ran(*KERNELS)
    for trainer in (ours, plain):
        trainer.consolidate_optimizer()
    for key in ("model", "last_optimizer_state", "criterion"):
        assert layout(ours.state_dict()[key]) == layout(plain.state_dict()[key])

    position = {"train_iterator": {"epoch": 1}}
    files = [t.save_checkpoint(str(tmp_path / f"{id(t)}.pt"), position) for t in (plain, ours)]
    enable()
    ours.load_checkpoint(files[0])
    Trainer._build_optimizer = PLAIN_BUILD
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys.modules["fairseq.optim.adam"], "get_fused_adam_class", lambda: None)
        plain.load_checkpoint(files[1])
    backend.launches.clear()
    assert_same_losses(train(ours, range(3, 6)), train(plain, range(3, 6)), dtype)
    backend.assert_ran(*KERNELS)
    assert type(plain.optimizer.optimizer) is Adam
    assert {state["step"] for state in ours.optimizer.optimizer.state.values()} == {6}


def test_with_the_apex_names_in_sight(backend, data, caplog):
    """On a GPU fairseq then starts from Apex's Adam, whose weight decay differs from its own."""
    ours, plain = pair(data, backend, apex=True)
    assert_same_losses(train(ours, range(4)), train(plain, range(4)))
    backend.assert_ran(*KERNELS)
    assert ("through apex" in reports(caplog)[0]) == torch.cuda.is_available()


@pytest.mark.parametrize("dtype", [float32, float16, bfloat16], ids=str)
def test_adam_is_fairseqs_formula(backend, data, dtype):
    kind = type(pair(data, backend)[0].optimizer.optimizer)
    params = parameters(backend, dtype)
    exact = leaves(*params, dtype=torch.float64)
    settings = {"lr": 0.1, "betas": (0.8, 0.9), "eps": 0.05, "weight_decay": 0.2}
    ours, theirs = kind(params, **settings), Adam(exact, **settings)
    for step, scale in enumerate([1.0, 128.0, torch.tensor(4.0, device=backend.device)]):
        grads = give_gradients(backend, params, float(scale))
        for wide, grad in zip(exact, grads, strict=True):
            wide.grad = grad.to(wide) / float(scale)
        if step == 0:  # this one stays a step behind
            params[0].grad = exact[0].grad = None
        ours.step(scale=scale)
        theirs.step()
        for param, wide in zip(params, exact, strict=True):
            assert_close(param, wide, terms=wide.abs().max() + 0.1)
            assert ours.state[param].keys() == theirs.state[wide].keys()
            for key in ours.state[param].keys() - {"step"}:
                assert_close(ours.state[param][key], theirs.state[wide][key])
            wide.data.copy_(param)  # fairseq keeps no master here
    assert [ours.state[param]["step"] for param in params] == [2, 3, 3]
    backend.assert_ran("optimizers/adam")


@pytest.mark.parametrize("dtype", [float32, float16], ids=str)
@pytest.mark.parametrize(
    "criterion",
    [
        f"{SMOOTHED} --report-accuracy",
        f"{SMOOTHED} --report-accuracy --ignore-prefix-size 2 --sentence-avg",
        f"{SMOOTHED} --label-smoothing 0",
        "--criterion cross_entropy",
    ],
)
def test_the_criterion_is_fairseqs(backend, data, criterion, dtype, monkeypatch):
    ours, plain = pair(data, backend, criterion=criterion)
    sample = batch(ours)
    target = sample["target"] = sample["target"].to(backend.device)
    assert (target == ours.criterion.padding_idx).any()
    hits = torch.nn.functional.one_hot(target, 37) * 4  # so that about half are right
    scores = (backend.randn(*target.shape, 37) * 2 + hits).to(dtype)

    for reduce in (True, False):
        (logits,), (exact,) = leaves(scores), leaves(scores, dtype=torch.float64)
        ours.model.forward = lambda logits=logits, **_: (logits, {})
        plain.model.forward = lambda exact=exact, **_: (exact, {})
        parallel = torch.nn.ModuleDict({"module": ours.model})
        parallel.forward = ours.model.forward
        wrapped = ModuleProxyWrapper(parallel)  # as under DDP
        loss, size, log = ours.criterion(wrapped, sample, reduce)
        on_cpu = {**sample, "target": target.to(exact.device)}
        with monkeypatch.context() as patch:  # fairseq's own is in fp32
            patch.setattr(utils, "log_softmax", lambda x, dim, onnx_trace: x.log_softmax(dim))
            expected, expected_size, expected_log = plain.criterion(plain.model, on_cpu, reduce)
        assert (size, log.keys()) == (expected_size, expected_log.keys())
        for key, value in expected_log.items():
            if torch.is_tensor(value):
                assert_close(log[key], value)
            else:
                assert log[key] == value
        loss *= 2  # fairseq multiplies a dummy batch's loss in place
        loss.sum().backward()
        (2 * expected).sum().backward()
        assert_close(logits.grad, exact.grad)
    backend.assert_ran("xentropy/forward", "xentropy/backward")


@pytest.mark.parametrize("backend", ["emulator"], indirect=True)
@pytest.mark.parametrize(
    ("choices", "reason", "idle"),
    [
        (
            {"extra": "--adaptive-softmax-cutoff 8,16 --adaptive-softmax-factor 2"},
            "layers (adaptive softmax), LabelSmoothedCrossEntropyCriterion (adaptive softmax)",
            "xentropy",
        ),
        ({"extra": "--use-old-adam"}, "Adam (--use-old-adam)", "optimizers"),
        ({"optimizer": "--optimizer sgd"}, "SGD (not fairseq's Adam)", "optimizers"),
    ],
)
def test_what_is_left_is_named(backend, data, caplog, choices, reason, idle):
    ours, plain = pair(data, backend, **choices)
    assert reports(caplog)[0].endswith(f"left: {reason}")
    if idle == "optimizers":
        assert_same_losses(train(ours, range(2)), train(plain, range(2)))
    # fairseq itself has no backward for this criterion on an adaptive softmax.
    assert_same_losses(*(float(t.valid_step(batch(t))["loss"]) for t in (ours, plain)))
    backend.assert_ran("normalization/forward")
    assert not any(kernel.startswith(idle) for kernel in +backend.launches)


@pytest.mark.parametrize("backend", ["emulator"], indirect=True)
@pytest.mark.parametrize("change", ["model", "decoder", "criterion", "smoothing"])
def test_code_that_we_do_not_know_still_runs(backend, data, caplog, change):
    def flatter(self, net_output, log_probs, sample=None):
        return (net_output[0] / 2).log_softmax(-1)

    class Doubled(LabelSmoothedCrossEntropyCriterion):
        def get_lprobs_and_target(self, *arguments):
            lprobs, target = super().get_lprobs_and_target(*arguments)
            return 2 * lprobs, target

    losses = []
    for trainer in pair(data, backend, "--report-accuracy")[::-1]:
        if change == "criterion":
            trainer.criterion.__class__ = Doubled
        elif change == "smoothing":
            trainer.criterion.eps = 1.0  # more than torch's smoothing can express
        else:
            owner = trainer.model if change == "model" else trainer.model.decoder
            owner.__class__ = type("Flatter", (type(owner),), {"get_normalized_probs": flatter})
        trainer.reinitialize()
        losses.append(train(trainer, range(2)))
        enable()
    assert_same_losses(*losses)
    assert not any(kernel.startswith("xentropy") for kernel in +backend.launches)
    reason = {"criterion": "Doubled (halfstep does not know", "smoothing": "--label-smoothing 1.0"}
    assert reason.get(change, "(Flatter has its own get_normalized_probs)") in reports(caplog)[-1]


def test_the_first_line_names_a_wrapper_that_we_do_not_know(data, caplog, monkeypatch):
    """As ``--ddp-backend slowmo`` adds."""

    def wrapped(trainer):
        return ModuleProxyWrapper(torch.nn.ModuleDict({"module": trainer.get_model()}))

    monkeypatch.setattr(Trainer, "model", property(wrapped))
    build(config_of(*arguments_for(data, "--cpu")), fused=True)
    (line,) = reports(caplog)
    assert line.endswith("left: layers (the model: halfstep does not know ModuleDict)")


def test_enabling_twice_fuses_once(data, caplog):
    trainer = build(config_of(*arguments_for(data, "--cpu")), fused=False)
    enable()
    enable()
    trainer.reinitialize()
    train(trainer, range(1))
    assert reports(caplog) == [ALL_FUSED]


def test_another_release_is_left_alone(monkeypatch):
    monkeypatch.setattr(fairseq, "__version__", "0.10.2")
    with pytest.warns(UserWarning, match=r"fuses nothing in fairseq 0\.10\.2"):
        enable()
    assert Trainer._build_optimizer is PLAIN_BUILD


# Importing fairseq takes seconds, so each command gets a fork of one process that has done it.
COMMANDS = """
import importlib.util, json, os, sys
import torch._dynamo  # which each optimizer would import
from fairseq_cli import train, generate

for name, arguments, path in json.loads(sys.argv[1]):
    if os.fork() == 0:
        assert not any(map(importlib.util.find_spec, ("halfstep", "apex")))
        sys.argv[1:], sys.path[:0] = arguments, path
        sys.exit({"train": train, "generate": generate}[name].cli_main())
    assert os.wait()[1] == 0
"""


def run(*arguments, **variables):
    environment = {**WITHOUT_SHIM, "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1", **variables}
    command = [sys.executable, *arguments]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def logged_losses(log):
    rows = [json.loads(line[line.find("{") :]) for line in log.splitlines() if '"update"' in line]
    return [float(row[key]) for row in rows for key in ("num_updates", "loss", "nll_loss")]


def test_the_commands_hand_a_run_back_and_forth(data, tmp_path):
    """Steps 3 and 4 have --user-dir, but no Apex names. No other command can import halfstep."""
    (site := tmp_path / "site packages").mkdir()
    (site / "halfstep").symlink_to(Path(halfstep.__file__).parent)
    naming = run("-m", "halfstep.integrations.fairseq", PYTHONPATH=str(site))
    folder = naming.stdout.removesuffix("\n")
    assert Path(folder).samefile(USER_DIR)

    def up_to(update, saved="run"):
        where = ["--save-dir", str(tmp_path / saved), "--max-update", str(update)]
        return [*arguments_for(data, "--cpu"), *where]

    generate = [str(data), "--path", str(tmp_path / "run/checkpoint_last.pt"), *GENERATE.split()]
    commands = [
        ("train", up_to(6, "plain"), []),
        ("train", up_to(2), []),
        ("train", [*up_to(4), "--user-dir", folder], [str(site)]),
        ("generate", generate, []),
        ("train", up_to(6), []),
    ]
    result = run("-c", COMMANDS, json.dumps(commands))
    log = result.stdout + result.stderr
    assert log.count(ALL_FUSED) == 1
    assert len(re.findall("^H-", log, re.MULTILINE)) == 8
    losses = logged_losses(log)
    assert losses[::3] == [1, 2, 3, 4, 5, 6] * 2
    assert losses[18:] == pytest.approx(losses[:18], abs=1.5e-3)  # the log's last digit

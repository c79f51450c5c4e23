"""fairseq-train through examples/fairseq, and each of fairseq's wrappers of fused code."""

import json
import logging
import os
import re
import shlex
import shutil
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

import pytest
import torch
from fairseq import options, utils
from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from fairseq.modules import LayerNorm, cross_entropy
from fairseq.optim.adam import FairseqAdam
from fairseq.optim.fused_lamb import FairseqLAMB
from fairseq_cli import train as fairseq_train
from torch import float16, float32

from apex.normalization import FusedLayerNorm
from tests.apex import reference
from tests.apex.models import give_gradients, parameters
from tests.cross_package.clients.baseline import ROOT, WITHOUT_SHIM, assert_tracks
from tests.cross_package.clients.fairseq_devices import patch_device_checks
from tests.support.compare import assert_close
from tests.support.layouts import leaves
from tools.simulated_cuda import DEVICE_NAME, simulating_environment

STEPS = 12
LAST_DIGIT = 1e-3  # of a loss in fairseq's log
# One narrow layer on each side, and no dropout, whose mask depends on the dtype.
SMALL = f"""--encoder-layers 1 --decoder-layers 1 --encoder-embed-dim 40 --decoder-embed-dim 40
    --encoder-ffn-embed-dim 64 --decoder-ffn-embed-dim 64 --dropout 0 --lr 1e-2
    --max-update {STEPS} --distributed-world-size 1""".split()
FP16 = ["--fp16", "--fp16-no-flatten-grads"]


@pytest.fixture
def fused(backend, monkeypatch):
    if backend.device.type == "cpu":
        patch_device_checks(monkeypatch)


def example(script, *arguments, variables=os.environ, first_on_path=Path(sys.executable).parent):
    result = subprocess.run(
        [ROOT / "examples/fairseq" / script, *arguments],
        env={**variables, "PATH": f"{first_on_path}{os.pathsep}{os.environ['PATH']}"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert result.returncode == 0, result.stdout
    return result.stdout


def losses_in(log):
    """By update."""
    lines = [line[line.find("{") :] for line in log.splitlines() if '"update"' in line]
    return {int(row["num_updates"]): float(row["loss"]) for row in map(json.loads, lines)}


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a corpus")
    example("prepare.sh", folder)
    return folder


@pytest.fixture(scope="module")
def baseline(corpus):
    log = example("train.sh", corpus, *SMALL, "--no-save", variables=WITHOUT_SHIM)
    return list(losses_in(log).values())


@pytest.mark.parametrize("dtype", [float32, float16], ids=str)
def test_fairseq_train_resumes_and_tracks_fp32(corpus, baseline, tmp_path, dtype):
    shutil.copytree(corpus / "data", tmp_path / "data")
    arguments = [tmp_path, *SMALL, *(FP16 if dtype == float16 else [])]
    first = losses_in(example("train.sh", *arguments, "--max-update", "5"))
    second = losses_in(example("train.sh", *arguments))
    assert (list(first), list(second)) == ([1, 2, 3, 4, 5], list(range(6, STEPS + 1)))
    assert_tracks([*first.values(), *second.values()], baseline, dtype, LAST_DIGIT)


@pytest.mark.parametrize("precision", [[], FP16, ["--memory-efficient-fp16"]], ids=" ".join)
def test_fairseq_train_on_its_fused_paths(
    backend, fused, corpus, baseline, precision, tmp_path, caplog
):
    # The example's own options, from a fairseq-train that only prints them.
    echo = tmp_path / "fairseq-train"
    echo.write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    echo.chmod(0o755)
    arguments = example("train.sh", corpus, *SMALL, first_on_path=tmp_path).splitlines()
    arguments += [*precision, "--no-save", *(["--cpu"] if backend.device.type == "cpu" else [])]
    parsed = options.parse_args_and_arch(options.get_training_parser(), arguments)
    with caplog.at_level(logging.INFO):
        fairseq_train.main(convert_namespace_to_omegaconf(parsed))
    assert "using FusedAdam" in caplog.messages
    losses = losses_in("\n".join(caplog.messages))
    assert_tracks(list(losses.values()), baseline, float16 if precision else float32, LAST_DIGIT)
    backend.assert_ran("normalization/backward", "amp/scaled_norms", "optimizers/adam")


@pytest.mark.parametrize("precision", [["--fp16"], FP16], ids=" ".join)
def test_unpatched_fairseq_train_on_a_cuda_device(corpus, baseline, tmp_path, precision):
    """Its own command, in its own process, on the simulated device; then it resumes there."""
    counting = tmp_path / "fairseq-train"
    command = [
        sys.executable,
        ROOT / "tools/run_on_kernels.py",
        Path(sys.executable).parent / counting.name,
    ]
    counting.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
    counting.chmod(0o755)
    shutil.copytree(corpus / "data", tmp_path / "data")

    def train(*options):
        arguments = (tmp_path, *SMALL, *precision, *options)
        variables = simulating_environment()
        return example("train.sh", *arguments, variables=variables, first_on_path=tmp_path)

    first, second = train("--max-update", "5"), train()
    assert_tracks(list(losses_in(first + second).values()), baseline, float16, LAST_DIGIT)
    assert "using FusedAdam" in second
    report = second[second.index(f"Kernel launches on {DEVICE_NAME}") :]
    print(report)
    launches = {kernel: int(count) for kernel, count in re.findall(r"(\w+) (\d+)[,)]", report)}
    norms = 5  # two in the encoder's layer, and three in the decoder's
    assert launches["adam"] >= STEPS - 5
    # Once it has flattened all gradients into one tensor, fairseq takes torch.norm of that.
    assert (launches.get("scaled_norms", 0) >= STEPS - 5) == (precision == FP16)
    assert launches["forward"] >= launches["backward"] >= norms * (STEPS - 5)


@pytest.mark.parametrize("dtype", [float32, float16], ids=str)
def test_layer_norm(backend, fused, dtype):
    norm = LayerNorm(40).to(backend.device, dtype)
    for param in norm.parameters():
        torch.nn.init.normal_(param)
    input, grad = leaves(*backend.randn(2, 5, 3, 40, dtype=dtype))
    ours = [input, *norm.parameters()]
    theirs = leaves(*ours, dtype=torch.float64)
    output, expected = norm(input), reference.layer_norm(*theirs)[0]
    output.backward(grad)
    expected.backward(reference.exact(grad))
    assert isinstance(norm, FusedLayerNorm)
    assert_close(output, expected)
    for actual, wanted in zip(ours, theirs, strict=True):
        assert_close(actual.grad, wanted.grad)
    backend.assert_ran("normalization/forward", "normalization/backward")


@pytest.mark.parametrize("dtype", [float32, float16], ids=str)
@pytest.mark.parametrize(
    ("wrapper", "formula"), [("FusedAdamV1", reference.Adam2019), ("FusedAdamV2", reference.Adam)]
)
def test_adam(backend, fused, monkeypatch, wrapper, formula, dtype):
    if wrapper == "FusedAdamV2":  # its second choice
        monkeypatch.setitem(sys.modules, "fused_adam_cuda", None)
    config = Namespace(
        lr=[0.1], adam_betas="(0.8, 0.9)", adam_eps=1e-2, weight_decay=0.2, fp16_adam_stats=False
    )
    params = parameters(backend, dtype)
    adam = FairseqAdam(config, params)
    assert type(adam.optimizer).__name__ == wrapper
    models = [formula(param, 0.1, (0.8, 0.9), 1e-2, 0.2) for param in params]
    scale = 128.0 if adam.supports_step_with_scale else 1.0
    for _ in range(3):
        grads = give_gradients(backend, params, scale)
        adam.step(scale=scale)
        for model, param, grad in zip(models, params, grads, strict=True):
            model.step(grad.double() / scale)
            model.check(param, adam.optimizer.state[param])
            model.p = reference.exact(param)  # fairseq keeps no master here
    backend.assert_ran("optimizers/adam")


@pytest.mark.parametrize("dtype", [float32, float16], ids=str)
@pytest.mark.parametrize("ignore_index", [1, -100])
def test_cross_entropy(backend, fused, dtype, ignore_index):
    logits, labels = backend.randn(9, 301, dtype=dtype) * 3, torch.randint(2, 301, (9,))
    labels[2], labels[5] = 0, ignore_index
    (exact,) = leaves(logits, dtype=torch.float64)
    loss = cross_entropy(logits.requires_grad_(), labels.to(backend.device), ignore_index, "sum")
    expected = reference.cross_entropy(exact, labels, 0.0, ignore_index).sum()
    loss.backward()
    expected.backward()
    assert cross_entropy._has_logged_once  # set only on the fused path
    assert_close(loss, expected)
    assert_close(logits.grad, exact.grad)
    backend.assert_ran("xentropy/forward", "xentropy/backward")


@pytest.mark.parametrize("dtype", [float32, float16], ids=str)
def test_gradient_norm(backend, fused, dtype):
    params = parameters(backend, dtype)
    grads = give_gradients(backend, params, 4000)  # their norm is beyond fp16
    norm, expected = reference.total_norm(grads), reference.clipped(grads, 1000, 1e-6)
    assert_close(utils.clip_grad_norm_(params, 1000), torch.tensor(norm, dtype=torch.float64))
    for grad, wanted in zip(grads, expected, strict=True):
        assert_close(grad, wanted, roundings=2)  # the factor is rounded too
    backend.assert_ran("amp/scaled_norms")


def test_lamb(backend):
    params = parameters(backend)
    config = Namespace(lr=[0.1], lamb_betas="(0.8, 0.9)", lamb_eps=1e-6, weight_decay=0.2)
    lamb = FairseqLAMB(config, params)
    models = [reference.Lamb(param, 0.1, (0.8, 0.9), 1e-6, 0.2) for param in params]
    grads = reference.clipped(give_gradients(backend, params), 1.0)
    lamb.step()
    for model, param, grad in zip(models, params, grads, strict=True):
        model.step(grad)
        model.check(param, lamb.optimizer.state[param])
    backend.assert_ran("optimizers/lamb")

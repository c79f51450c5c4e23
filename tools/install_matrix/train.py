"""Runs inside an install: checks that it has exactly the packages named, and trains with them.

python train.py "PACKAGE ..." "THOSE OF THEM THAT HAVE KERNELS ..."
"""

import importlib
import platform
import sys
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

import torch
from torch import nn

import halfstep
from halfstep._packages import PACKAGES

STEPS = 20


def import_exactly(wanted: list[str], kernels: list[str]) -> dict[str, ModuleType]:
    packages = {}
    for name, package in PACKAGES.items():
        try:
            packages[name] = importlib.import_module(f"halfstep.{name}")
        except ModuleNotFoundError as error:
            assert f'".[{package.extras[0]}]"' in str(error), error
    assert sorted(packages) == sorted(set(wanted) - {"apex"}), f"found {sorted(packages)}"
    assert (find_spec("apex") is not None) == ("apex" in wanted), find_spec("apex")
    sources = Path(halfstep.__file__).with_name("csrc")
    found = {file.parent.name for file in sources.glob("*/*.cu*")}
    assert found == {"common", *kernels}, f"{sources} has kernels for {sorted(found)}"
    return packages


def make_problem(norm: type[nn.Module]) -> tuple[nn.Module, torch.Tensor, torch.Tensor]:
    torch.manual_seed(0)
    inputs = torch.randn(64, 16)
    model = nn.Sequential(nn.Linear(16, 40), norm(40), nn.GELU(), nn.Linear(40, 4))
    return model, inputs, inputs[:, :4].argmax(1)


def train(packages: dict[str, ModuleType]) -> list[float]:
    """Torch's own parts stand in for packages that are absent."""
    model, inputs, labels = make_problem(nn.LayerNorm)
    if "normalization" in packages:
        packages["normalization"].fuse_norms(model)
        assert type(model.get_submodule("1")) is packages["normalization"].FusedLayerNorm
    adam = packages["optimizers"].FusedAdam if "optimizers" in packages else torch.optim.Adam
    optimizer = adam(model.parameters(), lr=0.03)
    cross_entropy = packages.get("xentropy", nn.functional).cross_entropy
    mixed = packages["amp"].MixedPrecision(model, optimizer, "O2") if "amp" in packages else None
    losses = []
    for _ in range(STEPS):
        loss = cross_entropy(model(inputs), labels)
        if mixed:
            mixed.backward(loss)
            mixed.step()
        else:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def train_with_apex() -> list[float]:
    apex = importlib.import_module("apex")
    model, inputs, labels = make_problem(apex.normalization.FusedLayerNorm)
    optimizer = apex.optimizers.FusedAdam(model.parameters(), lr=0.03)
    model, optimizer = apex.amp.initialize(model, optimizer, opt_level="O2", verbosity=0)
    losses = []
    for _ in range(STEPS):
        loss = nn.functional.cross_entropy(model(inputs), labels)
        optimizer.zero_grad()
        with apex.amp.scale_loss(loss, optimizer) as scaled_loss:
            scaled_loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main(wanted: list[str], kernels: list[str]) -> None:
    packages = import_exactly(wanted, kernels)
    losses = train_with_apex() if "apex" in wanted else train(packages)
    assert losses[-1] < losses[0] / 2, losses
    print(
        f"Python {platform.python_version()}, torch {torch.__version__}, "
        f"{halfstep.backend_for(torch.ones(1))} backend, loss {losses[0]:.2f} -> {losses[-1]:.2f}"
    )


if __name__ == "__main__":
    main(sys.argv[1].split(), sys.argv[2].split())

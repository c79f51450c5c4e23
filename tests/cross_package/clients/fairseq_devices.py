"""fairseq reaches fused code only for CUDA tensors. This lets CPU tensors pass its checks."""

import contextlib
import importlib
import inspect
from types import SimpleNamespace

import torch


class TorchWithCuda:
    def __init__(self, is_available):
        self.cuda = SimpleNamespace(
            is_available=is_available, device=contextlib.nullcontext, current_device=lambda: "cpu"
        )

    def __getattr__(self, name):
        return getattr(torch, name)


def patch_device_checks(monkeypatch):
    def module(name):
        return importlib.import_module(f"fairseq.{name}")

    def compare_with(function, old, new):
        function = inspect.unwrap(function)
        constants = function.__code__.co_consts
        assert old in constants
        changed = tuple(new if constant == old else constant for constant in constants)
        monkeypatch.setattr(function, "__code__", function.__code__.replace(co_consts=changed))

    for name in ("modules.layer_norm", "optim.adam", "optim.fused_adam"):
        monkeypatch.setattr(module(name), "torch", TorchWithCuda(lambda: True))
    # Told of a GPU, this module would save its random state.
    monkeypatch.setattr(module("utils"), "torch", TorchWithCuda(lambda: False))
    compare_with(module("optim.fused_adam").FusedAdamV1.step, "cpu", "meta")
    compare_with(module("modules.cross_entropy").cross_entropy, "cpu", "meta")
    compare_with(module("utils").multi_tensor_total_norm, "cuda", "cpu")

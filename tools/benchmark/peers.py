"""Other libraries' versions of each op, where they are installed. Liger and Apex need a GPU."""

import importlib
import importlib.metadata
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

Functions = dict[str, Callable[..., Any]]


def gpu_peers(op: str, device: torch.device, eps: float, smoothing: float) -> Functions:
    """Each takes the same tensors as the op's eager spelling in ops.py."""
    if device.type != "cuda":
        return {}
    peers: dict[str, Functions] = {}
    if liger := _find("liger-kernel", "liger_kernel.transformers.functional"):
        peers["liger"] = {
            "layer norm": lambda x, w, b: liger.liger_layer_norm(x, w, b, eps),
            "RMS norm": lambda x, w: liger.liger_rms_norm(x, w, eps, in_place=False),
            "cross-entropy": lambda x, t: liger.liger_cross_entropy(
                x, t, label_smoothing=smoothing
            ),
            "linear cross-entropy": liger.liger_fused_linear_cross_entropy,
        }
    if norms := _find("apex", "apex.normalization.fused_layer_norm"):
        peers["apex"] = {
            "layer norm": lambda x, w, b: norms.fused_layer_norm_affine(x, w, b, w.shape, eps),
            "RMS norm": lambda x, w: norms.fused_rms_norm_affine(x, w, w.shape, eps),
        }
        if loss := _find("apex", "apex.contrib.xentropy"):
            apply = loss.SoftmaxCrossEntropyLoss.apply
            peers["apex"]["cross-entropy"] = lambda x, t: apply(x, t, smoothing, -100, True).mean()
    return {name: functions[op] for name, functions in peers.items() if op in functions}


def liger_for(family: str, device: torch.device) -> Callable[[Any], Any] | None:
    """What puts a model of this family on Liger's kernels, if it has any for it.

    That returns a maker of the context to call the model in: Liger also patches the family's
    whole file, which the other contenders must not see.
    """
    liger = _find("liger-kernel", "liger_kernel.transformers") if device.type == "cuda" else None
    if (apply := getattr(liger, f"apply_liger_kernel_to_{family}", None)) is None:
        return None

    def patch(model: Any) -> Callable[[], Any]:
        model = model.get_base_model() if hasattr(model, "get_base_model") else model
        names = vars(sys.modules[type(model).__module__])
        before = dict(names)
        apply(model=model)
        patches = {name: each for name, each in names.items() if each is not before.get(name)}
        names.update(before)
        return lambda: mock.patch.dict(names, patches)

    return patch


def apex_adam(device: torch.device) -> Any:
    optimizers = _find("apex", "apex.optimizers") if device.type == "cuda" else None
    return optimizers and optimizers.FusedAdam


def adams_of_8_bits() -> Functions:
    modules = {name: _find(name, f"{name}.optim") for name in ("torchao", "bitsandbytes")}
    return {name: module.AdamW8bit for name, module in modules.items() if module}


def _find(distribution: str, module: str) -> Any:
    try:
        if "halfstep" in importlib.metadata.version(distribution):  # our own Apex names
            return None
        return importlib.import_module(module)
    except ImportError:
        return None

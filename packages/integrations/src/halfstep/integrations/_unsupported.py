"""The configurations of transformers' Trainer that halfstep does not support."""

from typing import Any

from torch import nn

from halfstep.amp.hosted import Settings

_BY_LAUNCHER = {
    "DEEPSPEED": ("DeepSpeed", "has a mixed precision and an optimizer of its own"),
    "FSDP": ("FSDP", "replaces the weights with shards"),
    "MEGATRON_LM": ("Megatron-LM", "has a training step of its own"),
    "XLA": ("XLA", "has a training step of its own"),
    "fp8": ("fp8", "replaces the model's layers"),
}


def _refuse(what: str, reason: str, fix: str = "Turn that off") -> None:
    raise ValueError(
        f"halfstep's Trainer does not support {what}, which {reason}. "
        f"{fix}, or use transformers.Trainer for this run"
    )


def check_arguments(args: Any) -> None:
    if args.deepspeed or getattr(args, "deepspeed_plugin", None):
        _refuse(*_BY_LAUNCHER["DEEPSPEED"])
    if args.fsdp:
        _refuse(*_BY_LAUNCHER["FSDP"])
    if getattr(args, "half_precision_backend", None) == "apex":
        _refuse('half_precision_backend="apex"', "casts the model itself")
    name = getattr(args.optim, "value", args.optim)
    if "lomo" in name or "layerwise" in name:
        _refuse(f'optim="{name}"', "steps during backward", "Choose another")


def check_launch(accelerator: Any) -> None:
    """Check the settings that ``accelerate launch`` passes through the environment."""
    for choice in (accelerator.distributed_type.value, accelerator.mixed_precision):
        if choice in _BY_LAUNCHER:
            _refuse(*_BY_LAUNCHER[choice], fix="Change Accelerate's configuration")
    sizes = getattr(accelerator, "parallelism_config", None)
    if sizes is not None and sizes.total_size > sizes.dp_replicate_size:
        _refuse("tensor, context or sequence parallelism", "splits the model or its inputs")


def check_model(model: nn.Module, settings: Settings) -> None:
    if settings.policy.rounds_weights and getattr(model, "is_quantized", False):
        _refuse("a quantized model", "has weights that must not be cast", 'Pass opt_level="O1"')

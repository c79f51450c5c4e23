"""What each opt level means, and how ``initialize``'s other arguments change that."""

import dataclasses
from typing import Any

import torch

from halfstep.core.tensors import HALF_DTYPES


@dataclasses.dataclass
class Options:
    """Programs read and write these as ``_amp_state.opt_properties``."""

    opt_level: str
    cast_model_type: torch.dtype | None  # None leaves the weights as they are
    patch_torch_functions: bool
    keep_batchnorm_fp32: bool
    master_weights: bool
    loss_scale: float | str
    enabled: bool = True

    @property
    def options(self) -> dict[str, Any]:
        return vars(self)

    @property
    def has_half_weights(self) -> bool:
        return self.cast_model_type in HALF_DTYPES

    @property
    def half_dtype(self) -> torch.dtype | None:
        """The 16-bit dtype that the model computes in, if there is one."""
        if self.has_half_weights:
            return self.cast_model_type
        return torch.float16 if self.patch_torch_functions else None


_LEVELS = {
    "O0": Options("O0", torch.float32, False, True, False, 1.0),
    "O1": Options("O1", None, True, True, False, "dynamic"),
    "O2": Options("O2", torch.float16, False, True, True, "dynamic"),
    "O3": Options("O3", torch.float16, False, False, False, 1.0),
}


def disabled() -> Options:
    return dataclasses.replace(_LEVELS["O0"], enabled=False)


def resolve_options(
    opt_level: str,
    cast_model_type: torch.dtype | None,
    loss_scale: float | str | None,
    **flags: Any,
) -> Options:
    """None keeps the level's own value. Values may be strings, as a command line gives them."""
    if opt_level not in _LEVELS:
        raise ValueError(f"opt_level must be one of {tuple(_LEVELS)} (letter O), got {opt_level!r}")
    changes: dict[str, Any] = {
        name: _flag(name, value) for name, value in flags.items() if value is not None
    }
    if cast_model_type is not None:
        changes["cast_model_type"] = _model_dtype(cast_model_type)
    if loss_scale is not None:
        changes["loss_scale"] = _scale(loss_scale)
    options = dataclasses.replace(_LEVELS[opt_level], **changes)
    if options.patch_torch_functions and not options.has_half_weights:
        if not options.keep_batchnorm_fp32:
            raise ValueError("keep_batchnorm_fp32=False needs 16-bit weights; use O2 or O3")
        if options.master_weights:
            raise ValueError("master_weights=True needs 16-bit weights; use O2 or O3")
    return options


def _flag(name: str, value: object) -> bool:
    if value not in (True, False, "True", "False"):
        raise ValueError(f"{name} must be True, False or None, got {value!r}")
    return value in (True, "True")


def _model_dtype(value: object) -> object:
    if value is False:
        return None
    if value not in (torch.float32, *HALF_DTYPES):
        raise ValueError(f"cast_model_type must be float16, bfloat16 or float32, got {value!r}")
    return value


def _scale(value: float | str) -> float | str:
    try:
        return value if value == "dynamic" else float(value)
    except (TypeError, ValueError):
        raise ValueError(f'loss_scale must be "dynamic" or a number, got {value!r}') from None

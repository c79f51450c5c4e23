"""Apex's automatic mixed precision."""

from apex._absent import explain_missing
from apex.amp import _initialize  # noqa: F401
from apex.amp._amp_state import _amp_state, master_params
from apex.amp._backward import scale_loss
from apex.amp._casts import disable_casts
from apex.amp.amp import (
    float_function,
    half_function,
    init,
    promote_function,
    register_float_function,
    register_half_function,
    register_promote_function,
)
from apex.amp.frontend import initialize, load_state_dict, state_dict

__all__ = [
    "_amp_state",
    "disable_casts",
    "float_function",
    "half_function",
    "init",
    "initialize",
    "load_state_dict",
    "master_params",
    "promote_function",
    "register_float_function",
    "register_half_function",
    "register_promote_function",
    "scale_loss",
    "state_dict",
]
__getattr__ = explain_missing(__name__)

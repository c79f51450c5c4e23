"""Adds a hint on how to fix it to an error of torch's that 16 bits have caused."""

import re

_FOR_CONSTANTS = (
    "A constant in the model is beyond the range of its 16-bit dtype. Write it as "
    "torch.finfo(tensor.dtype).min or .max, name its module in keep_fp32, or use "
    "dtype=torch.bfloat16."
)
_FOR_NEW_LAYERS = (
    "Some of this model's weights are in 16 bits. Cast the other tensor to their dtype, or name "
    "the module in keep_fp32. After adding or casting layers, call mp.release() and wrap again."
)
_FOR_TWO_HALVES = (
    "On a CPU, autocast cannot combine fp16 and bf16 tensors. Train in the 16-bit dtype that the "
    "model's frozen weights are in, or load them in the dtype of the run."
)
_DTYPES = re.compile(r"\b(?:float|half|bfloat16)(?:tensor)?\b", re.IGNORECASE)


def add_hint(error: BaseException, for_mixed_dtypes: str = _FOR_NEW_LAYERS) -> None:
    """An error has at most one hint: that of the innermost caller."""
    message = str(error)
    if not isinstance(error, RuntimeError) or hasattr(error, "halfstep_hint"):
        return
    if "Half without overflow" in message or "BFloat16 without overflow" in message:
        hint = _FOR_CONSTANTS  # where no other value would do, or where the mode does not reach
    elif "at::autocast::prioritize" in message:
        hint = _FOR_TWO_HALVES
    elif "type" in message and len({name.lower() for name in _DTYPES.findall(message)}) > 1:
        hint = for_mixed_dtypes
    else:
        return
    error.args, vars(error)["halfstep_hint"] = (f"{message}. {hint}",), hint

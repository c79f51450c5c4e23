"""Adds the cure to errors of torch that 16 bits have caused."""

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
_DTYPES = re.compile(r"\b(?:float|half|bfloat16)(?:tensor)?\b", re.IGNORECASE)


def add_cure(error: BaseException, for_mixed_dtypes: str = _FOR_NEW_LAYERS) -> None:
    """An error has at most one cure: that of the innermost caller."""
    message = str(error)
    if not isinstance(error, RuntimeError) or hasattr(error, "halfstep_cure"):
        return
    if "Half without overflow" in message or "BFloat16 without overflow" in message:
        cure = _FOR_CONSTANTS  # where no other value would do, or where the mode does not reach
    elif "type" in message and len({name.lower() for name in _DTYPES.findall(message)}) > 1:
        cure = for_mixed_dtypes
    else:
        return
    error.args, vars(error)["halfstep_cure"] = (f"{message}. {cure}",), cure

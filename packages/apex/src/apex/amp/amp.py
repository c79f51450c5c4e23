"""The API of 2018. Programs also import the rest of amp from this module."""

from apex.amp._casts import (
    float_function,
    half_function,
    promote_function,
    register_float_function,
    register_half_function,
    register_promote_function,
)
from apex.amp.frontend import initialize, load_state_dict, state_dict
from apex.amp.handle import AmpHandle, NoOpHandle

__all__ = [
    "float_function",
    "half_function",
    "init",
    "initialize",
    "load_state_dict",
    "promote_function",
    "register_float_function",
    "register_half_function",
    "register_promote_function",
    "state_dict",
]


def init(
    enabled: bool = True,
    loss_scale: float | str = "dynamic",
    enable_caching: bool = True,
    verbose: bool = False,
    allow_banned: bool = False,
) -> NoOpHandle:
    """Turn on autocast to fp16 in this thread, until the handle's ``_deactivate()``.

    It covers CUDA tensors, or on a machine with no GPU, CPU tensors::

        handle = amp.init()
        with handle.scale_loss(model(batch).mean(), optimizer) as scaled_loss:
            scaled_loss.backward()
        optimizer.step()

    Args:
        enable_caching: casts of weights are never kept, so none can go stale.
        allow_banned: ``binary_cross_entropy`` always runs in fp32.
    """
    if not enabled:
        return NoOpHandle()
    handle = AmpHandle(loss_scale, enable_caching, verbose)
    handle._activate(everywhere=True)
    return handle

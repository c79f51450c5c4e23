"""The first-use check of the routes that call torch's private kernels."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from halfstep.core.backends import Backends, probe_values
from halfstep.core.cuda import KernelsUnavailableError
from halfstep.models.layers.attention.route import Route, Settings
from halfstep.models.layers.packing import Packing
from halfstep.models.ops import attention_torch

MOST_SEQUENCES = 2**16 - 1  # those kernels index them by a grid's y or z

MakeRoute = Callable[[Tensor, Packing, Settings], Route]

_LENGTH, _SHORT = 200, 70  # several of the kernels' blocks, and none whole
_WINDOW = 20, 9


def passes_check(
    name: str, route: MakeRoute, like: Tensor, settings: Settings, needs_gapless: bool = False
) -> bool:
    """Whether the route agrees with float64 on this GPU, for this dtype and kind of attention.

    ``needs_gapless`` is for a route whose windows take only such batches.
    """
    window = settings.window and _WINDOW
    small = Settings(
        2, settings.head_size, settings.p and 0.5, 0.7 / settings.head_size**0.5, window
    )
    probe = functools.partial(_probe, name, like, small, needs_gapless and bool(window))
    return Backends(name, cuda=route, torch=None).choose([like], probe, small) == "cuda"


def _probe(
    name: str, like: Tensor, settings: Settings, is_gapless: bool, route: MakeRoute | None
) -> list[Tensor]:
    """A route's results, or the right ones for None."""
    device, dtype, width = like.device, like.dtype, settings.heads * settings.head_size
    # The second sequence is padded on the left. Some of that padding sees no key in a window.
    sources = torch.arange(2 * _LENGTH, device="cpu")
    sources[_LENGTH:] = sources[_LENGTH:].roll(_SHORT)
    counts = [_LENGTH, _SHORT if is_gapless else _LENGTH - 1]
    packing = Packing((2, _LENGTH), device, sources[: sum(counts)], counts, [_LENGTH, _SHORT], None)
    qkv = probe_values(packing.rows, 3 * width, seed=0, device=device, dtype=dtype)
    grad = probe_values(packing.rows, width, seed=1, device=device, dtype=dtype)
    plain = settings._replace(p=0.0)
    if route is None:
        operands = plain.operands(qkv.double(), packing, None)
        output, _ = attention_torch.forward(operands)
        grad_qkv, _ = attention_torch.backward(operands, (), grad.double(), [True, False])
        return [output.to(dtype), grad_qkv.to(dtype), grad.new_ones((), dtype=torch.bfloat16)]

    rng_state = torch.cuda.get_rng_state(device)
    try:
        bound = route(like, packing, plain)
        output, saved = bound.forward(qkv, None)
        grad_qkv, _ = bound.backward(saved, None, grad, False)
        agreement = _mask_agreement(route(like, packing, settings), qkv)
    except torch.OutOfMemoryError:
        raise
    except (AttributeError, RuntimeError, TypeError, ValueError) as error:
        raise KernelsUnavailableError(f"torch's {name} fails on {device}: {error}") from error
    finally:
        torch.cuda.set_rng_state(rng_state, device)
    return [output, grad_qkv, agreement.bfloat16()]  # for that dtype's tolerance


def _mask_agreement(route: Route, qkv: Tensor) -> Tensor:
    """1 if backward draws the dropout mask that forward did, and else about the share kept.

    The output is linear in V, so for any one mask <output, grad> = <V, V's gradient>.
    """
    width = qkv.shape[1] // 3
    output, saved = route.forward(qkv, None)
    grad_values: Tensor = route.backward(saved, None, output.clone(), False)[0][:, -width:]
    return (grad_values.float() * qkv[:, -width:]).sum() / output.float().square().sum()

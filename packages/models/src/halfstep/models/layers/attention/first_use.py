"""The first-use check of the routes that call torch's private kernels."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from halfstep.core.backends import Backends, probe_values
from halfstep.core.cuda import KernelsUnavailableError
from halfstep.models.layers.attention.cpu import CpuRoute
from halfstep.models.layers.attention.route import Route, Settings, Window
from halfstep.models.layers.packing import Packing

MOST_SEQUENCES = 2**16 - 1  # those kernels index them by a grid's y or z

MakeRoute = Callable[[Tensor, Packing, Settings], Route]

_LENGTH, _SHORT = 200, 70  # several of the kernels' blocks, and none whole
_SOURCE_LENGTH = 140
_WINDOW = 20, 9


class _Kind(NamedTuple):
    """The calls that one check stands for."""

    head_size: int
    p: float
    window: Window | None
    cross: bool
    biased: bool
    with_padding: bool  # among the queries


def passes_check(
    name: str,
    route: MakeRoute,
    like: Tensor,
    packing: Packing,
    settings: Settings,
    masks_padding: bool = True,
) -> bool:
    """Whether the route agrees with float64 on this GPU, for this dtype and kind of attention.

    ``masks_padding`` is whether its windows take batches with computed padding.
    """
    window, with_padding = settings.window and _WINDOW, masks_padding or not settings.window
    if settings.is_causal(packing):
        with_padding = packing.counts != packing.keys  # without it, no mask is passed
        window = _LENGTH - 1, 0
    options = window, bool(settings.source), settings.biased, with_padding
    kind = _Kind(settings.head_size, settings.p and 0.5, *options)
    probe = functools.partial(_probe, name, like, kind)
    return Backends(name, cuda=route, torch=None).choose([like], probe, kind) == "cuda"


def _probe(name: str, like: Tensor, kind: _Kind, route: MakeRoute | None) -> list[Tensor]:
    """A route's results, or the right ones for None."""
    device, dtype, width = like.device, like.dtype, 2 * kind.head_size
    packing = _packing(_LENGTH, kind.with_padding, device)
    source = _packing(_SOURCE_LENGTH, True, device) if kind.cross else None
    scale = 0.7 / kind.head_size**0.5
    plain = Settings(2, kind.head_size, 0.0, scale, kind.window, source, kind.biased)
    values = functools.partial(probe_values, device=device, dtype=dtype)
    inputs = [values(packing.rows, width if source else 3 * width, seed=0)]
    grad = values(packing.rows, width, seed=1)
    if source:
        inputs.append(values(source.rows, 2 * width, seed=2))
    if kind.biased:
        inputs.append(values(2, 2 * _LENGTH - 1, seed=2).float().requires_grad_())
    if route is None:  # the CPU's route is made of ops that every device has
        exact = [each.double().requires_grad_(each.requires_grad) for each in inputs]
        results = _both_passes(CpuRoute(exact[0], packing, plain), exact, grad.double())
        return [*(each.to(dtype) for each in results), grad.new_ones((), dtype=torch.bfloat16)]

    rng_state = torch.cuda.get_rng_state(device)
    try:
        results = _both_passes(route(like, packing, plain), inputs, grad)
        with_dropout = route(like, packing, plain._replace(p=kind.p))
        agreement = _mask_agreement(with_dropout, inputs, int(kind.cross))
    except torch.OutOfMemoryError:
        raise
    except (AttributeError, RuntimeError, TypeError, ValueError) as error:
        raise KernelsUnavailableError(f"torch's {name} fails on {device}: {error}") from error
    finally:
        torch.cuda.set_rng_state(rng_state, device)
    return [*results, agreement.bfloat16()]  # for that dtype's tolerance


def _packing(length: int, with_padding: bool, device: torch.device) -> Packing:
    """The second sequence is padded on the left. Some of that padding sees no key in a window."""
    sources = torch.arange(2 * length, device="cpu")
    sources[length:] = sources[length:].roll(_SHORT)
    counts = [length, length - 1 if with_padding else _SHORT]
    return Packing((2, length), device, sources[: sum(counts)], counts, [length, _SHORT], None)


def _both_passes(route: Route, inputs: list[Tensor], grad: Tensor) -> list[Tensor]:
    output, saved = route.forward(inputs[0], None, *inputs[1:])
    grad_qkv, _, *grad_context = route.backward(saved, None, grad, False)
    return [output, grad_qkv, *grad_context]


def _mask_agreement(route: Route, inputs: list[Tensor], values_at: int) -> Tensor:
    """1 if backward draws the dropout mask that forward did, and else about the share kept.

    The output is linear in V, so for any one mask <output, grad> = <V, V's gradient>.
    """
    output, saved = route.forward(inputs[0], None, *inputs[1:])
    grad_qkv, _, *grad_context = route.backward(saved, None, output.clone(), False)
    products: Tensor = [grad_qkv, *grad_context][values_at].float() * inputs[values_at]
    return products[:, -output.shape[1] :].sum() / output.float().square().sum()

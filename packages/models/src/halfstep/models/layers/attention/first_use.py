"""The first-use check of the routes that call torch's private kernels."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from halfstep.core.backends import Backends, probe_values
from halfstep.core.cuda import KernelsUnavailableError
from halfstep.models.layers.attention.cpu import CpuRoute
from halfstep.models.layers.attention.places import places_of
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
    side: int  # of that padding: -1 for the left alone, 1 for the right, and 0 for among the keys
    group: int


def passes_check(
    name: str, route: MakeRoute, like: Tensor, packing: Packing, settings: Settings
) -> bool:
    """Whether the route agrees with float64 on this GPU, for this dtype and kind of attention."""
    window, with_padding, side = settings.window, True, -1
    if window:
        window = (
            _LENGTH - 1 if settings.is_causal(packing) else _WINDOW[0],
            window[1] and _WINDOW[1],
        )
        if settings.goes_by_rows(packing):
            with_padding = packing.counts != packing.keys
        elif not window[1]:  # which would hide all keys from padding on the left
            side = 0 if places_of(packing).has_inner_padding else 1
    group = min(settings.group, 2)
    options = window, bool(settings.source), settings.biased, with_padding, side, group
    kind = _Kind(settings.head_size, settings.p and 0.5, *options)
    probe = functools.partial(_probe, name, like, kind)
    return Backends(name, cuda=route, torch=None).choose([like], probe, kind) == "cuda"


def _probe(name: str, like: Tensor, kind: _Kind, route: MakeRoute | None) -> list[Tensor]:
    """A route's results, or the right ones for None."""
    device, dtype, heads = like.device, like.dtype, 2 * kind.group
    width, kv_width = heads * kind.head_size, 2 * kind.head_size
    packing = _packing(_LENGTH, kind.with_padding, kind.side, device)
    source = _packing(_SOURCE_LENGTH, True, -1, device) if kind.cross else None
    scale = 0.7 / kind.head_size**0.5
    plain = Settings(
        heads, kind.head_size, 0.0, scale, kind.window, source, kind.biased, 0, kind.group
    )
    values = functools.partial(probe_values, device=device, dtype=dtype)
    inputs = [values(packing.rows, width if source else width + 2 * kv_width, seed=0)]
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
        agreement = _mask_agreement(with_dropout, inputs, int(kind.cross), kv_width)
    except torch.OutOfMemoryError:
        raise
    except (AttributeError, RuntimeError, TypeError, ValueError) as error:
        raise KernelsUnavailableError(f"torch's {name} fails on {device}: {error}") from error
    finally:
        torch.cuda.set_rng_state(rng_state, device)
    return [*results, agreement.bfloat16()]  # for that dtype's tolerance


def _packing(length: int, with_padding: bool, side: int, device: torch.device) -> Packing:
    """The second sequence is padded. Some of that padding sees no key in a window."""
    sources = torch.arange(2 * length, device="cpu")
    sources[length:] = sources[length:].roll(_SHORT if side < 0 else -_SHORT)
    if side == 0:  # the last key changes places with the padding after it
        pair = sources[length + _SHORT - 1 :][:2]
        pair[:] = pair.flip(0)
    counts = [length, length - 1 if with_padding else _SHORT]
    return Packing((2, length), device, sources[: sum(counts)], counts, [length, _SHORT], None)


def _both_passes(route: Route, inputs: list[Tensor], grad: Tensor) -> list[Tensor]:
    output, saved = route.forward(inputs[0], None, *inputs[1:])
    grad_qkv, _, *grad_context = route.backward(saved, None, grad, False)
    return [output, grad_qkv, *grad_context]


def _mask_agreement(route: Route, inputs: list[Tensor], values_at: int, kv_width: int) -> Tensor:
    """1 if backward draws the dropout mask that forward did, and else about the share kept.

    The output is linear in V, so for any one mask <output, grad> = <V, V's gradient>.
    """
    output, saved = route.forward(inputs[0], None, *inputs[1:])
    grad_qkv, _, *grad_context = route.backward(saved, None, output.clone(), False)
    products: Tensor = [grad_qkv, *grad_context][values_at].float() * inputs[values_at]
    return products[:, -kv_width:].sum() / output.float().square().sum()

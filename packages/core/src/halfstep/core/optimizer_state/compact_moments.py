"""Adam's two moments in 16 bits an element, and 64 bits of scales for each block of 64 elements.

The second moment has a 9-bit code on a logarithmic grid: evenly spaced fp32 bit patterns, so the
error is relative. Each block uses the finest grid that spans its values. Coarser grids are subsets
of finer ones, so a value does not move when its neighbours change. Code 0 means a *floor*, below
which eps dominates the second moment. Elements with no gradient go there, and so do not widen the
grid.

The first moment has 7 bits, and is kept as its ratio to the second's root. That is about the size
of the update, and so is alike for large and small gradients.

A step rounds both stochastically: rounding to nearest would lose every change under half a code. On
a coarse grid, the rounding is unbiased in the second moment's logarithm. The update divides by the
moment's root, so this leaves a third of the bias that unbiased rounding of the moment would. The
kernels' side is csrc/optimizers/moment_storage.h.

==============  ==========================================================================
an element      bits 0-8 the second moment's code; bits 9-15 the ratio, signed
a block, low    the ratio's step, an fp32
a block, high   bits 0-18 the grid's base; 19-22 its bits a binade; 23-30 the floor's exponent
==============  ==========================================================================
"""

import math

import torch
from torch import Tensor

__all__ = ["BLOCK", "block_draws", "decode", "element_draws", "encode", "floor_under", "in_blocks"]

BLOCK = 64

_INFINITY_BITS = 0x7F800000
_LEAST_RATIO_BITS = 0x0D800000  # 2^-100, so that 1 / step is finite
_TO_NEAREST = -0x7FFF8000  # the draw that is one half in each of its fields
_DRAW_STRIDE = 0x9E3779B9
_WORD = 0xFFFFFFFF


def floor_under(second_moment: float) -> int:
    """The fp32 bits of the largest power of two that is at most this value, or of zero."""
    exponent = math.frexp(second_moment)[1] - 1 if second_moment else -127
    return min(max(exponent + 127, 0), 254) << 23


def in_blocks(flat: Tensor) -> Tensor:
    """View as one row per block. If the last block is partial, return a zero-padded copy."""
    padding = -len(flat) % BLOCK
    return (torch.nn.functional.pad(flat, (0, padding)) if padding else flat).view(-1, BLOCK)


def block_draws(step: Tensor, blocks: int) -> Tensor:
    """Random bits that depend only on the step and the block, so runs and replicas agree."""
    return _scrambled(_scrambled(step.long()) + torch.arange(blocks, device=step.device)).int()


def element_draws(of_blocks: Tensor) -> Tensor:
    return of_blocks[:, None] + (torch.arange(BLOCK, device=of_blocks.device) * _DRAW_STRIDE).int()


def decode(words: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """Return both moments in fp32. ``scales`` is a column, or has an entry for each element."""
    ratio_step, grid = scales.int().view(torch.float32), (scales >> 32).int()
    words = words.int()
    code = words & 511
    is_above_floor = code.clamp(max=1)
    floor = grid & _INFINITY_BITS
    second = code.add_(grid & 0x7FFFF).bitwise_left_shift_(23 - (grid >> 19 & 15))
    second.sub_(floor).mul_(is_above_floor).add_(floor)
    first = words.bitwise_right_shift_(9).float().mul_(ratio_step).mul_(_rough_root(second))
    return first, second.view(torch.float32)


def encode(
    first: Tensor, second: Tensor, floor: int, draws: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Quantize blocks of fp32 moments to words and scales. With no draws, round to nearest."""
    if draws is None:
        draws = torch.full((1, 1), _TO_NEAREST, dtype=torch.int32, device=first.device)
    bits = second.view(torch.int32).clamp(floor, _INFINITY_BITS)
    ratio = (first / _rough_root(bits)).nan_to_num_(0.0, 0.0, 0.0)
    is_above_floor = (bits - floor).clamp_(max=1)

    largest = bits.amax(1, keepdim=True)
    depth = (_INFINITY_BITS - bits).mul_(is_above_floor).amax(1, keepdim=True)
    least = torch.minimum(_INFINITY_BITS - depth, largest)
    # The finest grid on which the span takes no more than 504 codes. Rounding may add a few.
    span = ((largest - least) >> 8).float() * (65 / 64)
    shift = ((span.view(torch.int32) >> 23) - 127).clamp_(min=12)
    base = ((least >> shift) - 1).clamp_(min=0)
    largest_ratio = ratio.abs().view(torch.int32).amax(1, keepdim=True).clamp_(_LEAST_RATIO_BITS)
    ratio_step = largest_ratio.view(torch.float32) * (1 / 63)

    bits += (draws >> (32 - shift)).bitwise_and_((1 << shift) - 1)
    is_coarse = shift >= 18
    if not bits.is_cpu or is_coarse.any():  # a draw u gains u (1 - u) / 2 of the relative spacing
        share = (draws >> 16).bitwise_and_(0xFFFF)
        gain = (0xFFFF - share).mul_(3).bitwise_right_shift_(1).mul_(share)
        bits += gain >> (57 - 2 * shift).where(is_coarse, 31)
    code = bits.bitwise_right_shift_(shift).sub_(base).clamp_(min=0)
    # Just under 2^16, so that the largest ratio cannot round up to 64.
    fixed = ratio.mul_(65535.9 / ratio_step).int().add_(draws & 0xFFFF)
    words = fixed.bitwise_right_shift_(7).bitwise_and_(-512).bitwise_or_(code)
    grid = (23 - shift) << 19 | base | floor
    return words.short(), (grid.long() << 32 | ratio_step.view(torch.int32)).squeeze(1)


def _rough_root(bits: Tensor) -> Tensor:
    """Approximate the square root to within 7%. The result is never zero."""
    return (bits >> 1).add_(0x1FC00000).view(torch.float32)


def _scrambled(bits: Tensor) -> Tensor:
    """A hash of the low 32 bits, with the multipliers of Wellons's lowbias32."""
    bits = bits & _WORD
    bits = (bits ^ bits >> 16) * 0x7FEB352D & _WORD
    bits = (bits ^ bits >> 15) * 0x846CA68B & _WORD
    return bits ^ bits >> 16

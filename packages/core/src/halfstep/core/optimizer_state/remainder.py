"""Stores a weight in 24 bits: 16 bits, and a signed byte (the remainder) in 256ths of an ULP.

The remainder is at most half an ULP, so a stale one, left after the weight was edited, never
changes the rounded value. Zero, infinity and NaN have no remainder. The kernels' side is
csrc/common/weight_storage.h.
"""

import torch
from torch import Tensor

from halfstep.core.chunks import flat_pieces

__all__ = [
    "REMAINDER_DTYPES", "exact_weight", "is_remainder", "joined", "split", "store_remainder",
    "weight_dtype_of",
]  # fmt: skip

# A remainder's dtype tells which kind of weight it belongs to. Its bits are signed in both.
REMAINDER_DTYPES = {torch.float16: torch.int8, torch.bfloat16: torch.uint8}
_WEIGHT_DTYPES = {remainder: weight for weight, remainder in REMAINDER_DTYPES.items()}
_SPARE_BITS = {torch.float16: 5, torch.bfloat16: 8}  # of an fp32, below the remainder's
_INFINITY_BITS = {torch.float16: 0x7C00, torch.bfloat16: 0x7F80}
_NAN_BITS = 0x7FC00000


def is_remainder(tensor: Tensor) -> bool:
    return tensor.dtype in _WEIGHT_DTYPES


def weight_dtype_of(remainder: Tensor) -> torch.dtype:
    return _WEIGHT_DTYPES[remainder.dtype]


def joined(weight: Tensor, remainder: Tensor, breaks_ties: bool = False) -> Tensor:
    """Combine both into fp32. With ``breaks_ties``, the result always rounds back to ``weight``."""
    size = weight.view(torch.int16) & 0x7FFF
    has_one = size.clamp(max=1) * (_INFINITY_BITS[weight.dtype] - size).clamp_(0, 1)
    offset = (remainder.view(torch.int8) * has_one).int() << _SPARE_BITS[weight.dtype]
    if breaks_ties:
        offset += offset == -128 << _SPARE_BITS[weight.dtype]
    wide = weight.float()
    return _gathered(offset.add_(_spread(wide, weight.dtype)), weight.dtype).copysign_(wide)


def split(exact: Tensor, dtype: torch.dtype, draws: Tensor) -> tuple[Tensor, Tensor]:
    """Split into weight and remainder, rounding stochastically by the low bits of ``draws``."""
    spare = _SPARE_BITS[dtype]
    bits = _spread(exact, dtype).clamp_(max=_NAN_BITS)
    lost: Tensor | int = (1 << spare) - 1
    if dtype is torch.float16:  # zero has no remainder, so the next value is 128 steps away
        lost = (bits - 0x38001000).bitwise_right_shift_(31).bitwise_and_(0xFFF).bitwise_or_(lost)
    bits.add_(draws & lost).bitwise_and_(~lost)
    remainder = (bits >> spare).to(torch.int8).view(REMAINDER_DTYPES[dtype])
    bits.add_(128 << spare).bitwise_and_(-256 << spare)
    return _gathered(bits, dtype).copysign_(exact).to(dtype), remainder


def exact_weight(weight: Tensor, remainder: Tensor, out: Tensor | None = None) -> Tensor:
    """``joined``, a chunk at a time. A remainder that was made for another dtype is ignored."""
    weight = weight.detach()
    out = torch.empty_like(weight, dtype=torch.float32) if out is None else out
    fits = weight_dtype_of(remainder) is weight.dtype and remainder.dim() == weight.dim()
    if not fits or weight.is_meta or remainder.is_meta:
        return out.copy_(weight)
    if remainder.shape != weight.shape:  # it has been resized
        common = tuple(map(slice, map(min, remainder.shape, weight.shape)))
        exact_weight(weight[common], remainder[common], out.copy_(weight)[common])
        return out
    for target, rounded, rest in flat_pieces([out], [weight, remainder]):
        target.copy_(joined(rounded, rest.to(rounded.device), breaks_ties=True))
    return out


def store_remainder(remainder: Tensor, exact: Tensor) -> None:
    """Store the error of rounding ``exact`` to nearest in ``remainder``, a chunk at a time."""
    dtype = weight_dtype_of(remainder)
    spare = _SPARE_BITS[dtype]
    for target, values in flat_pieces([remainder], [exact.detach()]):
        values = values.to(target.device)
        rounded = values.to(dtype).float()
        offset = _spread(values.float(), dtype) - _spread(rounded, dtype)
        steps = ((offset + (1 << spare - 1)) >> spare).clamp_(-128, 127)
        target.view(torch.int8).copy_(steps * (rounded.isfinite() & (rounded != 0)))


def _spread(values: Tensor, dtype: torch.dtype) -> Tensor:
    """The magnitudes' bits, arranged so that every 16-bit ULP spans as many integers.

    For that, fp16's subnormal range moves into the one binade below its normal range.
    """
    size = values.view(torch.int32) & 0x7FFFFFFF
    if dtype is torch.float16:
        return size.clamp_(min=size.view(torch.float32).mul(0.5).add_(2.0**-15).view(torch.int32))
    return size


def _gathered(bits: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype is torch.float16:
        bits = bits.clamp(max=bits.view(torch.float32).mul(2).sub_(2.0**-14).view(torch.int32))
    return bits.view(torch.float32)

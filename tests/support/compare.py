"""Element-by-element comparison with float64, with a bound that follows from the dtype."""

import torch

DTYPES = [torch.float16, torch.bfloat16, torch.float32]

# What a short chain of fp32 operations, or a pairwise sum, may lose.
FP32_ERROR = 16 * torch.finfo(torch.float32).eps


def assert_close(actual, expected, *, terms=None, roundings=1):
    """Require `actual` to be float64 `expected`, computed in fp32 and rounded to its dtype.

    `terms` is the size of what was added up to give each element: fp32's error is relative to
    that, not to a result that cancelled. It defaults to the largest expected value.
    """
    assert expected.dtype == torch.float64
    assert actual.shape == expected.shape
    info = torch.finfo(actual.dtype)
    overflowed = expected.detach().cpu().to(actual.dtype).double()
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu()
    finite = overflowed.isfinite()
    if terms is None:
        terms = expected[finite].abs().max() if finite.any() else 0.0
    rounding = roundings * info.eps / 2 * expected.abs().clamp(min=info.smallest_normal)
    bound = rounding + FP32_ERROR * torch.as_tensor(terms).detach().cpu().double()
    same_special = (actual == overflowed) | (actual.isnan() & expected.isnan())
    good = torch.where(finite, (actual - expected).abs() <= bound, same_special)
    if not good.all():
        first = tuple((~good).nonzero()[0].tolist())
        raise AssertionError(
            f"{int((~good).sum())} of {good.numel()} elements are off; at {first}: "
            f"{actual[first].item()!r}, expected {expected[first].item()!r} "
            f"within {bound.expand_as(good)[first].item():.3g}"
        )

"""Compares a run in 16 bits with the same run in fp32."""

import torch


def weights(model):
    return {key: value.detach().cpu().clone() for key, value in model.state_dict().items()}


def assert_moved_alike(actual, expected, start, dtype):
    """Each tensor is within a few roundings of the distance that training moved the weights."""
    bound = 20 * torch.finfo(dtype).eps if dtype != torch.float32 else 1e-4
    assert actual.keys() == expected.keys()
    longest = max((expected[key] - start[key]).float().norm() for key in expected)
    assert longest > 0
    for key, value in expected.items():
        assert actual[key].dtype == value.dtype, key
        moved = (value - start[key]).float().norm().clamp(min=longest / 20)
        assert (actual[key] - value).float().norm() <= bound * moved, key

"""For ``halfstep doctor``: a layer norm in fp16, forward and backward."""

import torch

from halfstep.core.doctor.self_testing import Pairs, both_passes, fp16_values
from halfstep.normalization import layer_norm

__all__ = ["run"]


def run(device: torch.device) -> Pairs:
    weight, bias = fp16_values(device, 200), fp16_values(device, 200, seed=1)
    return both_passes(
        lambda x, w, b: layer_norm(x, (200,), w, b),
        lambda x, w, b: torch.nn.functional.layer_norm(x, (200,), w, b),
        [fp16_values(device, 5, 200), weight, bias],
    )

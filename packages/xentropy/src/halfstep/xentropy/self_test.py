"""For ``halfstep doctor``: a smoothed cross-entropy in fp16, forward and backward."""

import torch

from halfstep.core.doctor.self_testing import Pairs, both_passes, fp16_values
from halfstep.xentropy import cross_entropy

__all__ = ["run"]


def run(device: torch.device) -> Pairs:
    target = torch.tensor([0, 77, -100, 200])
    return both_passes(
        lambda logits: cross_entropy(logits, target.to(device), label_smoothing=0.1),
        lambda logits: torch.nn.functional.cross_entropy(logits, target, label_smoothing=0.1),
        [fp16_values(device, 4, 201)],
    )

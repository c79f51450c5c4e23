"""The fused forward of a vision transformer: a class token, and a token for each patch."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from halfstep.core.tensors import ORDINARY_TYPES
from halfstep.models.huggingface.arguments import Arguments
from halfstep.models.huggingface.encoder import OPTIONS, Encoder
from halfstep.models.layers.plan import Reads
from halfstep.models.layers.refusal import CannotFuse

_UNDERSTOOD = {"pixel_values", "bool_masked_pos", "interpolate_pos_encoding", *OPTIONS}


@dataclasses.dataclass(frozen=True)
class ImageEncoder(Encoder):
    ties_last_state: bool = False
    plans_after_embedding: bool = True

    def check_call(
        self, module: Any, arguments: Arguments, labels: Tensor | None
    ) -> tuple[tuple[int, int], torch.device]:
        if not arguments.keys() <= _UNDERSTOOD:
            raise CannotFuse("the call has a mask or other arguments")
        images: Any = arguments.get("pixel_values")
        if type(images) not in ORDINARY_TYPES or images.dim() != 4 or not images.numel():
            raise CannotFuse("the call has no plain batch of images")
        if images.device.type not in ("cpu", "cuda"):
            raise CannotFuse("the input is not a batch on a CPU or a GPU")
        return (len(images), 1), images.device  # the embeddings will tell the length

    def describe_padding(self, module: Any, reads: Reads) -> str:
        return ""

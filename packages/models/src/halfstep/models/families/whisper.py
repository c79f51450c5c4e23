"""Whisper: mBART's layers, on 30 seconds of audio with no mask."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.core.tensors import ORDINARY_TYPES
from halfstep.models.families.bart import head_size, read_layer
from halfstep.models.huggingface.arguments import Arguments
from halfstep.models.huggingface.encoder import OPTIONS
from halfstep.models.huggingface.family import Family
from halfstep.models.huggingface.modules import rate_of
from halfstep.models.huggingface.planned_call import PlannedCall
from halfstep.models.huggingface.seq2seq import Seq2SeqLm
from halfstep.models.huggingface.seq2seq_stack import Seq2SeqStack
from halfstep.models.layers.parts import Dropout
from halfstep.models.layers.plan import Reads
from halfstep.models.layers.refusal import CannotFuse


def _embed_audio(encoder: Any, arguments: Arguments) -> Tensor:
    hidden = F.gelu(encoder.conv2(F.gelu(encoder.conv1(arguments["input_features"]))))
    positions = torch.arange(hidden.shape[2], device=hidden.device)
    # In this order the sum is contiguous.
    return Dropout(rate_of(encoder))(encoder.embed_positions(positions) + hidden.mT)


def _embed_text(decoder: Any, arguments: Arguments) -> Tensor:
    if (hidden := arguments.get("inputs_embeds")) is None:
        hidden = decoder.embed_tokens(arguments["input_ids"])
    positions = torch.arange(hidden.shape[1], device=hidden.device)[None]
    hidden = hidden + decoder.embed_positions(hidden, position_ids=positions)
    return Dropout(rate_of(decoder))(hidden)


class _AudioEncoder(Seq2SeqStack):
    def check_names(self, arguments: Arguments) -> None:
        if not arguments.keys() <= {"input_features", "attention_mask", *OPTIONS}:
            raise CannotFuse("the call has other arguments")

    def plan(self, module: Any, arguments: Arguments, reads: Reads, causal: bool = False) -> Any:
        unmasked = {name: each for name, each in arguments.items() if name != "attention_mask"}
        return super().plan(module, unmasked, reads)  # it takes a mask, and ignores it

    def check_call(
        self, module: Any, arguments: Arguments, labels: Tensor | None
    ) -> tuple[tuple[int, int], torch.device]:
        audio: Any = arguments.get("input_features")
        if type(audio) not in ORDINARY_TYPES or audio.device.type not in ("cpu", "cuda"):
            raise CannotFuse("the call has no plain input")
        length = module.config.max_source_positions
        frames = length * module.conv1.stride[0] * module.conv2.stride[0]
        if audio.dim() != 3 or not len(audio) or audio.shape[2] != frames:
            raise CannotFuse(f"the input is not a batch of {frames} frames")
        if module.embed_positions.num_embeddings != length:
            raise CannotFuse("its positions have been resized")
        return (len(audio), length), audio.device


class _Transcriber(Seq2SeqLm):
    def check_labels(self, module: Any, labels: Tensor) -> None:
        super().check_labels(module, labels)
        if labels.shape[1] > module.max_target_positions:
            raise CannotFuse("the labels are too long")  # transformers says so

    def augmented(self, module: Any, source: PlannedCall, arguments: Arguments) -> PlannedCall:
        audio, mask = arguments["input_features"], arguments.get("attention_mask")
        audio = getattr(module.model, "_mask_input_features")(audio, attention_mask=mask)  # noqa: B009
        return source._replace(arguments={"input_features": audio})


_SHARED: Any = {
    "output": "BaseModelOutput",
    "layers": "layers",
    "read_layer": functools.partial(read_layer, norms_first=True),
    "final_norm": "layer_norm",
}

WHISPER = Family(
    "whisper",
    {
        "WhisperEncoder": _AudioEncoder(called={}, embed=_embed_audio, **_SHARED),
        "WhisperDecoder": Seq2SeqStack(
            called={"embed_positions": "WhisperPositionalEmbedding"},
            embed=_embed_text,
            head_size=head_size,
            masks_source=False,
            **_SHARED,
        ),
        "WhisperForConditionalGeneration": _Transcriber(
            inputs=("input_features",), head="proj_out", caches_with_labels=True
        ),
    },
    tuple(
        f"Whisper{name}"
        for name in ("Model", "EncoderLayer", "DecoderLayer", "Attention", "PositionalEmbedding")
    ),
)

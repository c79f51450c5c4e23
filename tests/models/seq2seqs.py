"""Tiny encoder-decoder models with random weights, and their batches."""

import pytest
import torch
from torch import nn

from tests.models import encoders

transformers = pytest.importorskip("transformers")

WORDS, WIDTH, FRAMES, BINS = encoders.WORDS, 32, 14, 5
CLASSES = {
    "t5": "T5ForConditionalGeneration",
    "mt5": "MT5ForConditionalGeneration",
    "bart": "BartForConditionalGeneration",
    "mbart": "MBartForConditionalGeneration",
    "marian": "MarianMTModel",
    "whisper": "WhisperForConditionalGeneration",
}
_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
_TARGETS = [[1, 1, 1, 1, 1], [1, 1, 0, 0, 0], [1, 0, 1, 0, 0], [0, 0, 0, 0, 0]]


def tiny(name, dropout=0.0, **options):
    kind, settings = getattr(transformers, name), {"vocab_size": WORDS, "d_model": WIDTH, **_TOKENS}
    if "T5" in name:
        settings |= dict(d_kv=8, d_ff=20, num_layers=2, num_heads=2, dropout_rate=dropout)
        settings |= dict(relative_attention_num_buckets=8, relative_attention_max_distance=6)
        settings |= dict(feed_forward_proj="gated-gelu")  # one rounding can flip a ReLU
    else:
        for half in ("encoder", "decoder"):
            settings |= {f"{half}_layers": 2, f"{half}_attention_heads": 2, f"{half}_ffn_dim": 20}
        settings |= dict.fromkeys(("dropout", "attention_dropout", "activation_dropout"), dropout)
        if "Whisper" in name:
            settings |= dict(num_mel_bins=BINS, max_source_positions=FRAMES // 2)
            settings |= dict(max_target_positions=80, begin_suppress_tokens=None)
        else:
            settings |= dict(max_position_embeddings=80, scale_embedding=True)
    model = kind(kind.config_class(**settings | options))
    for key, param in model.named_parameters():
        # T5 keeps the scale of its scores in its queries' weights.
        std = 0.2 * 8**-0.5 if key.endswith(".q.weight") else 0.2
        if param.requires_grad:  # fixed positions are not saved
            nn.init.normal_(param, mean=float("norm" in key and key.endswith("weight")), std=std)
    if hasattr(model, "final_logits_bias"):
        model.final_logits_bias.normal_()
    return model.train()


def with_audio(batch):
    """The same batch for Whisper, whose input is a function of the tokens."""
    ids = batch.pop("input_ids")
    waves = torch.arange(1, 2 * BINS + 1, device=ids.device).view(BINS, 1, 2)
    return batch | {"input_features": (ids[:, None, :, None] * waves).sin().flatten(2)}


def batch_for(family, mask="right", device="cpu"):
    """The target is shorter than the source. One has a hole, and one has no label at all."""
    batch = encoders.batch_for("Model", mask)
    has_label = torch.tensor(_TARGETS).bool()
    has_label[-1, 0] = family == "mbart"  # which starts from each target's last label
    batch["labels"] = torch.randint(3, WORDS, has_label.shape).where(has_label, -100)
    batch = with_audio(batch) if family == "whisper" else batch
    return {name: value.to(device) for name, value in batch.items()}

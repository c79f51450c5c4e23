"""Tiny vision transformers with random weights, and their batches."""

import torch
from packaging.version import Version

from tests.models.encoders import WIDTH, transformers

HAS_NEW_VIT = Version(transformers.__version__) >= Version("5.9")  # whose modules have new names
CLASSES = (
    "ViTModel", "ViTForImageClassification", "ViTForMaskedImageModeling",
    "Dinov2Model", "Dinov2ForImageClassification", "Dinov2Backbone",
)  # fmt: skip


def tiny(name, dropout=0.0, **options):
    kind = getattr(transformers, name)
    sizes = dict(num_hidden_layers=2, hidden_size=WIDTH, num_attention_heads=2)
    sizes |= dict(image_size=6, patch_size=2, num_channels=2)
    sizes |= dict(intermediate_size=72, encoder_stride=2) if "ViT" in name else dict(mlp_ratio=3)
    if name == "Dinov2ForImageClassification":  # DDP would refuse a weight that no loss uses
        sizes["use_mask_token"] = False
    rates = dict.fromkeys(("hidden_dropout_prob", "attention_probs_dropout_prob"), dropout)
    model = kind(kind.config_class(**sizes | rates | options))
    with torch.no_grad():
        for key, param in model.named_parameters():
            param.normal_(float("norm" in key and "weight" in key), 0.2)
    return model.train()


def batch_for(name, device="cpu"):
    batch = {"pixel_values": torch.randn(4, 2, 6, 6)}
    if "Classification" in name:
        batch["labels"] = torch.tensor([1, 0, 0, 1])
    elif "Masked" in name:
        batch["bool_masked_pos"] = torch.rand(4, 9) < 0.5
    return {key: value.to(device) for key, value in batch.items()}

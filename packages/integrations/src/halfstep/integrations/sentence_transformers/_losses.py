"""What a loss reads of the model's outputs, and what it holds."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from halfstep.models.sentence_transformers.embedder import is_embedder
from halfstep.models.sentence_transformers.stock import stock_name, why_not_stock

# Each of these embeds its columns, and hands the vectors to `compute_loss_from_embeddings`.
FROM_EMBEDDINGS = {
    "AnglELoss", "CoSENTLoss", "ContrastiveLoss", "CosineSimilarityLoss", "DistillKLDivLoss",
    "MarginMSELoss", "MultipleNegativesRankingLoss", "MultipleNegativesSymmetricRankingLoss",
    "OnlineContrastiveLoss", "TripletLoss",
}  # fmt: skip
_WRAPPERS = {"AdaptiveLayerLoss", "Matryoshka2dLoss", "MatryoshkaLoss"}  # around their `loss`
_READ_ONLY_POOLED = FROM_EMBEDDINGS | _WRAPPERS | {
    "BatchAllTripletLoss", "BatchHardSoftMarginTripletLoss", "BatchHardTripletLoss",
    "BatchSemiHardTripletLoss", "CachedGISTEmbedLoss", "CachedMultipleNegativesRankingLoss",
    "CachedMultipleNegativesSymmetricRankingLoss", "ContrastiveTensionLoss",
    "ContrastiveTensionLossInBatchNegatives", "DenoisingAutoEncoderLoss", "EmbedDistillLoss",
    "GISTEmbedLoss", "GlobalOrthogonalRegularizationLoss", "MSELoss", "MegaBatchMarginLoss",
    "SoftmaxLoss",
}  # fmt: skip


def stock_chain(loss: Any) -> list[nn.Module] | None:
    """The loss and those that it wraps, if all are known to read only the pooled vectors."""
    if not isinstance(loss, nn.Module) or why_not_stock(loss, _READ_ONLY_POOLED):
        return None
    if stock_name(type(loss)) not in _WRAPPERS:
        return [loss]
    inner = stock_chain(loss.loss)
    return inner and [loss, *inner]


def embedders_in(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from [child] if is_embedder(child) else embedders_in(child)


def own_weights(losses: Mapping[str, nn.Module], model: nn.Module) -> dict[str, Tensor]:
    """The parameters that train and are not the model's, by name. A guide gets no gradient."""
    of_model = set(model.parameters())
    return {
        name: param
        for key, loss in losses.items()
        for name, param in loss.named_parameters(prefix=key)
        if param.requires_grad and param not in of_model and ".guide." not in name
    }


def load_own_weights(weights: Mapping[str, Tensor], path: Path) -> None:
    saved = torch.load(path, "cpu", weights_only=True)
    theirs, ours = ({n: tuple(each.shape) for n, each in d.items()} for d in (saved, weights))
    if theirs != ours:
        raise ValueError(
            f"{path} holds the weights {theirs}, but this trainer's loss has {ours}. Resume with "
            "the same loss, or load the checkpoint as a model and start a new run"
        )
    for name, weight in weights.items():
        weight.detach().copy_(saved[name])

"""What a loss reads of the model's outputs, and what it holds."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from halfstep.core.torch_private import uncompiled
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
_EMBED_WITH = "model", "guide", "encoder", "model1", "model2"


def stock_chain(loss: Any) -> list[nn.Module] | None:
    """The loss and those that it wraps, if all are known to read only the pooled vectors."""
    if not isinstance(loss, nn.Module) or why_not_stock(loss, _READ_ONLY_POOLED):
        return None
    # A user's module around the model may read any of its outputs.
    models = (getattr(loss, name) for name in _EMBED_WITH if hasattr(loss, name))
    if not all(is_embedder(_unwrapped(each)) for each in models):
        return None
    if stock_name(type(loss)) not in _WRAPPERS:
        return [loss]
    inner = stock_chain(loss.loss)
    return None if inner is None else [loss, *inner]


def _unwrapped(model: Any) -> Any:
    model = uncompiled(model)
    is_parallel = isinstance(model, (nn.DataParallel, nn.parallel.DistributedDataParallel))
    return uncompiled(model.module) if is_parallel else model


def embedders_in(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from [child] if is_embedder(child) else embedders_in(child)


def own_weights(losses: Mapping[str, nn.Module], model: nn.Module) -> dict[str, Tensor]:
    """The losses' buffers and unfrozen parameters, by name, without the model's or a guide's."""
    stock = (each for loss in losses.values() for each in loss.modules() if stock_name(type(each)))
    guides: list[Any] = [each.guide for each in stock if hasattr(each, "guide")]
    others = {t for each in (model, *guides) for t in (*each.parameters(), *each.buffers())}
    return {
        name: tensor
        for key, loss in losses.items()
        for name, tensor in (*loss.named_parameters(key), *loss.named_buffers(key))
        if tensor not in others and (tensor.requires_grad or not isinstance(tensor, nn.Parameter))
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

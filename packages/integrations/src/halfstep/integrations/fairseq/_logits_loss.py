"""fairseq's cross-entropies on the fused op, for a model whose own forward gives the logits."""

from typing import Any

import torch
from torch import Tensor

from halfstep.integrations.fairseq._known_code import is_log_softmax
from halfstep.xentropy import cross_entropy

Pair = tuple[Tensor, Tensor]


def why_not_logits(model: Any) -> str | None:
    """Why the output may not be plain logits. Checked per call, as a task may swap models."""
    if (decoder := getattr(model, "decoder", None)) is None:
        return "the model has no decoder"
    for owner in (model, decoder):
        for name in ("get_normalized_probs", "get_normalized_probs_scriptable"):
            # The bound method is asked, because DDP's wrapper forwards it from the model.
            if not is_log_softmax(getattr(owner, name, None)):
                return f"{type(owner).__name__} has its own {name}"
    if getattr(decoder, "adaptive_softmax", None) is not None:
        return "adaptive softmax"
    return None


def torch_smoothing(criterion: Any, classes: int) -> float:
    """Convert fairseq's epsilon, spread over non-target classes, to torch's, spread over all."""
    return float(criterion.eps) * classes / (classes - 1)


def plain_loss(criterion: Any, model: Any, net_output: Any, sample: Any, reduce: bool) -> Pair:
    loss = _loss(criterion, net_output[0], model.get_targets(sample, net_output), 0.0, reduce)
    return loss, loss


def smoothed_loss(criterion: Any, model: Any, net_output: Any, sample: Any, reduce: bool) -> Pair:
    logits, target = _after_prefix(criterion, model, net_output, sample)
    smoothing = torch_smoothing(criterion, logits.shape[-1])
    loss = _loss(criterion, logits, target, smoothing, reduce)
    nll_loss = _loss(criterion, logits, target, 0.0, reduce) if smoothing else loss.clone()
    return (loss, nll_loss) if reduce else (loss[:, None], nll_loss[:, None])


def accuracy(criterion: Any, model: Any, net_output: Any, sample: Any) -> Pair:
    logits, target = _after_prefix(criterion, model, net_output, sample)
    counted = target.flatten() != criterion.padding_idx
    is_right = logits.argmax(-1).flatten() == target.flatten()
    return torch.sum(is_right & counted), counted.sum()


def _after_prefix(criterion: Any, model: Any, net_output: Any, sample: Any) -> Pair:
    logits, target = net_output[0], model.get_targets(sample, net_output)
    if (prefix := criterion.ignore_prefix_size) > 0:
        return logits[:, prefix:].contiguous(), target[:, prefix:]
    return logits, target


def _loss(criterion: Any, logits: Tensor, target: Tensor, smoothing: float, reduce: bool) -> Tensor:
    return cross_entropy(
        logits.reshape(-1, logits.shape[-1]),
        target.flatten(),
        ignore_index=criterion.padding_idx,
        reduction="sum" if reduce else "none",
        label_smoothing=smoothing,
    )

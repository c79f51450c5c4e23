"""fairseq's cross-entropy criteria on the fused op, which never stores log-probabilities.

A criterion keeps the name of its class, because fairseq resumes only under the name that it saved.
"""

from typing import Any

import torch
from fairseq.criterions.cross_entropy import CrossEntropyCriterion
from fairseq.criterions.label_smoothed_cross_entropy import LabelSmoothedCrossEntropyCriterion
from fairseq.models import BaseFairseqModel, FairseqDecoder
from fairseq.models.transformer import TransformerModelBase
from torch import Tensor, nn

from halfstep.core.subclass import add_override, original_class
from halfstep.xentropy import cross_entropy

Pair = tuple[Tensor, Tensor]

# These lead from a model's output to the log-softmax of its first item.
_KNOWN_NORMALIZERS = {
    BaseFairseqModel.get_normalized_probs,
    BaseFairseqModel.get_normalized_probs_scriptable,
    TransformerModelBase.get_normalized_probs,
    FairseqDecoder.get_normalized_probs,
    FairseqDecoder.get_normalized_probs_scriptable,
}


def fuse_criterion(criterion: nn.Module, model: nn.Module) -> str | None:
    """Fuse the criterion in place. Returns why it will fall back for this model, or None."""
    overrides = {LabelSmoothedCrossEntropyCriterion: _smoothed, CrossEntropyCriterion: _unsmoothed}
    # Exact classes only: a subclass may compute something else.
    if (override := overrides.get(original_class(criterion))) is None:
        return "not one of fairseq's two plain cross-entropies"
    add_override(criterion, override)
    return _why_not_logits(model)


def _why_not_logits(model: Any) -> str | None:
    """Why the output may not be plain logits. Checked per call, as a task may swap models."""
    if (decoder := getattr(model, "decoder", None)) is None:
        return "the model has no decoder"
    for owner in (model, decoder):
        for name in ("get_normalized_probs", "get_normalized_probs_scriptable"):
            # The bound method is asked, because DDP's wrapper forwards it from the model.
            if getattr(getattr(owner, name, None), "__func__", None) not in _KNOWN_NORMALIZERS:
                return f"{type(owner).__name__} has its own {name}"
    if getattr(decoder, "adaptive_softmax", None) is not None:
        return "adaptive softmax"
    return None


def _unsmoothed(original: Any) -> dict[str, Any]:
    def compute_loss(
        self: Any, model: Any, net_output: Any, sample: Any, reduce: bool = True
    ) -> Any:
        if _why_not_logits(model):
            return original.compute_loss(self, model, net_output, sample, reduce)
        loss = _loss(self, net_output[0], model.get_targets(sample, net_output), 0.0, reduce)
        return loss, loss

    return {"compute_loss": compute_loss}


def _smoothed(original: Any) -> dict[str, Any]:
    def compute_loss(
        self: Any, model: Any, net_output: Any, sample: Any, reduce: bool = True
    ) -> Any:
        if _why_not_logits(model) or not 0 <= (smoothing := _smoothing(self, net_output[0])) <= 1:
            return original.compute_loss(self, model, net_output, sample, reduce)
        logits, target = _after_prefix(self, model, net_output, sample)
        loss = _loss(self, logits, target, smoothing, reduce)
        nll_loss = _loss(self, logits, target, 0.0, reduce) if smoothing else loss.clone()
        return (loss, nll_loss) if reduce else (loss[:, None], nll_loss[:, None])

    def compute_accuracy(self: Any, model: Any, net_output: Any, sample: Any) -> Any:
        if _why_not_logits(model):
            return original.compute_accuracy(self, model, net_output, sample)
        logits, target = _after_prefix(self, model, net_output, sample)
        counted = target.flatten() != self.padding_idx
        is_right = logits.argmax(-1).flatten() == target.flatten()
        return torch.sum(is_right & counted), counted.sum()

    return {"compute_loss": compute_loss, "compute_accuracy": compute_accuracy}


def _smoothing(criterion: Any, logits: Tensor) -> float:
    """Convert fairseq's epsilon, spread over non-target classes, to torch's, spread over all."""
    classes = logits.shape[-1]
    return float(criterion.eps) * classes / (classes - 1)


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

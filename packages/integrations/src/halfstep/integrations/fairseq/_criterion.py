"""fairseq's criteria on fused layers. They alone know which rows of a batch nobody reads.

A criterion keeps the name of its class, because fairseq resumes only under the name that it saved.
"""

import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from fairseq.criterions.cross_entropy import CrossEntropyCriterion
from fairseq.criterions.label_smoothed_cross_entropy import LabelSmoothedCrossEntropyCriterion
from fairseq.criterions.masked_lm import MaskedLmLoss
from fairseq.criterions.sentence_prediction import SentencePredictionCriterion
from fairseq.models.roberta import RobertaModel
from torch import Tensor, nn

from halfstep.core.subclass import add_override, original_class
from halfstep.integrations.fairseq import _logits_loss
from halfstep.integrations.fairseq._forward import LossOptions, plan_classes, plan_loss
from halfstep.integrations.fairseq._known_code import why_unknown
from halfstep.integrations.fairseq._log import Outcome, log_call
from halfstep.integrations.fairseq._logits_loss import torch_smoothing, why_not_logits
from halfstep.integrations.fairseq._model import CLASSIFIERS, Model, recall, stand_in, unwrapped
from halfstep.models.layers import CannotFuse
from halfstep.xentropy.scored import Scores

Planned = TypeVar("Planned")

# For each criterion: the reasons for running fairseq's layers that the log has given.
_logged = weakref.WeakKeyDictionary[nn.Module, set[str]]()


class _Scored(NamedTuple):
    """What a model returns to a fused cross-entropy, in place of logits."""

    scores: Scores
    counted: Tensor


def fuse_criterion(criterion: nn.Module, model: nn.Module) -> Iterator[Outcome]:
    """Fuse the criterion in place, and say what it will do with this model, wrapped or not."""
    kind, name = original_class(criterion), type(criterion).__name__
    if kind in _OVERRIDES:
        add_override(criterion, _OVERRIDES[kind])
    try:
        read = _read(criterion, unwrapped(model))
    except CannotFuse as refusal:
        _logged.setdefault(criterion, set()).add(str(refusal))
        yield "layers", str(refusal)
        takes_logits = kind in (CrossEntropyCriterion, LabelSmoothedCrossEntropyCriterion)
        unknown = why_unknown(criterion, *_OVERRIDES)
        yield name, unknown or (why_not_logits(model) if takes_logits else "no fused layers")
    else:
        count = sum(len(side.stack.layers) for side in (read.encoder, read.decoder) if side)
        yield f"{count} layers", None
        is_classifier = kind is SentencePredictionCriterion
        yield name if is_classifier else f"{name} with the output projection", None


def _read(criterion: nn.Module, model: nn.Module) -> Model:
    """The model's layers, if this criterion can run them. Raises CannotFuse."""
    if reason := why_unknown(criterion, *_OVERRIDES):
        raise CannotFuse(f"the criterion may read any output: {reason}")
    read = recall(model)
    if isinstance(criterion, SentencePredictionCriterion):
        fits = isinstance(model, CLASSIFIERS)
    else:
        fits = isinstance(model, RobertaModel) == isinstance(criterion, MaskedLmLoss)
        if fits and read.decoder and (reason := why_not_logits(model)):
            raise CannotFuse(reason)
    if not fits:
        raise CannotFuse(f"{type(model).__name__} with {type(criterion).__name__}")
    return read


def _planned(
    criterion: nn.Module, wrapped: nn.Module, plan: Callable[[Model, Any], Planned]
) -> Planned | None:
    """What ``plan`` makes of the model, or None if fairseq's layers must run. Logs why, once."""
    try:
        model = unwrapped(wrapped)
        return plan(_read(criterion, model), model)
    except CannotFuse as refusal:
        if (reason := str(refusal)) not in (logged := _logged.setdefault(criterion, set())):
            logged.add(reason)
            log_call(reason)
        return None


def _cross_entropy(original: Any, options: Callable[[Any, Model], LossOptions]) -> dict[str, Any]:
    """fairseq's forward still runs and logs, but the model hands it the finished sums."""

    def forward(self: Any, model: Any, sample: Any, reduce: bool = True) -> Any:
        def plan(read: Model, _: Any) -> dict[str, Any]:
            if not reduce:
                raise CannotFuse("the loss of each token is wanted")
            run, counted = plan_loss(read, sample, options(self, read))
            return stand_in(lambda: _Scored(run(), counted))

        if net_input := _planned(self, model, plan):
            sample = {**sample, "net_input": net_input}
        return original.forward(self, model, sample, reduce)

    return {"forward": forward}


def _takes_logits(criterion: Any, model: Any) -> bool:
    return not (why_unknown(criterion, *_OVERRIDES) or why_not_logits(model))


def _unsmoothed(original: Any) -> dict[str, Any]:
    def compute_loss(
        self: Any, model: Any, net_output: Any, sample: Any, reduce: bool = True
    ) -> Any:
        if isinstance(net_output, _Scored):
            return net_output.scores.loss, net_output.scores.loss
        function = _logits_loss.plain_loss if _takes_logits(self, model) else original.compute_loss
        return function(self, model, net_output, sample, reduce)

    members = _cross_entropy(original, lambda self, read: LossOptions(self.padding_idx))
    return {**members, "compute_loss": compute_loss}


def _smoothed(original: Any) -> dict[str, Any]:
    def options(self: Any, read: Model) -> LossOptions:
        if not 0 <= (smoothing := torch_smoothing(self, len(read.weight))) <= 1:
            raise CannotFuse(f"--label-smoothing {self.eps}")
        prefix, counts_correct = self.ignore_prefix_size, bool(self.report_accuracy)
        return LossOptions(self.padding_idx, smoothing, prefix, counts_correct)

    def compute_loss(
        self: Any, model: Any, net_output: Any, sample: Any, reduce: bool = True
    ) -> Any:
        if isinstance(net_output, _Scored):
            return net_output.scores.loss, net_output.scores.nll_loss
        if _takes_logits(self, model) and 0 <= torch_smoothing(self, net_output[0].shape[-1]) <= 1:
            return _logits_loss.smoothed_loss(self, model, net_output, sample, reduce)
        return original.compute_loss(self, model, net_output, sample, reduce)

    def compute_accuracy(self: Any, model: Any, net_output: Any, sample: Any) -> Any:
        if isinstance(net_output, _Scored):
            return net_output.scores.correct, net_output.counted.sum()
        function = (
            _logits_loss.accuracy if _takes_logits(self, model) else original.compute_accuracy
        )
        return function(self, model, net_output, sample)

    members = {"compute_loss": compute_loss, "compute_accuracy": compute_accuracy}
    return {**_cross_entropy(original, options), **members}


def _masked_lm(original: Any) -> dict[str, Any]:
    def forward(self: Any, model: Any, sample: Any, reduce: bool = True) -> Any:
        options = LossOptions(self.padding_idx)
        if not (planned := _planned(self, model, lambda read, _: plan_loss(read, sample, options))):
            return original.forward(self, model, sample, reduce)
        loss = model(**stand_in(planned[0])).loss
        size = sample["target"].ne(self.padding_idx).sum()  # fairseq's is on the device too
        counts = {key: sample[key] for key in ("ntokens", "nsentences")}
        return loss, size, {"loss": loss.data, **counts, "sample_size": size}

    return {"forward": forward}


def _sentence_prediction(original: Any) -> dict[str, Any]:
    def forward(self: Any, model: Any, sample: Any, reduce: bool = True) -> Any:
        def plan(read: Model, module: Any) -> dict[str, Any]:
            head = self.classification_head_name
            return stand_in(plan_classes(read, module, sample["net_input"], head))

        if net_input := _planned(self, model, plan):
            sample = {**sample, "net_input": net_input}
        return original.forward(self, model, sample, reduce)

    return {"forward": forward}


_OVERRIDES = {
    CrossEntropyCriterion: _unsmoothed,
    LabelSmoothedCrossEntropyCriterion: _smoothed,
    MaskedLmLoss: _masked_lm,
    SentencePredictionCriterion: _sentence_prediction,
}

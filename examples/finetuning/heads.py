"""For each kind of label: what the model trains on, and how its answers are measured."""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn

from finetuning.labels import CLASSES, SCORES, SEVERAL


@dataclasses.dataclass
class Classes:
    """One class a row."""

    model: Any
    problem_type = "single_label_classification"

    def prepare(self, targets: list[Any], is_new: bool) -> None:
        """Fit the model's last layer to the training targets."""

    def finish(self) -> None:
        """Undo that, before the model is saved."""

    def encode(self, targets: list[Any]) -> Tensor:
        return torch.tensor(targets)

    def measure(self, logits: Tensor, labels: Tensor) -> str:
        answers = logits.argmax(1)
        line = f"accuracy {(answers == labels).double().mean():.4f}"
        if logits.shape[1] == 2:  # then Matthews' correlation is Pearson's
            line += f", Matthews correlation {_correlation(answers, labels):.4f}"
        return line


class SeveralLabels(Classes):
    """Any number of labels a row, each with a yes or no of its own."""

    problem_type = "multi_label_classification"

    def encode(self, targets: list[Any]) -> Tensor:
        labels = torch.zeros(len(targets), self.model.config.num_labels)
        for row, places in zip(labels, targets, strict=True):
            row[list(places)] = 1
        return labels

    def measure(self, logits: Tensor, labels: Tensor) -> str:
        answers = logits > 0
        f1 = 2 * (answers * labels).sum() / (answers.sum() + labels.sum()).clamp(min=1)
        return f"micro F1 {f1:.4f}"


class Scores(Classes):
    """Regression. Scores are standardized, so that one learning rate suits stars and prices."""

    problem_type = "regression"
    mean, spread = 0.0, 1.0

    def prepare(self, targets: list[Any], is_new: bool) -> None:
        last, scores = self._last_layer(), torch.tensor(targets, dtype=torch.float64)
        self.mean = 0.0 if last.bias is None else scores.mean().item()  # a decoder's has no bias
        self.spread = (scores - self.mean).square().mean().sqrt().item() or 1.0
        if not is_new:  # it starts from the scores that it gave before
            self._rescale(1 / self.spread, -self.mean / self.spread)

    def finish(self) -> None:
        self._rescale(self.spread, self.mean)

    def encode(self, targets: list[Any]) -> Tensor:
        return torch.tensor([(score - self.mean) / self.spread for score in targets])

    def measure(self, logits: Tensor, labels: Tensor) -> str:
        error = (logits[:, 0] - labels).abs().mean() * self.spread
        return f"mean error {error:.4g}, correlation {_correlation(logits[:, 0], labels):.4f}"

    @torch.no_grad()
    def _rescale(self, factor: float, shift: float) -> None:
        last = self._last_layer()
        last.weight.mul_(factor)
        if last.bias is not None:
            last.bias.mul_(factor).add_(shift)

    def _last_layer(self) -> Any:
        return [m for m in self.model.modules() if isinstance(m, nn.Linear)][-1]


HEADS = {CLASSES: Classes, SEVERAL: SeveralLabels, SCORES: Scores}


def _correlation(first: Tensor, second: Tensor) -> Tensor:
    if len(first) < 2:
        return torch.zeros(())
    return torch.stack([first, second]).double().corrcoef()[0, 1].nan_to_num()

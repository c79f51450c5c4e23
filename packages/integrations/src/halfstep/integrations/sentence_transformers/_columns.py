"""Embeds all of a batch's columns in one forward, which halves the host's work on pairs.

The stock losses keep the first column apart, since padding it to the others' length would cost
them. A fused encoder skips that padding.
"""

import contextlib
import functools
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from halfstep.integrations.sentence_transformers._losses import FROM_EMBEDDINGS
from halfstep.models.sentence_transformers.stock import stock_name

Features = dict[str, Any]

# The embedding layer and the pooling still work on the padded batch. It may grow by this factor.
_MOST_GROWTH = 1.5


def works_text_by_text(model: nn.Module) -> bool:
    """For a stock pipeline. A Dense takes any activation, such as a batch norm."""
    dense = (each for each in model.children() if hasattr(each, "activation_function"))
    kinds = {type(each.activation_function) for each in dense} - {nn.Identity}
    return all(kind.__module__ == nn.Tanh.__module__ for kind in kinds)


@contextlib.contextmanager
def columns_in_one_pass(loss: Any) -> Iterator[None]:
    """For a loss that is known to be stock. Any that cannot take vectors stays as it is."""
    library = sys.modules.get("sentence_transformers.base.losses.merged_forward")  # not in all
    if not library or stock_name(type(loss)) not in FROM_EMBEDDINGS or "forward" in vars(loss):
        yield
        return
    loss.forward = functools.partial(_forward, loss, library.embed_columns)
    try:
        yield
    finally:
        del loss.forward


def _forward(
    loss: Any, embed_columns: Any, sentence_features: Iterable[Features], labels: Tensor | None
) -> Any:
    columns = [*sentence_features]
    embeddings = embed_columns(loss.model, columns, separate_first=not _are_alike(columns))
    return loss.compute_loss_from_embeddings(embeddings, labels)


def _are_alike(columns: list[Features]) -> bool:
    """Whether the columns are text of similar lengths, with the same prompt length and task."""
    if not columns or not all("attention_mask" in each for each in columns):
        return False
    widths = [each["attention_mask"].shape[-1] for each in columns]
    options = {str([*map(each.get, ("modality", "prompt_length", "task"))]) for each in columns}
    return len(options) == 1 and max(widths) * len(widths) <= _MOST_GROWTH * sum(widths)

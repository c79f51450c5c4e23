"""How a family of models that generate text is described."""

from collections.abc import Iterator
from typing import NamedTuple

CAUSAL_LOSS = "transformers.loss.loss_utils.ForCausalLMLoss"


class DecoderFamily(NamedTuple):
    """The names of its classes, by what they compute."""

    package: str  # under transformers.models
    rms_norm: str | None = None  # its output has the wider of the input's and the weight's dtypes
    narrowing_norm: str | None = None  # the same, but a 16-bit weight decides
    causal_lm: str | None = None  # its loss is `loss_function`, and each row predicts the next
    seq2seq_lm: str | None = None  # its loss is a plain mean, and its labels feed the decoder

    def qualified(self, name: str) -> str:
        return f"transformers.models.{self.package}.modeling_{self.package}.{name}"

    def known_names(self) -> Iterator[str]:
        yield from (self.qualified(name) for name in self[1:] if name)
        if self.causal_lm:
            yield CAUSAL_LOSS

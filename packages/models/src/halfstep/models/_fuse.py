"""``fuse`` changes a model, and ``report`` says what was fused."""

import dataclasses
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any, TypeVar

from torch import nn

from halfstep.core.quantized import keep_4_bit_layers_trainable
from halfstep.core.subclass import add_override, original_class
from halfstep.models.families import FUSIONS, KNOWN_NAMES
from halfstep.models.huggingface.encoder import Encoder
from halfstep.models.huggingface.fusion import fusion_of
from halfstep.models.huggingface.known_code import IN_RELEASE, qualified_name, release, why_unknown
from halfstep.models.huggingface.padding import set_keep_padding
from halfstep.models.layers.refusal import CannotFuse
from halfstep.models.sentence_transformers.embedder import (
    describe_embedder,
    fuse_embedder,
    is_embedder,
)
from halfstep.models.sentence_transformers.stock import stock_name
from halfstep.normalization import FusedLayerNorm, FusedRMSNorm, fuse_norms

Model = TypeVar("Model", bound=nn.Module)


def fuse(model: Model, *, keep_padding: bool | None = None) -> Model:
    """Put a model on the fused ops, in place. With dropout off, its results stay the same.

    BERT, RoBERTa, XLM-RoBERTa, ELECTRA, DistilBERT, ModernBERT, MPNet, DeBERTa-v2 and v3, ViT,
    DINOv2, T5, mT5, BART, mBART, Marian, Whisper, Llama, Mistral, Qwen2, Qwen3, Gemma 3 and GPT-2
    get fused layers, also with LoRA, and inside a SentenceTransformer or a CrossEncoder.
    Any other model gets fused norms. Only the modules' classes change, so Parameter objects, hooks
    and state_dict keys stay::

        model = fuse(AutoModelForSequenceClassification.from_pretrained("bert-base-cased"))

    It warns if nothing was fused, or if this release of transformers computes something else.

    Args:
        keep_padding: by default, a model skips padding only where every output still has the
            unfused model's values. False says that you mask the padding, so it is skipped in every
            output. True computes it at once, for code that always reads a token classifier's or a
            masked LM's logits. The choice lasts until it is changed.
    """
    if not isinstance(keep_padding, bool | None):
        raise TypeError(f"keep_padding must be True, False or None, got {keep_padding!r}")
    fuse_norms(model)
    keep_4_bit_layers_trainable(model)
    unknown = []
    for module in model.modules():
        kind = original_class(module)
        if fusion := FUSIONS.get(qualified_name(kind)):
            if reason := why_unknown(kind):
                unknown.append(reason)
            else:
                add_override(module, fused_members, innermost=True)
            if keep_padding is not None and isinstance(fusion, Encoder):
                set_keep_padding(module, keep_padding)
        elif is_embedder(module):
            fuse_embedder(module)

    result = report(model)
    unknown += [reason for reason in result.left.values() if IN_RELEASE in reason]
    if not result.fused:
        reasons = "".join(f"; {reason}" for reason in dict.fromkeys(result.left.values()))
        message = f"halfstep found nothing to fuse in {type(model).__name__}{reasons}"
        warnings.warn(message, stacklevel=2)
    elif unknown:
        message = f"{unknown[0]}, so it is left unfused; halfstep.models.report has the rest"
        warnings.warn(message, stacklevel=2)
    return model


def fused_members(base: type[nn.Module]) -> dict[str, Any]:
    """The override of every fused class. Pickled models refer to this function by name."""
    fusion = FUSIONS.get(qualified_name(base))
    # A pickle may be loaded where another library has patched the class.
    return {} if fusion is None or why_unknown(base) else fusion.members(base)


@dataclasses.dataclass(frozen=True)
class Report:
    """What was fused, and what was not, by module name. The whole model's name is ""."""

    fused: dict[str, str]  # what it gained
    left: dict[str, str]  # why it runs its own code

    def __str__(self) -> str:
        lines = [*_grouped("fused", self.fused), *_grouped("left", self.left)]
        return "\n".join(lines) or "nothing to fuse"


def report(model: nn.Module) -> Report:
    """What is fused in the model as it stands now, what is left, and why. Print it."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    result, described = Report({}, {}), set[nn.Module]()
    for name, module in model.named_modules():
        try:
            if gain := _gain_of(module, described):
                result.fused[name] = gain
        except CannotFuse as reason:
            result.left[name] = str(reason)
    return result


def _gain_of(module: nn.Module, described: set[nn.Module]) -> str | None:
    """A module's entry in the report, or None. ``described`` has encoders already reported on."""
    kind = original_class(module)
    if issubclass(kind, (FusedLayerNorm, FusedRMSNorm)):
        return "norm"
    if fusion := FUSIONS.get(qualified_name(kind)):
        if fusion_of(module) is None or why_unknown(kind):
            raise CannotFuse(why_unknown(kind) or "fuse has not been called on it")
        phrases = [fusion.gain, fusion.describe(module)]
        if module in described:  # its head has said what becomes of padding
            del phrases[1]
        elif phrases[1]:
            described.update(module.modules())
        if new_code := fusion.reading_of(module).new_code:
            phrases.append(
                f"{new_code[0]} is new in transformers {release()}, "
                "and gave the same outputs and gradients in a trial"
            )
        return "; ".join(filter(None, phrases))
    if is_embedder(module):
        gain, encoder = describe_embedder(module)
        described.add(encoder)
        return gain
    if stock_name(kind):  # its encoder and its norms have entries of their own
        return None
    if kind in (nn.LayerNorm, nn.RMSNorm):
        raise CannotFuse("fuse has not been called on it")
    for base in kind.__mro__:
        is_fusable = qualified_name(base) in FUSIONS or stock_name(base) == "SentenceTransformer"
        if is_fusable or base in (nn.LayerNorm, nn.RMSNorm):
            raise CannotFuse(f"{kind.__name__} is a subclass, which may compute something else")
    if qualified_name(kind) in KNOWN_NAMES:  # it only holds parts that are reported on
        return None
    is_model = any(base.__name__ == "PreTrainedModel" for base in kind.__mro__)
    if is_model and any(isinstance(fusion_of(each), Encoder) for each in module.modules()):
        raise CannotFuse(f"halfstep has no fused code for {kind.__name__}, only for its layers")
    if is_model or kind.__name__.endswith(("LayerNorm", "RMSNorm")):
        raise CannotFuse(f"halfstep has no fused code for {kind.__name__}")
    return None


def _grouped(verdict: str, phrases: dict[str, str]) -> Iterator[str]:
    first = {phrase: name or "the model" for name, phrase in reversed(phrases.items())}
    for phrase, count in Counter(phrases.values()).items():
        others = f" and {count - 1} more" if count > 1 else ""
        yield f"{verdict}: {first[phrase]}{others}: {phrase}"

"""Reads a SentenceTransformer's modules, to learn which rows of its encoder they use."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from halfstep.core.subclass import original_class
from halfstep.models.huggingface.encoder import Encoder
from halfstep.models.huggingface.fusion import fusion_of
from halfstep.models.huggingface.guards import has_hooks, why_unknown_module
from halfstep.models.huggingface.known_code import qualified_name
from halfstep.models.layers.plan import Reads
from halfstep.models.layers.refusal import CannotFuse
from halfstep.models.sentence_transformers.stock import why_not_stock, why_other_class

POOLED, TOKENS = "sentence_embedding", "token_embeddings"
AFTER_POOLING = ("Dense", "Dropout", "LayerNorm", "Normalize")
_MASKING_MODES = {"cls", "lasttoken", "max", "mean", "mean_sqrt_len_tokens", "weightedmean"}
_PEFT_MODELS = ("peft.peft_model.PeftModel", "peft.peft_model.PeftModelForFeatureExtraction")
_LAST_LAYER = "last_hidden_state", ["last_hidden_state"], ("last_hidden_state",)


class Pipeline(NamedTuple):
    """A fused encoder, a pooling that masks its padding, and modules that read only the result."""

    encoder: Any
    fusion: Encoder
    pooling: Any
    modes: set[str]
    # Whether the encoder may be asked for hidden states. Stock code pools them with the mask too.
    may_want_states: bool

    def reads(self, features: Mapping[str, Any]) -> Reads:
        """The rows that the pooling uses in this batch. Raises CannotFuse if that is not known."""
        mask = features.get("attention_mask")
        if features.get("modality", "text") != "text" or not isinstance(mask, Tensor):
            raise CannotFuse("the batch is not text with a mask")
        # "cls" takes the first token after the padding and the prompt, or else the very first.
        skips_prompt = not self.pooling.include_prompt and "prompt_length" in features
        if self.modes == {"cls"} and not skips_prompt and mask.dim() == 2 and mask[:, :1].all():
            return Reads(first=True)
        return Reads(tokens=True, first="cls" in self.modes, masks_padding=True)


def read_pipeline(model: nn.Module) -> Pipeline:
    """Raises CannotFuse if a module, or a hook on one, may read padding."""
    if reason := why_other_class(model, ["SentenceTransformer"]):
        raise CannotFuse(reason)
    modules: list[Any] = [*model.children()]
    if len(modules) < 2:
        raise CannotFuse("it has no pooling")
    transformer, pooling, *others = modules
    _check_stock(transformer, "Transformer")
    _check_stock(pooling, "Pooling")
    for module in others:
        _check_stock(module, *AFTER_POOLING)
        if (name := getattr(module, "module_input_name", POOLED)) != POOLED:
            raise CannotFuse(f"its {type(module).__name__} reads {name}")
    text = transformer.modality_config.get("text", {})
    is_plain = text.get("method") == "forward" and text["method_output_name"] in _LAST_LAYER
    if not is_plain or transformer.module_output_name != TOKENS:
        raise CannotFuse("its token embeddings are not the encoder's last layer")
    mode = pooling.pooling_mode
    if not (modes := {mode} if isinstance(mode, str) else {*mode}) <= _MASKING_MODES:
        raise CannotFuse(f"halfstep does not know the pooling mode {mode}")

    encoder = _without_peft(transformer.model)
    if not isinstance(fusion := fusion_of(encoder), Encoder):
        raise CannotFuse(f"{type(encoder).__name__} is not an encoder that halfstep has fused")
    if reason := "it has a hook" if has_hooks(encoder) else why_unknown_module(encoder):
        raise CannotFuse(f"{type(encoder).__name__}: {reason}")
    may_want_states = encoder.config.output_hidden_states or "forward" in vars(transformer)
    return Pipeline(encoder, fusion, pooling, modes, may_want_states)


def _check_stock(module: nn.Module, *names: str) -> None:
    if reason := why_not_stock(module, names):
        raise CannotFuse(reason)


def _without_peft(model: Any) -> Any:
    """The model inside a wrapper that only passes the call on. Prompt tuning adds tokens."""
    if qualified_name(original_class(model)) not in _PEFT_MODELS:
        return model
    if model.active_peft_config.is_prompt_learning or any(
        map(has_hooks, (model, model.base_model))
    ):
        return model
    return model.get_base_model()

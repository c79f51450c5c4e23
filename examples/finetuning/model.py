"""A pretrained model with the head that the task needs, and its tokenizer."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from finetuning.lines import InputError


def load_pretrained(
    name: str, length: int, class_names: list[str] | None = None, problem_type: str | None = None
) -> tuple[Any, Any, bool]:
    """The tokenizer, an fp32 classifier or language model, and whether its head is new."""
    with _blaming(name):
        config = transformers.AutoConfig.from_pretrained(name)
        head = _choose_head(config, classifies=class_names is not None)
        if class_names is not None:
            config.id2label = dict(enumerate(class_names))
            config.label2id = {label: place for place, label in enumerate(class_names)}
            config.problem_type = problem_type
        model, is_new = _load_weights(head, name, config)
        if length > (most := _longest_row(model) or length):
            raise ValueError(f"it takes a --length of at most {most}")
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        _check_tokenizer(tokenizer, model, masks=head is transformers.AutoModelForMaskedLM)
        if class_names is not None:
            _agree_on_padding(tokenizer, model.config)
    return tokenizer, model, is_new


def known_classes(name: str) -> list[str]:
    """The names of the model's own classes, in order."""
    with _blaming(name):
        known = transformers.AutoConfig.from_pretrained(name).id2label or {}
    return [str(known[place]) for place in sorted(known)]


def in_models_order(name: str, class_names: list[str]) -> list[str]:
    """A classifier that already knows these classes goes on with each in its place."""
    places = {label.casefold(): place for place, label in enumerate(known_classes(name))}
    if places.keys() != {label.casefold() for label in class_names}:
        return class_names
    return sorted(class_names, key=lambda label: places[label.casefold()])


def is_causal(config: Any) -> bool:
    """Whether, as a language model, it predicts next tokens rather than masked ones."""
    return type(config) not in transformers.MODEL_FOR_MASKED_LM_MAPPING


@contextlib.contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub, safetensors and tokenizers each raise their own kinds
        raise InputError(f"cannot use the model {name}: {error}") from error


def _choose_head(config: Any, classifies: bool) -> Any:
    if classifies:
        if type(config) not in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
            raise ValueError(f"a {config.model_type} has no head for classifying text")
        return transformers.AutoModelForSequenceClassification
    if not is_causal(config):
        return transformers.AutoModelForMaskedLM
    if config.is_encoder_decoder or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError(
            f"a {config.model_type} has no head for masked or next tokens, "
            "which training on plain text needs; --labelled trains a classifier"
        )
    return transformers.AutoModelForCausalLM


def _load_weights(head: Any, name: str, config: Any) -> tuple[Any, bool]:
    model, notes = head.from_pretrained(
        name,
        config=config,
        dtype=torch.float32,
        ignore_mismatched_sizes=True,  # a classifier for another number of classes starts anew
        output_loading_info=True,
        use_kernels=False,  # on a GPU, transformers would download them, and fail where it cannot
    )
    resized = [key if isinstance(key, str) else key[0] for key in notes["mismatched_keys"]]
    if wrong := sorted(key for key in resized if key.startswith(f"{model.base_model_prefix}.")):
        raise ValueError(f"its {wrong[0]} does not have the shape that its config.json gives")
    if new := sorted({key.rpartition(".")[0] for key in [*notes["missing_keys"], *resized]}):
        print(f"starting from random weights in {', '.join(new)}")
    return model, bool(new)


def _longest_row(model: Any) -> int | None:
    positions: int | None = getattr(model.config, "max_position_embeddings", None)
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding: int | None = getattr(table, "padding_idx", None)
    # RoBERTa counts its positions from after the padding's.
    return positions if positions is None or padding is None else positions - padding - 1


def _check_tokenizer(tokenizer: Any, model: Any, masks: bool) -> None:
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # transformers 5 makes up an empty one
        raise ValueError("it has no tokenizer")
    if len(tokenizer) > (known := model.get_input_embeddings().num_embeddings):
        raise ValueError(f"its tokenizer has {len(tokenizer)} tokens, and the model only {known}")
    if masks and tokenizer.mask_token_id is None:
        raise ValueError("its tokenizer has no mask token")


def _agree_on_padding(tokenizer: Any, config: Any) -> None:
    """A decoder classifies by a row's last token, which it finds by the padding after it."""
    if tokenizer.pad_token is None:
        if tokenizer.eos_token is None:
            raise ValueError("its tokenizer has no padding or end token to pad a batch with")
        tokenizer.pad_token = tokenizer.eos_token
    if is_causal(config):
        config.pad_token_id = tokenizer.pad_token_id
        tokenizer.padding_side = "right"  # so that a pipeline pads as training did

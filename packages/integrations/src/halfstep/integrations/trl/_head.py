"""Stands in for the forward that TRL's ``add_fused_lm_head`` sets on a model.

Called with ``fused_lm_head=True``, that forward runs the backbone and scores each label. Ours gives
the same output, but tells the backbone which rows have a label, and has its own kernels.
"""

import contextlib
import dataclasses
import functools
import inspect
import types
import warnings
from collections.abc import Iterator
from typing import Any

import torch.nn.functional as F
import trl
from torch import Tensor, nn
from trl.trainer import utils

from halfstep.amp.hosted import autocast_off
from halfstep.core.amp_modes import is_kept_in_fp32
from halfstep.core.tensors import ORDINARY_TYPES
from halfstep.models.huggingface.labelled_rows import labelled_rows
from halfstep.xentropy.token_scores import TokenScores, Weighting, token_scores

_IGNORED = -100
_IN_FP32 = "cast_lm_head_to_fp32"
# TRL keeps the head's settings in a closure. Ours computes what that does with these values.
_PLAIN_SETTINGS = {
    "backbone_attr": "base_model",
    _IN_FP32: False,
    "final_logit_softcapping": None,
    "logit_scale": 1.0,
    "temperature": 1.0,
    "vocab_size": None,
}
_SETTINGS = {*_PLAIN_SETTINGS, "original_forward", "outputs", "text_config"}
_FOR_THE_LOSS = ("labels", "shift_labels", "num_items_in_batch", "router_aux_loss_coef")
_LACKING = ("support_ids", "score_ids")
_KEYWORDS = {"fused_lm_head", *_FOR_THE_LOSS, *_LACKING}
_FIELDS = {"loss", *TokenScores._fields, "score_log_probs", "label_mask", "aux_loss"}


def replace_head(
    model: nn.Module, weighting: Weighting | None = None, refusal: str | None = None
) -> None:
    """Replace TRL's forward on this model, unless it has none or ours cannot do the same.

    With a ``refusal``, which is a reason for the report, it runs transformers' own layers.
    """
    function = _function_of(vars(model).get("forward"))
    if earlier := _head_of(function):
        function = earlier.stock
    if (settings := _settings_of(function)) is None:
        return
    if not _is_known(function, settings):
        message = f"halfstep does not know the fused head of TRL {trl.__version__}, so that runs"
        warnings.warn(message, stacklevel=2)
    elif all(settings[name] == value for name, value in _PLAIN_SETTINGS.items()):
        head = _Head(function, settings, weighting, refusal)
        # As a method, it follows the model into a copy, and like TRL's stays out of a pickle.
        model.forward = types.MethodType(_as_function(head), model)


@contextlib.contextmanager
def stock_head_in_its_precision(model: Any) -> Iterator[None]:
    """TRL's head never calls ``lm_head``, so ``keep_fp32`` must reach it through its own option."""
    forward = inspect.unwrap(model.forward, stop=lambda f: _settings_of(_function_of(f) or f))
    function = _function_of(forward) or forward
    is_narrow = (_settings_of(function) or {}).get(_IN_FP32) is False
    if not (is_narrow and is_kept_in_fp32(model.get_output_embeddings())):
        yield
        return
    option = function.__closure__[function.__code__.co_freevars.index(_IN_FP32)]
    option.cell_contents = True
    try:
        yield
    finally:
        option.cell_contents = False


def _as_function(head: "_Head") -> Any:
    """torch.compile refuses a method that is any other callable."""

    @functools.wraps(head.stock)  # `generate` reads the signature
    def forward(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        return head(model, *args, **kwargs)

    vars(forward)["head"] = head
    return forward


def _head_of(function: Any) -> "_Head | None":
    is_ours = inspect.isfunction(function) and function.__globals__ is globals()
    return vars(function)["head"] if is_ours else None


def _function_of(method: Any) -> Any:
    return getattr(method, "__func__", None)


def _settings_of(function: Any) -> dict[str, Any] | None:
    """The closure of TRL's forward. None for any other function."""
    if not inspect.isfunction(function) or function.__globals__ is not vars(utils):
        return None
    values = (cell.cell_contents for cell in function.__closure__ or ())
    return dict(zip(function.__code__.co_freevars, values, strict=True))


def _is_known(function: Any, settings: dict[str, Any]) -> bool:
    fields = {field.name for field in dataclasses.fields(utils.FusedCausalLMOutput)}
    keywords = set(function.__kwdefaults__ or ())
    return (set(settings), keywords, fields) == (_SETTINGS, _KEYWORDS, _FIELDS)


def _patch_below(forward: Any) -> Any:
    """The forward that the model had before any trainer's head. None if it was its class's."""
    function = _function_of(forward)
    if head := _head_of(function):
        return head.patch
    if "original_forward" in (settings := _settings_of(function) or {}):
        return _patch_below(settings["original_forward"])
    owners = type(forward.__self__).__mro__ if function else ()
    return None if any(vars(each).get("forward") is function for each in owners) else forward


class _Head:
    def __init__(
        self, stock: Any, settings: dict[str, Any], weighting: Weighting | None, refusal: str | None
    ) -> None:
        self.stock, self.patch = stock, _patch_below(settings["original_forward"])
        self._outputs, self._weighting = {"log_probs", *settings["outputs"]}, weighting
        self._refusal = refusal

    def __call__(
        self, model: Any, /, *args: Any, fused_lm_head: bool = False, **kwargs: Any
    ) -> Any:
        if not fused_lm_head:
            # TRL would call the forward from before `fuse`, and in a copy the original model's.
            forward = self.patch or functools.partial(type(model).forward, model)
            given = {k: v for k, v in kwargs.items() if v is not None or k not in _KEYWORDS}
            return forward(*args, **given)
        head = model.get_output_embeddings()
        if any(kwargs.get(name) is not None for name in _LACKING) or not _has_plain_weights(head):
            return self.stock(model, *args, fused_lm_head=True, **kwargs)
        for_the_loss: list[Any] = [kwargs.get(name) for name in _FOR_THE_LOSS]
        labels, shifted, items, aux_weight = for_the_loss
        if labels is None and shifted is None:
            raise ValueError("fused_lm_head=True needs labels or shift_labels")
        kwargs = {k: v for k, v in kwargs.items() if k not in _KEYWORDS} | {"use_cache": False}
        config = model.config.get_text_config()
        if getattr(config, "output_router_logits", False):
            kwargs.setdefault("output_router_logits", True)

        targets = F.pad(labels[:, 1:], (0, 1), value=_IGNORED) if shifted is None else shifted
        rows = labelled_rows(model.base_model, targets, *args, refusal=self._refusal, **kwargs)
        fields = self._scores(head, rows.hidden, rows.places, targets)
        if shifted is None:  # the last position predicts nothing
            fields = {name: values[:, :-1].contiguous() for name, values in fields.items()}
        count = fields["label_mask"].sum().clamp(min=1) if items is None else items
        fields["loss"] = -fields["log_probs"].sum() / count
        if kwargs.get("output_router_logits"):
            aux_loss = _balancing_loss(model, rows.output, kwargs.get("attention_mask"))
            fields["aux_loss"] = fields["loss"].new_zeros(()) if aux_loss is None else aux_loss
            if aux_weight is None:
                aux_weight = getattr(config, "router_aux_loss_coef", 0.0)
            fields["loss"] = fields["loss"] + aux_weight * fields["aux_loss"]
        return utils.FusedCausalLMOutput(**fields)

    def _scores(
        self, head: Any, hidden: Tensor, places: Tensor, targets: Tensor
    ) -> dict[str, Tensor]:
        """The wanted fields, in the shape of ``targets``. ``hidden`` has the rows at ``places``."""
        weight = head.weight
        hidden, places, targets = (each.to(weight.device) for each in (hidden, places, targets))
        options: dict[str, Any] = {"linear_bias": head.bias, "weighting": self._weighting}
        is_wide = is_kept_in_fp32(head)
        with autocast_off() if is_wide else contextlib.nullcontext():
            hidden = hidden.float() if is_wide else hidden
            scores = token_scores(hidden, weight, targets.flatten()[places], **options)
        return {"label_mask": targets != _IGNORED} | {
            name: values.new_zeros(targets.numel()).index_copy(0, places, values).view_as(targets)
            for name, values in scores._asdict().items()
            if name in self._outputs
        }


def _has_plain_weights(head: Any) -> bool:
    """Not if they are quantized, sharded or offloaded."""
    weights = (each for each in (head.weight, head.bias) if each is not None)
    return all(
        type(each) in ORDINARY_TYPES and each.is_floating_point() and not each.is_meta
        for each in weights
    )


def _balancing_loss(model: Any, output: Any, mask: Tensor | None) -> Any:
    """A mixture of experts' auxiliary loss. None if the model has no routers."""
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    if not (logits := output.router_logits):
        return None
    config = model.config.get_text_config()
    chosen = getattr(config, "num_experts_per_tok", None) or model.num_experts_per_tok
    return load_balancing_loss_func(logits, logits[0].shape[-1], chosen, mask)

"""Reads a whole model of fairseq's, and reads it again when it has changed.

The model's forward stays fairseq's for every caller but a fused criterion. That one passes a
function to run in its place, so that the call still goes through DDP's wrappers.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fairseq.distributed import (
    DistributedTimeoutWrapper,
    LegacyDistributedDataParallel,
    ModuleProxyWrapper,
)
from fairseq.models.bart import BARTModel
from fairseq.models.roberta import RobertaEncoder, RobertaLMHead, RobertaModel
from fairseq.models.transformer import TransformerModelBase
from fairseq.models.transformer_lm import TransformerLanguageModel
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from halfstep.core.subclass import add_override, forward_overrides, original_class
from halfstep.core.torch_private import disable_dynamo, has_call_hooks
from halfstep.integrations.fairseq._known_code import check_known, code_run_by
from halfstep.integrations.fairseq._layers import (
    Side,
    activation,
    linear,
    norm,
    read_decoder,
    read_encoder,
)
from halfstep.integrations.fairseq._walks import skipping_idle_walks
from halfstep.models.layers import Activation, CannotFuse, Linear, Norm, Watch

# Each passes its arguments on to its `module`, and reads nothing in the output.
_WRAPPERS = (
    ModuleProxyWrapper,
    LegacyDistributedDataParallel,
    DistributedTimeoutWrapper,
    DistributedDataParallel,
)
MODELS = (TransformerModelBase, TransformerLanguageModel, RobertaModel)
CLASSIFIERS = (BARTModel, RobertaModel)

Part = Linear | Activation | Norm


class Model(NamedTuple):
    encoder: Side | None
    decoder: Side | None
    after_layers: Sequence[Part]  # from the last side's output to the model's features
    before_logits: Sequence[Part]  # from those to the input of the output projection
    weight: Tensor  # of that projection
    bias: Tensor | None


_readings = weakref.WeakKeyDictionary[nn.Module, tuple[Model, Watch]]()


def unwrapped(model: Any) -> Any:
    """The model inside DDP's wrappers. Raises CannotFuse if a hook would see their calls."""
    while type(model) in _WRAPPERS:
        if has_call_hooks(model) or "forward" in vars(model):
            raise CannotFuse(f"{type(model).__name__} has a hook")
        model = model.module
    return model


def recall(model: nn.Module) -> Model:
    """What ``_read`` returns for the model as it stands now. Raises CannotFuse."""
    check_known("the model", model, *MODELS)  # which also notices a hook on every module
    if (last := _readings.get(model)) and last[1].is_unchanged(model):
        return last[0]
    _readings.pop(model, None)  # a refusal must not leave replaced weights alive
    if any(override is not _with_stand_in for override in forward_overrides(model)):
        raise CannotFuse("the model's forward has been wrapped")
    try:
        read = _read(model)
    except AttributeError as error:
        raise CannotFuse(f"a module's {error.name} has been removed or replaced") from None
    add_override(model, _with_stand_in)
    # A classification head is called as it is. Spectral norm changes it at each call.
    roots = [child for name, child in model.named_children() if name != "classification_heads"]
    watched = [module for root in roots for module in root.modules()]
    kinds = dict.fromkeys(map(type, watched))
    code = [each for kind in kinds for each in code_run_by(kind)]
    _readings[model] = read, Watch(model, "", watched, code)
    return read


def stand_in(function: Callable[[], Any]) -> dict[str, Any]:
    """The arguments that make a model, once ``recall`` has read it, return ``function()``."""
    return {"halfstep_stand_in": function}


@disable_dynamo  # after `model.compile()`. Packed shapes depend on the tokens' values
def _run_eagerly(function: Callable[[], Any]) -> Any:
    return function()


def _with_stand_in(base: type[nn.Module]) -> dict[str, Any]:
    @functools.wraps(base.forward)
    def forward(model: Any, *args: Any, halfstep_stand_in: Any = None, **kwargs: Any) -> Any:
        if halfstep_stand_in is None:
            return base.forward(model, *args, **kwargs)
        return _run_eagerly(halfstep_stand_in)

    return {"forward": forward, **skipping_idle_walks(base)}


def _read(model: Any) -> Model:
    if issubclass(original_class(model), RobertaModel):
        return _read_roberta(model.encoder)
    has_encoder = isinstance(model, TransformerModelBase)
    decoder = read_decoder("decoder", model.decoder, has_encoder)
    encoder = read_encoder("encoder", model.encoder) if has_encoder else None
    is_resized = model.decoder.project_out_dim is not None
    after_layers = [linear("decoder", model.decoder, "project_out_dim")] if is_resized else []
    (weight,), biases = linear("decoder", model.decoder, "output_projection")
    return Model(encoder, decoder, after_layers, [], weight, biases[0] if biases else None)


def _read_roberta(module: Any) -> Model:
    check_known("encoder", module, RobertaEncoder)
    encoder = read_encoder("encoder.sentence_encoder", module.sentence_encoder)
    check_known(name := "encoder.lm_head", head := module.lm_head, RobertaLMHead)
    parts: list[Part] = [
        linear(name, head, "dense"),
        activation(head.activation_fn),
        norm(name, head, "layer_norm"),
    ]
    return Model(encoder, None, [], parts, head.weight, head.bias)

"""Reads fairseq's encoders and decoders into the engine's blocks.

Each reader takes a module's path, for the log, and raises CannotFuse for what the blocks lack.
"""

import functools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from fairseq.models.transformer import TransformerDecoderBase, TransformerEncoderBase
from fairseq.modules import FairseqDropout, LayerDropModuleList, MultiheadAttention
from fairseq.modules.transformer_layer import (
    TransformerDecoderLayerBase,
    TransformerEncoderLayerBase,
)
from torch import Tensor, nn

from halfstep.core.tensors import ORDINARY_TYPES
from halfstep.integrations.fairseq._embedding import Embedding, Lookup
from halfstep.integrations.fairseq._known_code import (
    ACTIVATIONS,
    CHECKPOINT,
    NORMS,
    check_known,
    source_hash,
)
from halfstep.models.layers import (
    Activation,
    Attention,
    Block,
    CannotFuse,
    Layer,
    Linear,
    Norm,
    Stack,
)

_DECODER_OPTIONS = {
    "attn_ln": "--scale-attn",
    "c_attn": "--scale-heads",
    "ffn_layernorm": "--scale-fc",
    "w_resid": "--scale-resids",
}


class Side(NamedTuple):
    """An encoder or a decoder."""

    embedding: Embedding
    stack: Stack
    layerdrop: float | None  # the chance that a layer is left out, if fairseq draws for that
    padding_idx: int

    def drawn_stack(self) -> Stack:
        """The layers of one pass. It draws as fairseq does, so a seed leaves out the same ones."""
        if self.layerdrop is None:
            return self.stack
        are_kept = (torch.empty(len(self.stack.layers)).uniform_() > self.layerdrop).tolist()
        kept = [
            layer for layer, is_kept in zip(self.stack.layers, are_kept, strict=True) if is_kept
        ]
        return self.stack._replace(layers=kept)


def read_encoder(name: str, encoder: Any) -> Side:
    check_known(name, encoder, TransformerEncoderBase)
    return _read_side(name, encoder, TransformerEncoderLayerBase, has_memory=False)


def read_decoder(name: str, decoder: Any, has_memory: bool) -> Side:
    check_known(name, decoder, TransformerDecoderBase)
    if decoder.adaptive_softmax is not None:
        raise CannotFuse("adaptive softmax")
    return _read_side(name, decoder, TransformerDecoderLayerBase, has_memory)


def _read_side(name: str, module: Any, kind: type, has_memory: bool) -> Side:
    if module.quant_noise is not None:
        raise CannotFuse("quantization noise")
    listed, layerdrop = module.layers, None
    check_known(f"{name}.layers", listed, nn.ModuleList)
    if isinstance(listed, LayerDropModuleList):
        layerdrop = listed.p if listed.training else -1.0
    # Iterating over the list would drop layers.
    layers = [
        _read_layer(f"{name}.layers.{index}", listed[index], kind, has_memory)
        for index in range(len(listed))
    ]
    positions, projection = module.embed_positions, getattr(module, "project_in_dim", None)
    embedding = Embedding(
        tokens=Lookup.of(module.embed_tokens),
        scale=module.embed_scale,
        projection=None if projection is None else linear(name, module, "project_in_dim"),
        positions=None if positions is None else Lookup.of(positions),
        norm=_norm_or_none(name, module, "layernorm_embedding"),
        p=_rate(name, module),
        is_decoder=kind is TransformerDecoderLayerBase,
    )
    stack = Stack(layers, _norm_or_none(name, module, "layer_norm"))
    return Side(embedding, stack, layerdrop, module.padding_idx)


def _read_layer(name: str, layer: Any, kind: type, has_memory: bool) -> Layer:
    check_known(name, layer, kind, own_forward=True)
    if layer.quant_noise > 0:
        raise CannotFuse("quantization noise")
    if getattr(layer, "cross_self_attention", False):
        raise CannotFuse("--cross-self-attention")
    for attribute, option in _DECODER_OPTIONS.items():
        if getattr(layer, attribute, None) is not None:
            raise CannotFuse(option)
    if hasattr(layer, "ever_training"):
        # In 0.12.2, a layer whose own forward never trained generates from copies of the weights
        # that it loaded.
        layer.ever_training = True

    def surroundings(norm_name: str) -> dict[str, Any]:
        place = "pre_norm" if layer.normalize_before else "post_norm"
        return {"dropout": _rate(name, layer), place: norm(name, layer, norm_name)}

    is_causal = kind is TransformerDecoderLayerBase
    own = _read_attention(f"{name}.self_attn", layer.self_attn, causal=is_causal)
    blocks = [own._replace(**surroundings("self_attn_layer_norm"))]
    if has_memory and layer.encoder_attn is not None:
        cross = _read_attention(f"{name}.encoder_attn", layer.encoder_attn, cross=True)
        blocks.append(cross._replace(**surroundings("encoder_attn_layer_norm")))
    mixer = activation(layer.activation_fn, _rate(name, layer, "activation_dropout_module"))
    inward, outward = linear(name, layer, "fc1"), linear(name, layer, "fc2")
    blocks.append(Block(inward, mixer, outward, **surroundings("final_layer_norm")))
    return Layer(blocks, _checkpoint_of(name, layer))


def _read_attention(name: str, module: Any, causal: bool = False, cross: bool = False) -> Block:
    check_known(name, module, MultiheadAttention)
    if module.use_xformers:
        raise CannotFuse("xFormers' attention")
    if module.bias_k is not None or module.add_zero_attn:
        raise CannotFuse(f"{name} has a key of its own")
    if (module.self_attention, module.encoder_decoder_attention) != (not cross, cross):
        raise CannotFuse(f"{name} is another kind of attention")
    if cross and module.beam_size > 1:
        raise CannotFuse(f"{name} is set up for beam search")
    p = _rate(name, module)
    if not (cross or module.skip_embed_dim_check or module.onnx_trace):
        # Here fairseq calls torch's attention, which goes by this module's mode.
        dropout = module.dropout_module
        p = float(dropout.p) if module.training or dropout.apply_during_inference else 0.0
    mixer = Attention(module.num_heads, p, causal=causal, cross=cross)
    source = linear(name, module, "k_proj", "v_proj") if cross else None
    inward = linear(name, module, "q_proj", *(() if cross else ("k_proj", "v_proj")))
    widths = {len(weight) for weight in (*inward.weights, *(source.weights if source else ()))}
    if widths != {module.num_heads * module.head_dim} or module.scaling != module.head_dim**-0.5:
        raise CannotFuse(f"{name} has been resized or rescaled")
    return Block(inward, mixer, linear(name, module, "out_proj"), source=source)


def linear(name: str, owner: nn.Module, *children: str) -> Linear:
    """Linear layers that read the same input, as one."""
    layers = [_child(name, owner, child, nn.Linear) for child in children]
    weights = [layer.weight for layer in layers]
    biases = [layer.bias for layer in layers if layer.bias is not None]
    if len(biases) not in (0, len(weights)) or not _are_ordinary(*weights, *biases):
        raise CannotFuse(f"{name}.{children[0]} has other parameters than a plain linear layer")
    return Linear(weights, biases)


def norm(name: str, owner: nn.Module, child: str) -> Norm:
    module = _child(name, owner, child, *NORMS)
    if not _are_ordinary(module.weight, module.bias) or module.weight.dim() != 1:
        raise CannotFuse(f"{name}.{child} has no plain weight and bias")
    return Norm(module.weight, module.bias, module.eps)


def _norm_or_none(name: str, owner: nn.Module, child: str) -> Norm | None:
    return None if getattr(owner, child) is None else norm(name, owner, child)


def activation(function: Any, p: float = 0.0) -> Activation:
    kind = "relu" if function is F.relu else ACTIVATIONS.get(source_hash(function) or "")
    if kind is None:
        raise CannotFuse(f"the activation {getattr(function, '__name__', function)}")
    return Activation(kind, p=p)


def _rate(name: str, owner: nn.Module, child: str = "dropout_module") -> float:
    """The share that a dropout module now drops."""
    module = _child(name, owner, child, FairseqDropout)
    if not 0 <= module.p < 1:
        raise CannotFuse(f"a dropout of {module.p}")
    return float(module.p) if module.training or module.apply_during_inference else 0.0


def _child(name: str, owner: nn.Module, child: str, *kinds: type) -> Any:
    check_known(f"{name}.{child}", module := getattr(owner, child), *kinds)
    return module


def _are_ordinary(*tensors: Any) -> bool:
    return all(type(tensor) in ORDINARY_TYPES for tensor in tensors)


def _checkpoint_of(name: str, layer: Any) -> Any:
    """fairseq's ``checkpoint_wrapper`` leaves a partial function on the layer, as its forward."""
    if (forward := vars(layer).get("forward")) is None:
        return None
    if isinstance(forward, functools.partial) and source_hash(forward.func) == CHECKPOINT:
        wrapped, offloads = forward.args
        if wrapped == type(layer).forward.__get__(layer):
            return _offloaded if offloads else _checkpoint
    raise CannotFuse(f"{name}: its forward has been replaced")


# fairseq's own checkpoint is reentrant, and repeats a forward outside autocast.
_checkpoint = functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=False)


def _offloaded(function: Any, stream: Tensor, *others: Any) -> Any:
    with torch.autograd.graph.save_on_cpu(pin_memory=stream.is_cuda):
        return _checkpoint(function, stream, *others)

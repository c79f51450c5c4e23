"""DINOv2: ViT's layer, with a learned gain on each branch, and SwiGLU in the largest model."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from halfstep.core.tensors import ORDINARY_TYPES
from halfstep.models.families import vit
from halfstep.models.huggingface.arguments import Arguments
from halfstep.models.huggingface.family import Family
from halfstep.models.huggingface.fusion import Call, defined_beside
from halfstep.models.huggingface.image_encoder import ImageEncoder
from halfstep.models.huggingface.linears import linear
from halfstep.models.huggingface.modules import activation, norm
from halfstep.models.huggingface.planned_call import PlannedCall
from halfstep.models.layers.activation import Activation
from halfstep.models.layers.block import Block
from halfstep.models.layers.plan import Reads
from halfstep.models.layers.refusal import CannotFuse


def _read_layer(layer: Any, config: Any) -> list[Block]:
    drop_path = layer.drop_path
    if type(drop_path) is not nn.Identity and drop_path.training and drop_path.drop_prob:
        raise CannotFuse("halfstep has no stochastic depth")
    attending = vit.read_attention(layer.attention, layer.norm1, config)
    feeding = Block(*_read_mlp(layer.mlp), pre_norm=norm(layer.norm2))
    gains = layer.layer_scale1.lambda1, layer.layer_scale2.lambda1
    if not all(type(each) in ORDINARY_TYPES for each in gains):
        raise CannotFuse("its layer scales are not plain tensors")
    return [attending._replace(gain=gains[0]), feeding._replace(gain=gains[1])]


def _read_mlp(mlp: Any) -> tuple[Any, Any, Any]:
    if hasattr(mlp, "gate_proj"):
        inward, mixer = linear(mlp.gate_proj, mlp.up_proj), activation(mlp.act_fn, gated=True)
        return inward, mixer, linear(mlp.down_proj)
    if hasattr(mlp, "weights_in"):  # the same, in earlier releases
        return linear(mlp.weights_in), Activation("silu", gated=True), linear(mlp.weights_out)
    function = mlp.activation_fn if hasattr(mlp, "activation_fn") else mlp.activation
    return linear(mlp.fc1), activation(function), linear(mlp.fc2)


def _embed(model: Any, arguments: Arguments) -> Tensor:
    masked = arguments.get("bool_masked_pos")
    return model.embeddings(arguments["pixel_values"], bool_masked_pos=masked)  # type: ignore[no-any-return]


class _Model(ImageEncoder):
    def pooled(self, module: Any, last: Tensor) -> dict[str, Tensor | None]:
        return {"pooler_output": last[:, 0]}


class _Backbone(ImageEncoder):
    """It returns the hidden states of some layers, for a detector or a depth model."""

    def prepare(self, module: Any, call: Call) -> Callable[[], Any]:
        if "bool_masked_pos" in call.arguments:
            raise CannotFuse("the call has a mask or other arguments")
        options = {"output_hidden_states": module.config.output_hidden_states, **call.arguments}
        if type(options["output_hidden_states"]) is not bool:
            raise CannotFuse("only some hidden states are wanted")
        planned = self.plan(module, options | {"output_hidden_states": True}, Reads(tokens=True))
        return functools.partial(self._feature_maps, planned, options)

    def _feature_maps(self, planned: PlannedCall, options: Arguments) -> Any:
        module, config, (_, states) = planned.module, planned.module.config, planned.run()
        assert states is not None
        stages = zip(module.stage_names, states, strict=False)
        maps = [state for stage, state in stages if stage in module.out_features]
        if config.apply_layernorm:
            maps = [*map(module.layernorm, maps)]
        if config.reshape_hidden_states:
            pixels, patch = (
                options["pixel_values"].shape[2:],
                module.embeddings.patch_embeddings.patch_size,
            )
            grid = pixels[0] // patch[0], pixels[1] // patch[1]
            maps = [each[:, 1:].mT.unflatten(2, grid).contiguous() for each in maps]
        shown = states if options["output_hidden_states"] else None
        output = defined_beside(module, self.output)(tuple(maps), shown)
        return output if options.get("return_dict", config.return_dict) else output.to_tuple()


_SHARED: Any = {
    "called": {"embeddings": "Dinov2Embeddings"},
    "embed": _embed,
    "layers": "encoder.layer",
    "read_layer": _read_layer,
}
_PARTS = (
    "Encoder", "Layer", "Attention", "SelfAttention", "SelfOutput", "LayerScale", "DropPath", "MLP",
    "SwiGLUFFN", "ForImageClassification",  # which averages the patches, so it reads every token
)  # fmt: skip

DINOV2 = Family(
    "dinov2",
    {
        "Dinov2Model": _Model("BaseModelOutputWithPooling", final_norm="layernorm", **_SHARED),
        "Dinov2Backbone": _Backbone("BackboneOutput", **_SHARED),
    },
    tuple(f"Dinov2{name}" for name in _PARTS),
)

"""Small models to save whole, and how to call them."""

import types

import torch
from torch import nn

import apex.normalization
from halfstep.amp import MixedPrecision
from halfstep.normalization import FusedLayerNorm, FusedRMSNorm, dropout_add_layer_norm, fuse_norms
from halfstep.xentropy import cross_entropy, linear_cross_entropy

WIDTH = 8


def randomized(model):
    for param in model.parameters():
        nn.init.uniform_(param, *((0.5, 1.5) if param.dim() == 1 else (-0.5, 0.5)))
    return model


def halfstep_norms():
    swapped = fuse_norms(nn.LayerNorm(WIDTH, bias=False))
    return nn.Sequential(FusedLayerNorm(WIDTH, eps=0.1), FusedRMSNorm(WIDTH, eps=0.2), swapped)


def apex_norms():
    return nn.Sequential(
        apex.normalization.FusedLayerNorm(WIDTH, 0.1, memory_efficient=True),
        apex.normalization.FusedRMSNorm(WIDTH, 0.2, elementwise_affine=False),
        apex.normalization.MixedFusedLayerNorm(WIDTH),
        apex.normalization.MixedFusedRMSNorm(WIDTH),
    )


def net():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), FusedLayerNorm(WIDTH), nn.Linear(WIDTH, 2))


def encoder_layer():
    return nn.TransformerEncoderLayer(WIDTH, 2, 4, dropout=0.0, batch_first=True)


def bert_block():
    from transformers.models.bert.modeling_bert import BertSelfOutput

    config = types.SimpleNamespace(hidden_size=WIDTH, layer_norm_eps=0.1, hidden_dropout_prob=0.0)
    return fuse_norms(BertSelfOutput(config))


def at_level(model, level, **options):
    MixedPrecision(model, torch.optim.SGD(model.parameters()), level, **options)
    return model


class ThreeOps(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(WIDTH, WIDTH))

    def forward(self, input, target):
        hidden = dropout_add_layer_norm(input, input.flip(0), WIDTH, self.weight[0], eps=0.1)
        first = cross_entropy(hidden, target, label_smoothing=0.1, ignore_index=3)
        return torch.stack([first, linear_cross_entropy(hidden, self.weight, target)])


def values(*shape, device="cpu"):
    """Multiples of 1/4 that depend on no random generator."""
    count = torch.Size(shape).numel()
    return ((torch.arange(count) * 5 % 13 - 6) / 4).view(shape).to(device)


def with_input(model, input):
    return model(input)


def with_residual(model, input):
    return model(input, input.flip(1))


def with_target(model, input):
    return model(input[0], torch.tensor([5, 3], device=input.device))


def as_attention(model, input):
    return model(*[input.transpose(0, 1)] * 3)[0]


def run(model, call, device):
    """A forward and a backward pass, then inference, which may take another path."""
    input = values(1, 2, WIDTH, device=device).requires_grad_()
    output = call(model, input)
    output.backward(values(*output.shape, device=device).to(output.dtype))
    results = {"output": output, "input_grad": input.grad}
    if isinstance(model, torch.fx.GraphModule):  # an exported program has one mode
        return results
    with torch.no_grad():
        results["inference"] = call(model.eval(), input)
        # Outputs may be cast back to fp32, which would hide the precision that a layer ran in.
        sizes = []
        for layer in filter(lambda module: isinstance(module, nn.Linear), model.modules()):
            layer.register_forward_hook(lambda _, __, output: sizes.append(output.itemsize))
        call(model.train(), input)
    return results | {"itemsizes": torch.tensor(sizes, dtype=torch.int64)}

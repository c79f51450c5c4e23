"""Helpers for a loop that casts its model and keeps its fp32 masters by hand."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from apex_C import flatten, unflatten
from halfstep.amp.forward.policy import Cast
from halfstep.core.torch_private import NormWithStatistics

clip_grad_norm = nn.utils.clip_grad_norm_


class tofp16(nn.Module):
    """Rounds its input to fp16."""

    def forward(self, input: Tensor) -> Tensor:
        return input.half()


class FP16Model(nn.Module):
    """``network`` in fp16, apart from its batch norms. Floating-point inputs are cast to fp16."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = convert_network(network, torch.float16)

    def forward(self, *inputs: Any) -> Any:
        return self.network(*Cast(torch.float16).of(inputs))


def network_to_half(network: nn.Module) -> nn.Sequential:
    """``tofp16``, then ``network`` in fp16, apart from its batch norms."""
    return nn.Sequential(tofp16(), BN_convert_float(convert_network(network, torch.float16)))


def BN_convert_float(module: nn.Module) -> nn.Module:
    """Put the batch norms that have weights back in fp32."""
    for norm in filter(_keeps_fp32, module.modules()):
        norm.float()
    return module


def convert_module(module: nn.Module, dtype: torch.dtype) -> None:
    """Cast a module's own parameters, gradients and buffers, and none of its children's."""
    for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
        if tensor.is_floating_point():
            grad = tensor.grad if tensor.is_leaf else None
            tensor.data = tensor.data.to(dtype)
            if grad is not None:
                grad.data = grad.data.to(dtype)


def convert_network(network: nn.Module, dtype: torch.dtype) -> nn.Module:
    """Cast all of a network in place, apart from the batch norms that have weights."""
    for module in network.modules():
        if not _keeps_fp32(module):
            convert_module(module, dtype)
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()
    return network


def prep_param_lists(
    model: nn.Module, flat_master: bool = False
) -> tuple[list[nn.Parameter], list[Tensor]]:
    """The trainable parameters, and an fp32 master of each, or one flat master for all."""
    params = [param for param in model.parameters() if param.requires_grad]
    masters = [param.detach().to(torch.float32, copy=True) for param in params]
    if not flat_master:
        return params, [master.requires_grad_() for master in masters]
    flat = nn.Parameter(flatten(masters))
    flat.grad = torch.zeros_like(flat)
    return params, [flat]


@torch.no_grad()
def model_grads_to_master_grads(
    model_params: Sequence[Tensor], master_params: Sequence[Tensor], flat_master: bool = False
) -> None:
    """Copy the gradients. In a flat master, a missing one counts as zero."""
    if flat_master:
        grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in model_params]
        master_params[0].grad = torch.cat([grad.flatten().float() for grad in grads])
        return
    for param, master in list(zip(model_params, master_params, strict=True)):
        master.grad = None if param.grad is None else param.grad.to(master.dtype, copy=True)


@torch.no_grad()
def master_params_to_model_params(
    model_params: Sequence[Tensor], master_params: Sequence[Tensor], flat_master: bool = False
) -> None:
    """Round the masters into the model."""
    model_params = list(model_params)
    masters = unflatten(master_params[0], model_params) if flat_master else master_params
    for param, master in list(zip(model_params, masters, strict=True)):
        param.copy_(master)


def to_python_float(t: Any) -> Any:
    return t.item() if hasattr(t, "item") else t[0]


def _keeps_fp32(module: nn.Module) -> bool:
    return isinstance(module, NormWithStatistics) and module.affine

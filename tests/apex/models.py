"""Small models and the loop that Apex's documentation teaches."""

import contextlib

import torch
from torch import nn

from apex import amp
from apex.normalization import FusedLayerNorm
from tests.support.device_features import CudaFeatures

SHAPES = [(7, 40), (1033,), ()]


def tensors(backend, dtype=torch.float32):
    return [backend.randn(*shape, dtype=dtype) for shape in SHAPES]


def parameters(backend, dtype=torch.float32):
    return [nn.Parameter(backend.randn(*shape, dtype=dtype)) for shape in SHAPES]


def give_gradients(backend, params, scale=1.0):
    for param in params:
        param.grad = (backend.randn(*param.shape) * scale).to(param.dtype)
    return [param.grad for param in params]


class Linear(nn.Module):
    """Its gradient is its input exactly, at any precision in which that input fits."""

    def __init__(self, size=40):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(size))

    def forward(self, input):
        return (self.weight.float() * input.float()).sum()


def gradient(device="cpu", size=40):
    """Values that fp16 holds exactly, also at a scale of 2^16."""
    return (torch.randint(1, 128, (size,)) / 256 * torch.randn(size).sign()).to(device)


def network():
    torch.manual_seed(1)
    return nn.Sequential(
        nn.Linear(12, 40), nn.BatchNorm1d(40), nn.Tanh(), FusedLayerNorm(40), nn.Linear(40, 3)
    )


def backward(loss, optimizers, **options):
    with amp.scale_loss(loss, optimizers, **options) as scaled_loss:
        scaled_loss.backward()


def scale_of(loss_id=0):
    return amp.state_dict()[f"loss_scaler{loss_id}"]["loss_scale"]


def without_syncs(backend):
    """On a cuda device, waiting for it is an error."""
    is_gpu = backend.device.type == "cuda"
    return CudaFeatures().forbid_syncs() if is_gpu else contextlib.nullcontext()

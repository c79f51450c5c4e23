"""One training run, alone or spread over ranks. Its gradients add up exactly in any order."""

import contextlib
import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from halfstep.amp import LossScaler, MixedPrecision

SAMPLES = 12  # in a step: two micro-batches on each of one, two or three ranks
SHAPES = [(7, 5), (6,), (1, 9)]  # uneven shards; only the first rank has one of the last


class Layer(nn.Module):
    def __init__(self, *shape):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(shape))

    def forward(self, samples):
        """A mean over samples, of a loss whose gradient is a small multiple of 1/16."""
        counts = torch.arange(self.weight.numel()).view(self.weight.shape)
        grads = [(counts * sample % 5 - 2) * 3 / 8 for sample in samples]
        return (self.weight.float() * (sum(grads) / len(samples))).sum()


class Model(nn.Module):
    def __init__(self, shapes=SHAPES):
        super().__init__()
        self.layers = nn.ModuleList(Layer(*shape) for shape in shapes)

    def forward(self, samples):
        return sum(layer(samples) for layer in self.layers)


def shard(model, mesh_shape=None, dtype=torch.float16):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    shape = mesh_shape or (dist.get_world_size(),)
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
    policy = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32)
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    return model


def whole(value):
    """A copy of nested dicts and lists, with sharded tensors gathered."""
    if isinstance(value, dict):
        return {key: whole(item) for key, item in value.items()}
    if hasattr(value, "full_tensor"):
        return value.detach().full_tensor().clone()
    return copy.deepcopy(value)


def flat_weights(run):
    return torch.cat([value.flatten() for value in whole(run.mp.fp32_state_dict()).values()])


class Run:
    def __init__(self, kind, level, spread=None, seed=0, mesh_shape=None, shapes=SHAPES):
        """``spread`` is None, "ddp" or "fsdp"."""
        torch.manual_seed(seed)
        self.model = shard(Model(shapes), mesh_shape) if spread == "fsdp" else Model(shapes)
        self.optimizer = kind(self.model.parameters(), lr=0.1, eps=0.1, weight_decay=0.1)
        scaler = LossScaler(64.0, growth_interval=2)
        self.mp = MixedPrecision(
            self.model, self.optimizer, level, loss_scale=scaler, max_grad_norm=1.0
        )
        self.wrapped = DistributedDataParallel(self.model) if spread == "ddp" else self.model
        self.rank, self.ranks = (dist.get_rank(), dist.get_world_size()) if spread else (0, 1)

    def backward(self, step, factor=1.0, counts=True):
        samples = range(step * SAMPLES, (step + 1) * SAMPLES)[self.rank :: self.ranks]
        with getattr(self.wrapped, "no_sync", contextlib.nullcontext)():
            self.mp.backward(self.wrapped(list(samples[::2])) * (factor if counts else 0))
        self.mp.backward(self.wrapped(list(samples[1::2])) * counts)

    def train(self, steps):
        """Return each step's result. Step 1 overflows, on the last rank only."""
        results = []
        for step in steps:
            overflows = step == 1 and self.rank == self.ranks - 1
            self.backward(step, torch.inf if overflows else 1.0)
            results.append(torch.stack([value.float() for value in self.mp.step()]))
        return torch.stack(results).nan_to_num(-1, -1)

    def state(self):
        return {"model": self.model.state_dict(), "mp": self.mp.state_dict()}

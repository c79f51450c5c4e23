"""Training loops whose gradients are exact in fp16, so that every machine takes the same steps."""

import dataclasses
from collections.abc import Callable

import torch
from torch import nn

from apex import amp
from halfstep.amp import LossScaler, MixedPrecision

# An overflow moves the scale, and a good step leaves it halfway to growing. Then comes the save.
BEFORE, AFTER, OVERFLOWS = (0, 1, 2), (3, 4, 5), (1, 4)


@dataclasses.dataclass
class Loop:
    wrap: Callable  # from a model and its optimizer to the parts of a run, by name
    step: Callable  # from those parts and a step's number to its results
    optimizer: Callable
    has_masters: bool = True  # at O3 they are fp32 copies, no more precise than the weights

    def start(self, device="cpu", lr=0.01):
        model = nn.Linear(3, 2, device=device)
        return self.wrap(model, lambda: self.optimizer(model.parameters(), lr=lr))

    def train(self, parts, steps):
        """Each step's results, and the last weights and masters."""
        rows = [self.step(parts, step) for step in steps]
        results = {key: _join(row[key] for row in rows) for key in (rows[0] if rows else ())}
        optimizer = parts["optimizer"]
        if "mp" in parts:
            masters = parts["mp"].master_params()
        else:
            stepped = optimizer.param_groups[0]["params"]
            masters = [optimizer.state.get(param, {}).get("master", param) for param in stepped]
        results["weights"] = _join(parts["model"].parameters())
        return results | {"masters": _join(masters) if self.has_masters else _join(masters).half()}


def loss_of(model, step, *, may_overflow=True, dtype=torch.float32):
    """Linear in the weights, with factors of a few bits."""
    device = model.weight.device
    inputs = ((torch.arange(6) * (step + 2)) % 7 - 3).view(2, 3) / 4
    factors = ((torch.arange(4) * (step + 3)) % 5 - 1).view(2, 2) / 2
    if may_overflow and step in OVERFLOWS:
        factors[0, 0] = torch.inf
    return (model(inputs.to(device, dtype)).float() * factors.to(device)).sum()


def _join(values):
    return torch.cat([torch.as_tensor(value).detach().cpu().flatten() for value in values])


def mixed_precision(optimizer, level, **options):
    def wrap(model, make_optimizer):
        optimizer, scaler = make_optimizer(), LossScaler(1024, growth_interval=2)
        mp = MixedPrecision(
            model, optimizer, level, loss_scale=scaler, max_grad_norm=2.0, **options
        )
        return {"model": model, "optimizer": optimizer, "mp": mp}

    def step(parts, step):
        if parts["model"].weight.grad is None:  # else the run was saved after this backward
            parts["mp"].backward(loss_of(parts["model"], step))
        result = parts["mp"].step()
        return {key: getattr(result, key) for key in ("skipped", "grad_norm", "loss_scale")}

    return Loop(wrap, step, optimizer, has_masters=level != "O3")


def loss_scaler(optimizer):
    def wrap(model, make_optimizer):
        scaler = LossScaler(1024, 4, 0.125, growth_interval=2)
        return {"model": model, "optimizer": make_optimizer(), "scaler": scaler}

    def step(parts, step):
        optimizer, scaler = parts["optimizer"], parts["scaler"]
        scaler.scale(loss_of(parts["model"], step)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        return {"loss_scale": scaler.get_scale()}

    return Loop(wrap, step, optimizer)


def plain(optimizer, dtype=torch.float32):
    def wrap(model, make_optimizer):
        return {"model": model.to(dtype), "optimizer": make_optimizer()}

    def step(parts, step):
        loss_of(parts["model"], step, may_overflow=False, dtype=dtype).backward()
        parts["optimizer"].step()
        parts["optimizer"].zero_grad()
        return {}

    return Loop(wrap, step, optimizer)


def apex_amp(optimizer):
    def wrap(model, make_optimizer):
        options = {"opt_level": "O2", "max_loss_scale": 1024, "verbosity": 0}
        model, optimizer = amp.initialize(model, make_optimizer(), **options)
        return {"model": model, "optimizer": optimizer, "amp": amp}

    def step(parts, step):
        with amp.scale_loss(loss_of(parts["model"], step), parts["optimizer"]) as loss:
            loss.backward()
        parts["optimizer"].step()
        parts["optimizer"].zero_grad()
        state = amp.state_dict()["loss_scaler0"]
        return {key: state[key] for key in ("loss_scale", "unskipped")}

    return Loop(wrap, step, optimizer)


def fp16_optimizer(wrapper, optimizer):
    def wrap(model, make_optimizer):
        model.half()
        scale = {"init_scale": 1024, "scale_window": 2}
        options = {"dynamic_loss_scale": True, "dynamic_loss_args": scale, "verbose": False}
        return {"model": model, "optimizer": wrapper(make_optimizer(), **options)}

    def step(parts, step):
        optimizer = parts["optimizer"]
        optimizer.backward(loss_of(parts["model"], step, dtype=torch.float16))
        optimizer.step()
        results = {"skipped": optimizer.overflow, "loss_scale": optimizer.loss_scale}
        optimizer.zero_grad()
        return results

    return Loop(wrap, step, optimizer)

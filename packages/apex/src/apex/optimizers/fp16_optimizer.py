"""The FP16_Optimizer whose checkpoints treat each group as one flat parameter."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from apex.optimizers import _scaled_at_step
from halfstep.core.optimizer_state.saved_state import check_keys


class FP16_Optimizer(_scaled_at_step.FP16_Optimizer):
    """As ``apex.contrib.optimizers.FP16_Optimizer``, but each group steps and is saved as a whole.

    So a parameter with no gradient counts as having a gradient of zero.
    """

    @property
    def fp32_groups_flat(self) -> list[Tensor]:
        """A copy of each group's masters, as one flat tensor."""
        return [_flatten(group) for group in self.fp32_groups]

    def _step(self, *arguments: Any) -> Any:
        for tensor in self._accumulator.pairs().values():
            if tensor.grad is None and tensor.requires_grad:
                tensor.grad = torch.zeros_like(tensor)
        return super()._step(*arguments)

    def _save_tensors(self) -> dict[str, Any]:
        nested = self.optimizer.state_dict()
        states, groups = {}, []
        pairs = zip(nested["param_groups"], self.fp32_groups, strict=True)
        for index, (group, masters) in enumerate(pairs):
            groups.append({**group, "params": [index]})
            if state := _join([nested["state"].get(key, {}) for key in group["params"]], masters):
                states[index] = state
        return {
            "optimizer_state_dict": {"state": states, "param_groups": groups},
            "fp32_groups_flat": self.fp32_groups_flat,
        }

    def _read_tensors(self, saved: Mapping[str, Any]) -> tuple[dict[str, Any], list[Tensor]]:
        check_keys("FP16_Optimizer's state", saved, ("optimizer_state_dict", "fp32_groups_flat"))
        flat, ours = saved["optimizer_state_dict"], self.fp32_groups
        check_keys("the saved optimizer_state_dict", flat, ("state", "param_groups"))
        for theirs in (flat["param_groups"], saved["fp32_groups_flat"]):
            if len(theirs) != len(ours):
                raise ValueError(f"the saved state has {len(theirs)} groups, but needs {len(ours)}")
        states: dict[int, dict[str, Any]] = {}
        groups: list[dict[str, Any]] = []
        values: list[Tensor] = []
        for group, whole, masters in zip(
            flat["param_groups"], saved["fp32_groups_flat"], ours, strict=True
        ):
            keys = range(len(values), len(values) + len(masters))
            groups.append({**group, "params": list(keys)})
            values += _split("fp32_groups_flat", whole, masters)
            for name, value in flat["state"].get(group["params"][0], {}).items():
                for key, piece in zip(keys, _split(name, value, masters), strict=True):
                    states.setdefault(key, {})[name] = piece
        return {"state": states, "param_groups": groups}, values


def _flatten(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().float().flatten() for tensor in tensors] or [torch.empty(0)])


def _join(states: list[dict[str, Any]], masters: list[Tensor]) -> dict[str, Any]:
    """One state for the group. Frozen parameters, which have none, fill their places with zeros."""
    joined = dict(next(filter(None, states), {}))
    for name, value in joined.items():
        if _is_elementwise(name, value):
            pairs = zip(states, masters, strict=True)
            joined[name] = _flatten(
                [s[name] if name in s else torch.zeros_like(m) for s, m in pairs]
            )
    return joined


def _split(name: str, value: Any, masters: list[Tensor]) -> list[Any]:
    if not _is_elementwise(name, value):
        return [value.clone() if isinstance(value, Tensor) else value for _ in masters]
    sizes = [master.numel() for master in masters]
    if value.shape != (sum(sizes),):
        raise ValueError(
            f"the saved {name} has shape {tuple(value.shape)}, but needs {(sum(sizes),)}"
        )
    pieces = zip(value.detach().split(sizes), masters, strict=True)
    return [piece.view(master.shape).clone() for piece, master in pieces]


def _is_elementwise(name: str, value: Any) -> bool:
    return isinstance(value, Tensor) and name != "step"

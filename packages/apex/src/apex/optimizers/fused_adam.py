"""Both generations of Apex's FusedAdam, on halfstep's Adam kernel."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from apex.multi_tensor_apply._optimizers import multi_tensor_adam, multi_tensor_adam_capturable
from apex.optimizers._base import ApexOptimizer, Closure, counted_on_device, keep_on_device
from halfstep.amp.kernels.norms import scaled_norms, total_norm
from halfstep.core.checks import check_number
from halfstep.core.cuda import is_capturing
from halfstep.core.optimizer_state.interrupts import whole_step
from halfstep.core.optimizer_state.step_protocol import Handover
from halfstep.core.optimizer_state.weight_storage import State, refresh_master
from halfstep.core.torch_private import disable_dynamo, set_takes_grad_scaler
from halfstep.optimizers.adam import Adam, checked_adam
from halfstep.optimizers.base import Group, Plan, evaluate
from halfstep.optimizers.formula import Formula, Settings
from halfstep.optimizers.update import Row, Update

_KEYWORDS_OF_2019 = {"eps_inside_sqrt", "max_grad_norm", "use_mt", "amp_scale_adjustment"}
_CLIP_EPS = 1e-6


class FusedAdam(ApexOptimizer):
    """With c1 = 1 - beta1^t and c2 = 1 - beta2^t, at a group's step t::

        p -= lr * (m / c1 / (sqrt(v / c2) + eps) + weight_decay * p)

    Given ``max_grad_norm`` or ``eps_inside_sqrt`` by keyword, it makes a :class:`FusedAdam2019`.

    Args:
        adam_w_mode: if False, add ``weight_decay * p`` to the gradient instead.
        capturable: keep ``lr`` and ``step`` on the device, for CUDA graphs, and let
            ``torch.amp.GradScaler`` hand over its scale.
        master_weights: update an fp32 master of each 16-bit parameter, saved with the state.
    """

    state_keys = required_state = Adam.state_keys
    takes_handover = True
    # Subclasses that write their own step call these, with `_dummy_overflow_buf` as the flag.
    multi_tensor_adam = staticmethod(multi_tensor_adam)
    multi_tensor_adam_capturable = staticmethod(multi_tensor_adam_capturable)
    multi_tensor_adam_capturable_master = multi_tensor_adam_capturable

    def __new__(cls, *args: Any, **kwargs: Any) -> "FusedAdam":
        is_2019 = cls is FusedAdam and _KEYWORDS_OF_2019 & kwargs.keys()
        return super().__new__(FusedAdam2019 if is_2019 else cls)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
        capturable: bool = False,
        master_weights: bool = False,
    ) -> None:
        self.adam_w_mode = int(adam_w_mode)
        self.capturable = bool(capturable)
        set_takes_grad_scaler(self, self.capturable)
        self.master_weights = bool(master_weights)
        defaults = {
            "lr": lr,
            "bias_correction": bias_correction,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
        }
        super().__init__(params, defaults, set_grad_none, amsgrad)
        device = next((p.device for group in self.param_groups for p in group["params"]), None)
        self._dummy_overflow_buf = torch.zeros(1, dtype=torch.int32, device=device)

    @property
    def param_groups_master(self) -> list[dict[str, list[Tensor | None]]]:
        """With ``master_weights``, the fp32 tensor that a subclass updates for each weight."""
        return [{"params": list(map(self._master_of, g["params"]))} for g in self.param_groups]

    def _master_of(self, param: Tensor) -> Tensor | None:
        if not (self.master_weights and param.requires_grad):
            return None
        if (master := self.fit_state(param).get("master")) is None:
            return param
        with torch.no_grad():
            refresh_master(master, param)
        return cast(Tensor, master)

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        self._prepare_for_capture(param_group)

    def declines_handover(self) -> bool:
        """True if user code may run: it expects unscaled gradients, and masters in the groups."""
        has_own_load = type(self).load_state_dict is not FusedAdam.load_state_dict
        return has_own_load or self.runs_user_code(self.step)

    def formula_of(self, group: Group) -> Formula:
        return checked_adam(group, decoupled=bool(self.adam_w_mode))

    def plan_step(self, group: Group, handover: Handover) -> Plan:
        rows, formula = self.rows_of(group, handover), self.formula_of(group)
        skipped = handover.found_inf
        # The host cannot count the steps if only a GPU knows whether this one is skipped.
        counts_on_host = not self.capturable and (skipped is None or skipped.is_cpu)
        if (counts_on_host and skipped) or (self.capturable and not rows):
            return []
        self._prepare_for_capture(group)
        settings = self.settings_of(group, handover)
        is_frozen = not self.capturable and rows and rows[0][0].is_cuda and is_capturing()
        if is_frozen and (group["bias_correction"] or not counts_on_host):
            raise RuntimeError("a CUDA graph would freeze this step count: pass capturable=True")
        if counts_on_host:
            count = int(group.get("step", 0)) + 1
            update = Update(rows, formula, settings._replace(step=count))
            return [update.run, lambda: group.update(step=count)]

        if not isinstance(step := group.get("step", 0), Tensor):
            step = group["step"] = cast(Tensor, skipped).new_full((), step, dtype=torch.int32)
        plan = counted_on_device(rows, formula, settings, step)
        if self.handover is None and (scale := handover.grad_scale) is not None and rows:
            # Under GradScaler, Apex's kernel leaves true gradients behind.
            grads = [row[1] for row in rows]
            plan.append(lambda: scaled_norms(grads, grads, scale.reshape(()), inverts=True))
        return plan

    def keep_masters(self, enabled: bool, unrounded: Mapping[Tensor, Tensor]) -> None:
        super().keep_masters(enabled, unrounded)
        for group in self.param_groups:
            group.setdefault("step", 0)  # torch.distributed.checkpoint loads only what exists

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        for group in state["param_groups"]:
            if "step" in group and not self.capturable:
                group["step"] = int(group["step"])
        return state

    def _prepare_for_capture(self, group: Group) -> None:
        if self.capturable:
            keep_on_device(group, self.defaults)

    def _adopt_steps(self, group: Group) -> None:
        super()._adopt_steps(group)
        self._prepare_for_capture(group)


class FusedAdam2019(FusedAdam):
    """Apex's first FusedAdam. With s = lr * sqrt(c2) / c1, or lr without bias correction::

        p -= s * (m / (sqrt(v) + eps) + weight_decay * p)

    Args:
        eps_inside_sqrt: divide by ``sqrt(v + eps)``.
        max_grad_norm: if above 0, clip the gradients of each group to this norm.
        use_mt: many tensors always share a launch, so this changes nothing.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        eps_inside_sqrt: bool = False,
        weight_decay: float = 0.0,
        max_grad_norm: float = 0.0,
        amsgrad: bool = False,
        use_mt: bool = False,
        amp_scale_adjustment: float = 1.0,
    ) -> None:
        check_number("max_grad_norm", max_grad_norm, -float("inf"))
        if amp_scale_adjustment != 1:
            raise ValueError("amp_scale_adjustment must be 1: amp unscales the gradients itself")
        super().__init__(params, lr, bias_correction, betas, eps, True, weight_decay, amsgrad)
        self.eps_mode = 0 if eps_inside_sqrt else 1
        self.defaults["max_grad_norm"] = max_grad_norm
        for group in self.param_groups:
            group.setdefault("max_grad_norm", max_grad_norm)

    @property
    def eps_inside_sqrt(self) -> bool:
        return self.eps_mode == 0

    @disable_dynamo
    def step(  # type: ignore[override]
        self,
        closure: Closure = None,
        grads: Iterable[Any] | None = None,
        output_params: Iterable[Any] | None = None,
        scale: float | Tensor = 1.0,
        grad_norms: Sequence[float | Tensor | None] | None = None,
    ) -> Any:
        """Take one step. The lists are nested by group; with one group they may be flat.

        Args:
            grads: used in place of the parameters' own gradients.
            output_params: receive the new weights in their own dtype.
            scale: the gradients are divided by it.
            grad_norms: each group's norm before that division; measured if not given.
        """
        loss = evaluate(closure)
        with whole_step(self) as step:
            updates, counts = self._plan_groups(grads, output_params, scale, grad_norms)
            step.start_writing()
            for update in updates:
                update.run()
            for state, count in counts:
                state["step"] = count
        return loss

    def _plan_groups(
        self,
        grads: Iterable[Any] | None,
        output_params: Iterable[Any] | None,
        scale: float | Tensor,
        grad_norms: Sequence[float | Tensor | None] | None,
    ) -> tuple[list[Update], list[tuple[State, int]]]:
        groups = self.param_groups
        norms = [None] * len(groups) if grad_norms is None else grad_norms
        if len(norms) != len(groups):
            raise ValueError(f"grad_norms has {len(norms)} entries for {len(groups)} groups")
        lists = (self._by_group("grads", grads), self._by_group("output_params", output_params))
        updates, counts = [], []
        for group, given, outputs, norm in zip(groups, *lists, norms, strict=True):
            self.check_options(group)
            rows = self.rows_of(group, Handover(gradients=given, copies=outputs))
            divisor = _divisor([row[1] for row in rows], scale, norm, group["max_grad_norm"])
            formula = checked_adam(group, decoupled=True)
            formula.folds_corrections, formula.eps_inside_root = True, self.eps_inside_sqrt
            by_step: dict[int, list[Row]] = {}
            for row in rows:
                counts.append((state := self.state[row[0]], step := state.get("step", 0) + 1))
                by_step.setdefault(step, []).append(row)
            for step, rows in by_step.items():
                updates.append(Update(rows, formula, Settings(group["lr"], divisor, step=step)))
        return updates, counts

    def _by_group(self, name: str, tensors: Iterable[Any] | None) -> list[dict[Tensor, Tensor]]:
        """For each group, the tensors that are not None, by parameter."""
        params = [group["params"] for group in self.param_groups]
        if tensors is None:
            return [{} for _ in params]
        nested = list(tensors)
        if not (nested and isinstance(nested[0], (list, tuple))):
            nested = [nested]
        if (given := list(map(len, nested))) != (wanted := list(map(len, params))):
            raise ValueError(f"{name} has {given} tensors by group, but the groups have {wanted}")
        pairs = (zip(*lists, strict=True) for lists in zip(params, nested, strict=True))
        return [{param: t for param, t in group if t is not None} for group in pairs]

    def _adopt_steps(self, group: Group) -> None:
        """Move a group's step count to its parameters, where the 2019 version keeps it."""
        step = int(group.pop("step", 0))
        for param in group["params"]:
            if param in self.state:
                self.state[param].setdefault("step", step)


def _divisor(
    grads: list[Tensor], scale: float | Tensor, norm: float | Tensor | None, max_norm: float
) -> float | Tensor:
    """The divisor that both unscales and clips one group's gradients."""
    if max_norm <= 0 or not grads:
        return scale
    norm = total_norm(grads) if norm is None else norm
    excess = torch.as_tensor((norm / scale + _CLIP_EPS) / max_norm)
    return excess.clamp(min=1) * scale

"""The optimizer."""

from collections.abc import Callable, Mapping
from typing import Any, overload

import torch
from torch import Tensor
from torch._compile import _disable_dynamo  # unlike the public one, it imports Dynamo lazily
from torch.optim.optimizer import Optimizer, ParamsT

from halfstep.core.checks import check_float
from halfstep.core.step_protocol import Handover
from halfstep.core.tensors import HALF_DTYPES
from halfstep.optimizers import _state
from halfstep.optimizers._arguments import Settings
from halfstep.optimizers._update import Row, Update


class FusedAdam(Optimizer):
    """Adam and AdamW in one pass over memory, exact for 16-bit parameters.

    With gradient g, at a parameter's step t::

        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g * g
        p -= lr * (m / (1 - beta1^t) / (sqrt(v / (1 - beta2^t)) + eps) + weight_decay * p)

    The moments are at least fp32. Under a loss scaler the same pass unscales and clips the
    gradients, or skips the step, without waiting for the device. Gradients are never written.

    Args:
        lr: a number or a one-element tensor. Under CUDA graph capture it must be a CUDA tensor.
        adam_w_mode: decay the weights as above. If False, add ``weight_decay * p`` to g instead.
        bias_correction: if False, leave out both ``1 - beta^t``.
        master_weights: update an fp32 master of each 16-bit parameter, so that small steps add
            up. A weight that is loaded or edited between steps replaces its master.

    Example::

        optimizer = FusedAdam(model.parameters(), lr=1e-3, weight_decay=0.01)
        model(batch).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    """

    # Has torch.amp.GradScaler set `grad_scale` and `found_inf` on the optimizer around a step.
    _step_supports_amp_scaling = True
    _handover: Handover | None = None

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        adam_w_mode: bool = True,
        bias_correction: bool = True,
        master_weights: bool = True,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "adam_w_mode": adam_w_mode,
            "bias_correction": bias_correction,
        }
        _state.check_options(defaults, least_lr=0)
        self._master_weights = master_weights
        super().__init__(params, defaults)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_master_weights": self._master_weights}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        try:
            _state.check_options(param_group, least_lr=0)
            for param in param_group["params"]:
                if param.requires_grad and not torch.nn.parameter.is_lazy(param):
                    check_float("each parameter", param)
        except (TypeError, ValueError):
            self.param_groups.pop()
            raise
        self._fit_states([param_group])

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], float]) -> float: ...

    @_disable_dynamo
    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Update each parameter that has a gradient. ``closure`` may recompute the loss first."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        handover = self._handover or Handover(
            getattr(self, "grad_scale", None), getattr(self, "found_inf", None), {}
        )
        # Every group is checked before the first one changes.
        updates = [
            Update(rows, self._settings(group, handover, rows[0][0]))
            for group in self.param_groups
            if (rows := self._rows(group, handover.gradients))
        ]
        for update in updates:
            update.run()
        return loss

    def state_dict(self) -> dict[str, Any]:
        """torch's layout, plus a version and each ``master``. It is complete before step 1."""
        self._fit_states(self.param_groups)
        return {**super().state_dict(), "version": _state.VERSION}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copy in the state of a FusedAdam, torch's Adam or AdamW, or Apex's FusedAdam.

        A state that does not fit is refused before anything changes.
        """
        # torch's own method would round the state to the dtype of the parameters.
        for before in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = state_dict.copy()
            state_dict = before(self, state_dict) or state_dict
        options, states = _state.read_checkpoint(state_dict, self.param_groups)
        _state.load_options(self.param_groups, options)
        for param, saved in states.items():
            if saved or self.state.get(param):
                _state.fit_state(self.state[param], param, self._master_weights)
                _state.load_state(self.state[param], saved, param)
        for after in self._optimizer_load_state_dict_post_hooks.values():
            after(self)

    def _keep_masters(self, enabled: bool, unrounded: Mapping[Tensor, Tensor]) -> None:
        self._master_weights = enabled
        for param, state in self.state.items():
            if param in unrounded and unrounded[param].dtype not in HALF_DTYPES:
                state["master"] = unrounded[param]
        self._fit_states(self.param_groups)

    def _master_of(self, param: Tensor) -> Tensor | None:
        _state.fit_state(self.state[param], param, self._master_weights)
        master: Tensor | None = self.state[param].get("master")
        return master

    def _fit_states(self, groups: list[_state.Group]) -> None:
        """torch.distributed.checkpoint loads only into state that exists. Frozen ones need none."""
        for group in groups:
            for param in group["params"]:
                trains = param.requires_grad and not torch.nn.parameter.is_lazy(param)
                if trains or self.state.get(param):
                    _state.fit_state(self.state[param], param, self._master_weights)

    def _rows(self, group: _state.Group, gradients: Mapping[Tensor, Tensor]) -> list[Row]:
        rows: dict[int, Row] = {}  # by identity: a tied weight may be listed twice
        for param in group["params"]:
            grad = gradients.get(param, param.grad) if gradients else param.grad
            if grad is None:
                continue
            if grad.is_sparse:
                raise TypeError(
                    f"FusedAdam cannot take the sparse gradient of a parameter of shape "
                    f"{tuple(param.shape)}; use sparse=False, or torch.optim.SparseAdam for it"
                )
            state, dtype = self.state[param], param.dtype
            has_master = self._master_weights and dtype in HALF_DTYPES
            step = state.get("step")
            if (
                type(step) is not Tensor
                or step.device != param.device
                or has_master != ("master" in state)
                or (dtype is torch.float64) != (state["exp_avg"].dtype is torch.float64)
            ):
                _state.fit_state(state, param, self._master_weights)
            weight, copy = (state["master"], param) if has_master else (param, None)
            row = (weight, grad, state["exp_avg"], state["exp_avg_sq"], copy, state["step"])
            rows[id(param)] = row
        return list(rows.values())

    def _settings(self, group: _state.Group, handover: Handover, weight: Tensor) -> Settings:
        _state.check_options(group)
        lr = group["lr"]
        lr_is_on_gpu = isinstance(lr, Tensor) and lr.is_cuda
        if weight.is_cuda and not lr_is_on_gpu and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "a CUDA graph would freeze this lr: pass lr=torch.tensor(..., device='cuda')"
            )
        return Settings(
            lr,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            eps=group["eps"],
            weight_decay=group["weight_decay"],
            decoupled=group["adam_w_mode"],
            bias_correction=group["bias_correction"],
            grad_scale=1.0 if handover.grad_scale is None else handover.grad_scale,
            found_inf=handover.found_inf,
            refresh=True,
        )

"""The base class of halfstep's own optimizers. ``base.py`` has what they share with Apex's."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from halfstep.core.optimizer_state.moment_storage import COMPACT_KEYS, FULL_KEYS
from halfstep.core.optimizer_state.weight_storage import State, storage_in
from halfstep.core.torch_private import set_takes_grad_scaler
from halfstep.optimizers.base import BaseOptimizer, Group
from halfstep.optimizers.migrations import with_current_names


class FusedOptimizer(BaseOptimizer):
    """An optimizer that can unscale and skip for amp, and creates its state up front.

    A subclass defines ``formula_of``, ``state_keys``, ``required_options`` and a constructor.
    """

    counts_steps = takes_handover = True
    state_version = 1

    def __init__(self, params: ParamsT, defaults: Group, master_weights: bool) -> None:
        self.master_weights = master_weights
        super().__init__(params, defaults)

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if not cls.required_state:
            cls.required_state = ("step", *cls.state_keys)
        set_takes_grad_scaler(cls, True)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "master_weights": self.master_weights}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(with_current_names(state))

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        self.fit_states([param_group])

    def state_dict(self) -> dict[str, Any]:
        """torch's layout, plus a version and each ``master``. It is complete before step 1."""
        self.fit_states(self.param_groups)
        return {**super().state_dict(), "version": 1}

    def load_group(self, group: Group, options: Group, states: Mapping[Tensor, State]) -> None:
        """Load a group in place, so that resuming needs no more memory than training."""
        options.pop("step", None)
        group.update(options)
        for param in group["params"]:
            if (saved := states[param]) or self.state.get(param):
                state = self.fit_state(param, group=group)
                saved = _drop_other_format_keys(saved, state)
                if "step" in state:
                    state["step"].fill_(saved.get("step", 0))
                self.load_state(group, state, saved)
                storage_in(state).load(param, state, saved)

    def load_state(self, group: Group, state: State, saved: State) -> None:
        """Copy in one parameter's saved ``state_keys``."""
        for key in state.keys() & set(self.state_keys):
            state[key].copy_(saved[key]) if key in saved else state[key].zero_()


def _drop_other_format_keys(saved: State, own: State) -> State:
    """Keep only the saved format's keys. ``set_state_dict`` merges our own keys in with them."""
    for full, compact in [(FULL_KEYS, COMPACT_KEYS), (("master",), ("remainder",))]:
        if full[0] in saved and compact[0] in saved:
            ours = compact if compact[0] in own else full
            saved = {key: value for key, value in saved.items() if key not in ours}
    return saved

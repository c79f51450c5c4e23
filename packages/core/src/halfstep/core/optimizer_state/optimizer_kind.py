"""Checks that a saved state is from this kind of optimizer, judging by its groups' options."""

import math
import numbers
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.optim import AdamW, Optimizer

from halfstep.core.optimizer_state.saved_state import check_keys, check_list, saved_number
from halfstep.core.optimizer_state.weight_storage import STORAGE_KEYS
from halfstep.core.optimizer_state.zero_redundancy import stepping_optimizer

__all__ = ["MODES_KEY", "check_same_kind", "is_torch_optimizer", "modes_to_save", "saved_modes"]

Group = Mapping[str, Any]

_MOMENTS = {"exp_avg", "exp_avg_sq"}

# Modes are the options that Apex keeps in attributes, and so does not save. Each has its default,
# and the options of a group that must not be 0 for it to matter.
_MODES = {
    "adam_w_mode": (True, ["weight_decay"]),
    "adagrad_w_mode": (False, ["weight_decay"]),
    "reg_inside_moment": (False, []),
    "eps_inside_sqrt": (False, []),
    "use_nvlamb": (False, []),
    "wd_after_momentum": (False, ["weight_decay", "momentum"]),
}
MODES_KEY = "modes"  # of a group that one of our Apex optimizers saved. Apex carries it along

# A kind, the options that mark its groups, and keys of its state. The first that matches counts.
_KINDS = (
    ("Muon", {"ns_steps"}, {"momentum_buffer"}),
    ("Adafactor", {"beta2_decay", "d"}, {"step"}),
    ("ASGD", {"lambd", "t0"}, {"ax"}),
    ("Adagrad", {"lr_decay", "initial_accumulator_value"}, {"sum"}),
    ("RMSprop", {"centered", "alpha"}, {"square_avg"}),
    ("Rprop", {"etas", "step_sizes"}, {"prev"}),
    ("LBFGS", {"history_size", "max_eval"}, {"n_iter"}),
    ("NAdam", {"betas", "momentum_decay"}, {"mu_product"}),
    ("NovoGrad", {"betas", "norm_type"}, {"exp_avg"}),
    ("LAMB", {"betas", "grad_averaging"}, _MOMENTS),
    ("Adam or AdamW", {"betas", "amsgrad"}, _MOMENTS),
    ("Adam or AdamW", {"betas", "bias_correction"}, _MOMENTS),
    ("RAdam", {"betas", "decoupled_weight_decay"}, _MOMENTS),
    ("Adamax", {"betas", "eps", "maximize", "differentiable"}, {"exp_inf"}),
    ("SparseAdam", {"betas", "eps", "maximize"}, _MOMENTS),
    ("SGD", {"nesterov", "dampening"}, {"momentum_buffer"}),
    ("Adadelta", {"rho", "eps"}, {"acc_delta"}),
)


def check_same_kind(saved_state_dict: Mapping[str, Any], optimizer: Optimizer) -> None:
    """Raise ValueError for the state of another kind of optimizer, or with an invalid number.

    This changes nothing. Sizes and shapes are for the optimizer's own ``load_state_dict`` to
    check, and so is a state that is not in torch's layout.
    """
    check_keys("the saved optimizer", saved_state_dict, ())
    groups, states = saved_state_dict.get("param_groups"), saved_state_dict.get("state")
    if not (isinstance(groups, (list, tuple)) and isinstance(states, Mapping)):
        return
    optimizer = stepping_optimizer(optimizer)
    for number, (theirs, ours) in enumerate(zip(groups, optimizer.param_groups, strict=False)):
        name = f"the saved parameter group {number}"
        check_keys(name, theirs, ())
        check_list(f"'params' in {name}", keys := theirs.get("params", ()))
        entries = {key: states[key] for key in keys if isinstance(states.get(key), Mapping)}
        _check_kind(theirs, list(entries.values()), ours, optimizer)
        _check_options(name, theirs, getattr(optimizer, "defaults", {}))
        _check_step(name, theirs)
        for key, entry in entries.items():
            _check_step(f"the saved state of parameter {key!r}", entry)


def modes_to_save(optimizer: Optimizer) -> dict[str, bool]:
    """The optimizer's modes that differ from their defaults.

    Only those are saved: torch.distributed.checkpoint requires every key to be in the file, and
    older files have no modes.
    """
    changed = (n for n, (usual, _) in _MODES.items() if bool(getattr(optimizer, n, usual)) != usual)
    return {name: not _MODES[name][0] for name in changed}


def saved_modes(group: Group) -> dict[str, bool]:
    """The modes that a saved group records. A group that Apex itself saved records none."""
    modes = {name: usual for name, (usual, _) in _MODES.items()}
    if "maximize" in group:  # torch's, which may hold our keys from an earlier load
        del modes["adam_w_mode"]
        if "decoupled_weight_decay" in group:
            modes["adam_w_mode"] = bool(group["decoupled_weight_decay"])
        return modes
    if "adam_w_mode" in group:
        return {name: bool(group.get(name, usual)) for name, usual in modes.items()}
    if MODES_KEY not in group:
        return {}
    check_keys(f"{MODES_KEY!r} in a saved parameter group", group[MODES_KEY], ())
    return {name: bool(group[MODES_KEY].get(name, usual)) for name, usual in modes.items()}


def is_torch_optimizer(optimizer: Optimizer) -> bool:
    """Whether it is one of torch.optim's own. Their subclasses may do anything."""
    return type(optimizer).__module__.split(".")[:2] == ["torch", "optim"]


def _kind_of(group: Group) -> tuple[str | None, set[str]]:
    for kind, options, state_keys in _KINDS:
        # Optimizers of other libraries have SparseAdam's few options, and weight decay too.
        if options <= group.keys() and not (kind == "SparseAdam" and "weight_decay" in group):
            return kind, state_keys
    return None, set()


def _check_kind(theirs: Group, entries: list[Group], ours: Group, optimizer: Optimizer) -> None:
    (saved_kind, _), (kind, state_keys) = _kind_of(theirs), _kind_of(ours)
    if saved_kind and kind:
        fits = saved_kind == kind
    elif saved_kind:  # another library's Adam, say, may well continue torch's
        fits = ("betas" in theirs) == ("betas" in ours)
    elif is_torch_optimizer(optimizer):
        kept = [{k for k, v in entry.items() if v is not None} for entry in entries]
        fits = all((key in theirs) == (key in ours) for key in ("betas", "eps")) and all(
            state_keys <= keys for keys in kept if keys.difference(STORAGE_KEYS)
        )
    else:
        fits = True
    if not fits:
        raise ValueError(
            f"the saved state is from another optimizer than {type(optimizer).__name__}"
            f"{f', with the options of {saved_kind}' if saved_kind else ''}; build the optimizer "
            "that saved it, or load only the model's weights"
        )
    if saved_kind == kind == "Adam or AdamW":
        _check_adam(theirs, ours, optimizer)
    _check_modes(theirs, ours, optimizer)


def _check_modes(theirs: Group, ours: Group, optimizer: Optimizer) -> None:
    """Require modes that are attributes to match. Those in the groups are simply loaded."""
    for name, saved in saved_modes(theirs).items():
        usual, needed = _MODES[name]
        if name in ours or (name == "adam_w_mode" and not hasattr(optimizer, name)):
            continue
        if saved != bool(getattr(optimizer, name, usual)) and all(map(theirs.get, needed)):
            raise ValueError(
                f"the saved state has {name}={saved}, unlike this {type(optimizer).__name__}; "
                f"build the optimizer that saved it, with {name}={saved}"
            )


def _check_adam(theirs: Group, ours: Group, optimizer: Optimizer) -> None:
    """Check bias correction and the kind of weight decay, in which Adam variants differ."""
    name = type(optimizer).__name__
    saved_mode, mode = (saved_modes(group).get("adam_w_mode") for group in (theirs, ours))
    if _is_torch_adam(ours):
        if not (_is_torch_adam(theirs) or theirs.get("bias_correction", True)):
            raise ValueError(
                f"the saved state has bias_correction=False, which {name} lacks; use FusedAdam"
            )
        if _is_torch_adam(theirs) and not isinstance(optimizer, AdamW):
            return  # Adam takes the saved mode. AdamW always decouples
    else:  # Apex keeps the mode in an attribute. One in the groups is loaded with them.
        mode = getattr(optimizer, "adam_w_mode", None)
    if None in (saved_mode, mode) or bool(saved_mode) == bool(mode):
        return
    if theirs.get("weight_decay"):
        how, other = ("decoupled", "AdamW") if saved_mode else ("coupled", "Adam")
        raise ValueError(
            f"the saved state has a {how} weight decay of {theirs['weight_decay']}, unlike this "
            f"{name}; use torch.optim.{other}, or FusedAdam with adam_w_mode={bool(saved_mode)}"
        )


def _is_torch_adam(group: Group) -> bool:
    return "amsgrad" in group and "decoupled_weight_decay" in group


def _check_options(name: str, group: Group, defaults: Group) -> None:
    for key, value in group.items():
        if key == "params" or any(map(math.isnan, _numbers_in(defaults.get(key)))):
            continue  # an optimizer may use NaN for "not set"
        for number in _numbers_in(value):
            if math.isnan(number) or (math.isinf(number) and key in ("lr", "initial_lr")):
                raise ValueError(
                    f"{key} in {name} is {value!r}; load an earlier checkpoint, or put a finite "
                    "value into the saved 'param_groups'"
                )


def _check_step(name: str, state: Group) -> None:
    for count in _numbers_in(state.get("step")):
        saved_number(f"the step in {name}", count)


def _numbers_in(value: object) -> Iterator[float]:
    if isinstance(value, Tensor) and not value.is_meta:
        value = value.tolist()
    if isinstance(value, numbers.Real):
        yield float(value)
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from _numbers_in(item)

"""Passes each edit of an fp32 master on to its 16-bit weight, as the edit is made.

Afterwards would be too late. A step finds edits by comparing the two, and cannot tell which of them
was changed: it takes the weight's side. So a master in a user's hands has a class that notices.
"""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from halfstep.amp.weights.owners import unscale_gradient_of
from halfstep.core.optimizer_state.weight_storage import State, refresh_master, storage_in
from halfstep.core.torch_private import disable_dynamo, tree_leaves, version_of

_SETTING_DATA, _READING_DATA = Tensor.data.__set__, Tensor.data.__get__  # type: ignore[attr-defined]
_READING_GRAD = Tensor.grad.__get__  # type: ignore[union-attr]
_FREEZING = (Tensor.requires_grad.__get__, Tensor.requires_grad.__set__, Tensor.requires_grad_)  # type: ignore[attr-defined]
# The calls that need no values. The first two stand for any property, such as `grad`.
_WITHOUT_VALUES = {
    "__get__", "__set__", "__len__", "data_ptr", "dim", "element_size", "is_complex",
    "is_contiguous", "is_floating_point", "nelement", "numel", "size", "stride", "untyped_storage",
}  # fmt: skip


@disable_dynamo
def stand_in_for(param: Tensor, state: State, master: Tensor | None = None) -> Tensor:
    """A master for a weight with a remainder. It is always watched, and is filled when it is read.

    ``master`` is an earlier one, which may have become an ordinary tensor in a pickle.
    """
    if master is None:
        master = param.new_zeros((), dtype=torch.float32).expand(param.shape).detach()
    vars(master)["_state"] = state
    watch({param: master})
    return master


def stands_in(master: Tensor) -> bool:
    return hasattr(master, "_state")


@disable_dynamo  # which cannot follow a change of class
def watch(masters: Mapping[Tensor, Tensor]) -> None:
    """The keys are the weights."""
    for param, master in masters.items():
        vars(master)["_weight"] = param
        master.__class__ = MasterWeight


@disable_dynamo
def unwatch(masters: Iterable[Tensor]) -> None:
    """Make these ordinary tensors again. Edits through their views then go unnoticed too."""
    for master in masters:
        master.__class__ = Tensor
        vars(master).pop("_weight", None)


class MasterWeight(nn.Parameter):
    """A master, which has a ``_weight``; or a view of one, which has a ``_master``.

    It is a Parameter only because torch.testing refuses to compare unrelated subclasses.
    """

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        with torch.DisableTorchFunctionSubclass():
            name = getattr(func, "__name__", "")
            if func in _FREEZING and args[0].requires_grad and "_weight" in vars(args[0]):
                # An optimizer's groups are how some trainers freeze one of two networks.
                result = func(vars(args[0])["_weight"], *args[1:], **kwargs)
                return args[0] if isinstance(result, Tensor) else result
            if func == _READING_GRAD and args[0].grad is None and "_weight" in vars(args[0]):
                unscale_gradient_of(vars(args[0])["_weight"])
            if name in _WITHOUT_VALUES and func not in (_SETTING_DATA, _READING_DATA) and args:
                return _linked(func(*args, **kwargs), [_master_of(args[0])])
            watched = [t for t in tree_leaves((args, kwargs)) if type(t) is MasterWeight]
            masters = [_master_of(tensor) for tensor in watched]
            for master in masters:
                if master is not None:
                    _catch_up(master)
            versions = list(map(_version, watched))
            result = func(*args, **kwargs)
            for tensor, master, version in zip(watched, masters, versions, strict=True):
                is_replaced = func == _SETTING_DATA and tensor is args[0]
                if master is not None and (is_replaced or _version(tensor) != version):
                    vars(master)["_weight"].detach().copy_(master.detach())
                    if state := vars(master).get("_state"):
                        storage_in(state).write(state, master)
            return _linked(result, masters)

    # Copies and saved files hold ordinary tensors.
    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._ordinary().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(self._ordinary(), memo)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._ordinary())

    def _ordinary(self) -> Tensor:
        with torch.DisableTorchFunctionSubclass():
            if stands_in(self):
                _catch_up(self)
            tensor = self.detach().requires_grad_(self.requires_grad)
            tensor.grad = self.grad if self.is_leaf else None
        return tensor


def _master_of(tensor: Tensor) -> Tensor | None:
    master: Tensor = vars(tensor).get("_master", tensor)
    return master if type(master) is MasterWeight else None


def _version(tensor: Tensor) -> object:
    """An inference tensor keeps no count, so it always counts as changed."""
    return object() if tensor.is_inference() else version_of(tensor)


def _catch_up(master: Tensor) -> None:
    """Take in what has happened to the weight, before the master is read or overwrites it."""
    weight = vars(master)["_weight"].detach()
    if master.shape != weight.shape or weight.is_meta:
        return
    is_expanded = 0 in master.stride()  # as it is between steps at O3, to take no memory
    if is_expanded or master.device != weight.device:
        master.data = torch.empty_like(weight, dtype=master.dtype).copy_(master.data)
    if state := vars(master).get("_state"):
        master.data.copy_(storage_in(state).read(weight, state))
    else:
        refresh_master(master.data, weight)


def _linked(result: Any, masters: list[Tensor | None]) -> Any:
    """Watch each of the results that is a view of one of these masters."""
    for view in result if isinstance(result, (list, tuple)) else (result,):
        if type(view) is Tensor and view.layout is torch.strided:
            for master in masters:
                if master is not None and view.untyped_storage() is master.untyped_storage():
                    vars(view)["_master"] = master
                    view.__class__ = MasterWeight
    return result

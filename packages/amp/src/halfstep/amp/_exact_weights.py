"""The digits that rounding took from a model's weights, wherever they are kept."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from halfstep.amp._refresh import refresh
from halfstep.amp.masters import ByParam, Masters, stored_masters
from halfstep.core.overlap import cast_shared
from halfstep.core.tensors import HALF_DTYPES


def with_digits(rounded: Tensor, exact: Tensor | None) -> Tensor:
    """An fp32 copy of a weight, with the digits of ``exact`` wherever that still rounds to it."""
    wide = rounded.detach().to(torch.float32, copy=True)
    if exact is not None and exact.dim() == wide.dim() and not (exact.is_meta or wide.is_meta):
        common = tuple(map(slice, map(min, exact.shape, wide.shape)))  # it may have been resized
        exact = exact[common].to(wide.device)
        wide[common] = torch.where(exact.to(rounded.dtype) == wide[common], exact, wide[common])
    return wide


def has_more_digits(values: Tensor, dtype: torch.dtype) -> bool:
    return values.dtype != dtype and not values.is_meta and not values.to(dtype).eq(values).all()


class ExactWeights:
    """A weight that trains has its digits in a master. Those of the others wait on the host.

    The methods take ``masters``: those of each optimizer on the model, the newest last.
    """

    def __init__(self) -> None:
        self.keeps_frozen = True
        self._on_host: ByParam = {}  # replaced but never written, since a user may hold them too

    def known(self, masters: list[Masters]) -> ByParam:
        """All that is kept. It may be stale, so use it through ``with_digits``."""
        for each in masters:  # FusedAdam makes a master from the rounded weight as a group is added
            self.hand_over(each)
        return self._on_host | _stored(masters)

    @staticmethod
    def trained(masters: list[Masters]) -> set[Tensor]:
        """The weights that train, or that did and still have a master."""
        training = {param for each in masters for param in each.params() if param.requires_grad}
        return training.union(_stored(masters))

    def keep(self, unrounded: Mapping[Tensor, Tensor]) -> None:
        """Add those of these values that are of 16-bit weights; or drop all, if none are wanted."""
        if not self.keeps_frozen:
            self._on_host = {}
            return
        for param, values in unrounded.items():
            if param.dtype in HALF_DTYPES and not values.is_meta:
                self._on_host[param] = values.cpu()

    def forget(self, params: Iterable[Tensor]) -> None:
        for param in params:
            self._on_host.pop(param, None)

    def hand_over(self, masters: Masters) -> None:
        """Move the digits of weights that have begun to train into their masters."""
        for param in masters.params() if self._on_host else ():
            exact = self._on_host.pop(param, None) if param.requires_grad else None
            if exact is not None and masters.lasting:
                with masters.unwatched():
                    master = masters.master(param).detach()
                if master.shape == param.shape:
                    master.copy_(torch.where(master == param, with_digits(param, exact), master))

    @torch.no_grad()
    def widen(self, params: list[Tensor], masters: Iterable[Masters]) -> ByParam:
        """The exact fp32 values of these weights. A master is given itself, not a copy."""
        stored = _stored(masters)
        wide = {p: stored[p] for p in params if p in stored and _is_alike(stored[p], p)}
        refresh(wide)
        others = [param for param in params if param not in wide]
        for param in others:
            wide[param] = with_digits(param, stored.get(param, self._on_host.get(param)))
        for index, shared in cast_shared(params, torch.float32).items():
            wide[params[index]] = shared.copy_(wide[params[index]])
        return wide

    @torch.no_grad()
    def store(self, values: Mapping[Tensor, Tensor], masters: Iterable[Masters]) -> None:
        """Replace the digits of these weights."""
        trained: set[Tensor] = set()
        for each in masters:
            trained.update(param for param in each.params() if param.requires_grad)
            for param in values.keys() & set(each.params()):
                with each.unwatched():
                    has_master = bool(each.weight_state(param))
                    master = each.master(param) if has_master else param
                    if has_master and master.shape == values[param].shape:
                        master.data.copy_(values[param])
                        trained.add(param)
        for param, exact in values.items():
            self._on_host.pop(param, None)
            if self.keeps_frozen and param not in trained and has_more_digits(exact, param.dtype):
                self._on_host[param] = exact.detach().to("cpu", copy=True)


def _stored(masters: Iterable[Masters]) -> ByParam:
    return {p: master for each in masters for p, master in stored_masters(each.optimizer).items()}


def _is_alike(master: Tensor, param: Tensor) -> bool:
    return master.shape == param.shape and master.device == param.device

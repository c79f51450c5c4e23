"""The digits that rounding took from a model's weights, wherever they are kept."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from halfstep.amp.kernels.refresh import refresh
from halfstep.amp.weights.masters import ByParam, Masters, stored_digits
from halfstep.core.chunks import flat_pieces
from halfstep.core.optimizer_state.remainder import exact_weight, is_remainder, store_remainder
from halfstep.core.optimizer_state.weight_storage import REMAINDER, digits_in, storage_in
from halfstep.core.overlap import cast_shared
from halfstep.core.tensors import HALF_DTYPES


def with_digits(rounded: Tensor, exact: Tensor | None) -> Tensor:
    """An fp32 copy of a weight, with the digits of ``exact`` wherever that still rounds to it.

    Here and below, a remainder may take the place of exact values.
    """
    if exact is not None and is_remainder(exact):
        return exact_weight(rounded, exact)
    wide = rounded.detach().to(torch.float32, copy=True)
    if exact is not None and exact.dim() == wide.dim() and not (exact.is_meta or wide.is_meta):
        common = tuple(map(slice, map(min, exact.shape, wide.shape)))  # it may have been resized
        exact = exact[common].to(wide.device)
        wide[common] = torch.where(exact.to(rounded.dtype) == wide[common], exact, wide[common])
    return wide


def has_more_digits(values: Tensor, dtype: torch.dtype) -> bool:
    if values.dtype == dtype or values.is_meta:
        return False
    return any(piece.to(dtype).ne(piece).any() for (piece,) in flat_pieces([], [values.detach()]))


class ExactWeights:
    """A weight that trains has its digits in its storage. Those of the others wait on the host.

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
            if exact is None or not masters.lasting:
                continue
            if storage_in(state := masters.weight_state(param)) is REMAINDER:
                _fill_remainder(state["remainder"], param.detach(), exact)
                continue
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
                    if each.weight_state(param):
                        each.master(param)  # which follows a parameter that has moved
                    digits = digits_in(state := each.weight_state(param))
                    if digits is not None and digits.shape == values[param].shape:
                        storage_in(state).write(state, values[param])
                        trained.add(param)
        for param, exact in values.items():
            self._on_host.pop(param, None)
            if self.keeps_frozen and param not in trained and has_more_digits(exact, param.dtype):
                self._on_host[param] = exact.detach().to("cpu", copy=True)


def _fill_remainder(remainder: Tensor, weight: Tensor, exact: Tensor) -> None:
    """Give it the digits of ``exact`` where it has none of its own."""
    if not remainder.shape == weight.shape == exact.shape:
        return
    for kept, rounded, digits in flat_pieces([remainder], [weight, exact]):
        store_remainder(new := torch.empty_like(kept), with_digits(rounded, digits))
        kept.copy_(torch.where(kept == 0, new, kept))


def _stored(masters: Iterable[Masters]) -> ByParam:
    return {p: master for each in masters for p, master in stored_digits(each.optimizer).items()}


def _is_alike(master: Tensor, param: Tensor) -> bool:
    is_beside = master.shape == param.shape and master.device == param.device
    return is_beside and not is_remainder(master)

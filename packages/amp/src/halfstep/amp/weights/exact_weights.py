"""Knows where the fp32 value of each 16-bit weight is, and carries it across casts.

A weight that trains has it in its optimizer: as a master, or as a remainder. That of any other
weight stays in CPU memory. A stored value counts only where it still rounds to the weight.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from halfstep.amp.forward.policy import Absorb
from halfstep.amp.kernels.refresh import refresh
from halfstep.amp.weights.masters import (
    ByParam,
    FusedMasters,
    Masters,
    SwappedMasters,
    params_of,
    swapped_into,
)
from halfstep.core.chunks import flat_pieces
from halfstep.core.optimizer_state.remainder import exact_weight, is_remainder, store_remainder
from halfstep.core.optimizer_state.step_protocol import TakesHandover, can_fuse, is_fused
from halfstep.core.optimizer_state.weight_storage import REMAINDER, extra_precision, storage_in
from halfstep.core.overlap import cast_shared
from halfstep.core.tensors import HALF_DTYPES


def exact_values(rounded: Tensor, exact: Tensor | None) -> Tensor:
    """An fp32 copy of a weight, taken from ``exact`` wherever that still rounds to the weight.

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


def exceeds_precision_of(values: Tensor, dtype: torch.dtype) -> bool:
    if values.dtype == dtype or values.is_meta:
        return False
    return any(piece.to(dtype).ne(piece).any() for (piece,) in flat_pieces([], [values.detach()]))


class ExactWeights:
    """Keeps in CPU memory the fp32 values that no optimizer has, and finds those that one has.

    The methods take ``masters``: those of each optimizer on the model, the newest last.
    """

    def __init__(self) -> None:
        self.keeps_frozen = True
        self._on_host: ByParam = {}  # replaced but never written, since a user may hold them too

    def known(self, masters: list[Masters]) -> ByParam:
        """All that is kept. It may be stale, so use it through ``exact_values``."""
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

    def forget_stored(self, optimizer: Optimizer) -> None:
        """The optimizer has just loaded newer values than those in CPU memory."""
        self.forget(stored_values(optimizer))

    def across_cast(
        self,
        cast_model: Callable[[Absorb], ByParam],
        before: dict[Tensor, torch.dtype],
        known: ByParam,
        optimizer: Optimizer | None,
        masters: list[Masters],
        keeps_frozen: bool,
    ) -> ByParam:
        """Cast the model, whose weights have the dtypes ``before``, and lose no ``known`` value.

        Returns the unrounded values of the weights that the optimizer trains. Values from an
        earlier cast stay in CPU memory, for ``hand_over``.
        """
        known = {p: values for p, values in known.items() if before.get(p) in HALF_DTYPES}
        own = stored_values(optimizer) if optimizer else {}
        absorb = getattr(optimizer, "keep_remainder", None) if is_fused(optimizer) else None
        unrounded = cast_model(absorb)
        for param, values in known.items():
            if param.dtype != before[param]:  # the new dtype may be more precise
                old = unrounded.pop(param, param).to(before[param])
                param.data.copy_(exact := exact_values(old, values))
                # A remainder fits only the old dtype. The optimizer's own follows by itself.
                if is_remainder(values) and own.get(param, exact).data_ptr() != values.data_ptr():
                    known[param] = exact

        trained = {p for p in (params_of(optimizer) if optimizer else ()) if p.requires_grad}
        starts = {param: unrounded.pop(param) for param in trained & unrounded.keys()}
        # A master keeps its value, unless that is to pass to another optimizer.
        for each in masters:
            for param in stored_values(each.optimizer):
                if each.optimizer is optimizer or param not in trained:
                    known.pop(param, None)
        self.keeps_frozen = keeps_frozen
        self.forget([*starts, *(param for param in before if param.dtype not in HALF_DTYPES)])
        self.keep(unrounded | known)
        return starts

    def hand_over(self, masters: Masters) -> None:
        """Move the fp32 values of weights that have begun to train into their masters."""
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
                master.copy_(torch.where(master == param, exact_values(param, exact), master))

    @torch.no_grad()
    def widen(self, params: list[Tensor], masters: Iterable[Masters]) -> ByParam:
        """The exact fp32 values of these weights. A master is given itself, not a copy."""
        stored = _stored(masters)
        wide = {p: stored[p] for p in params if p in stored and _is_alike(stored[p], p)}
        refresh(wide)
        others = [param for param in params if param not in wide]
        for param in others:
            wide[param] = exact_values(param, stored.get(param, self._on_host.get(param)))
        for index, shared in cast_shared(params, torch.float32).items():
            wide[params[index]] = shared.copy_(wide[params[index]])
        return wide

    @torch.no_grad()
    def store(self, values: Mapping[Tensor, Tensor], masters: Iterable[Masters]) -> None:
        """Replace the fp32 values of these weights."""
        trained: set[Tensor] = set()
        for each in masters:
            trained.update(param for param in each.params() if param.requires_grad)
            for param in values.keys() & set(each.params()):
                with each.unwatched():
                    if each.weight_state(param):
                        each.master(param)  # which follows a parameter that has moved
                    extra = extra_precision(state := each.weight_state(param))
                    if extra is not None and extra.shape == values[param].shape:
                        storage_in(state).write(state, values[param])
                        trained.add(param)
        for param, exact in values.items():
            self._on_host.pop(param, None)
            if (
                self.keeps_frozen
                and param not in trained
                and exceeds_precision_of(exact, param.dtype)
            ):
                self._on_host[param] = exact.detach().to("cpu", copy=True)


def attach_masters(
    optimizer: Optimizer, lasting: bool, cast_model: Callable[[], ByParam]
) -> Masters:
    """Cast the model and set up masters. ``cast_model`` returns the values that it replaced."""
    extra = {p: d for p, d in stored_values(optimizer).items() if d.shape == p.shape}
    remainders = {p: (p.data, d) for p, d in extra.items() if is_remainder(d)}
    with torch.no_grad():
        earlier = {p: master.to(p.device) for p, master in extra.items() if p not in remainders}
        refresh(earlier)
    dtypes, unrounded = {param: param.dtype for param in earlier}, cast_model()
    for param, master in earlier.items():
        is_recast = param.dtype != dtypes[param] and param not in unrounded
        if is_recast and master.to(dtypes[param]).eq(master).all():
            master.copy_(param.data)  # it was no more precise than the weight; the cast may be
        param.data.copy_(master)  # the new dtype may be more precise
    for param, (rounded, remainder) in remainders.items():
        if param.dtype != rounded.dtype and (param in unrounded or remainder.any()):
            param.data.copy_(exact := exact_weight(rounded, remainder))
            unrounded.pop(param, None)
            keep = cast(TakesHandover, optimizer).keep_remainder
            if param.dtype in HALF_DTYPES and not keep(param, exact):
                earlier[param] = exact
    kind = FusedMasters if is_fused(optimizer) else SwappedMasters
    return kind(optimizer, lasting, {**unrounded, **earlier})


def stored_values(optimizer: Optimizer) -> ByParam:
    """Views of the lasting masters or remainders that an optimizer has now. They may be stale."""
    stored: ByParam = {}
    if swapped := swapped_into(optimizer):
        stored = swapped.lasting_masters()
    elif can_fuse(optimizer):
        pairs = ((param, extra_precision(state)) for param, state in optimizer.state.items())
        stored = {param: extra for param, extra in pairs if extra is not None}
    with torch.DisableTorchFunctionSubclass():
        return {param: extra.detach() for param, extra in stored.items() if not extra.is_meta}


def _fill_remainder(remainder: Tensor, weight: Tensor, exact: Tensor) -> None:
    """Fill it from ``exact`` wherever it is still zero."""
    if not remainder.shape == weight.shape == exact.shape:
        return
    for kept, rounded, piece in flat_pieces([remainder], [weight, exact]):
        store_remainder(new := torch.empty_like(kept), exact_values(rounded, piece))
        kept.copy_(torch.where(kept == 0, new, kept))


def _stored(masters: Iterable[Masters]) -> ByParam:
    return {p: master for each in masters for p, master in stored_values(each.optimizer).items()}


def _is_alike(master: Tensor, param: Tensor) -> bool:
    is_beside = master.shape == param.shape and master.device == param.device
    return is_beside and not is_remainder(master)

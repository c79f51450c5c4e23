"""Attention on a CPU's PyTorch path: in fp32, a block of scores at a time.

Backward computes each block again, and draws its dropout mask from the seed again. So memory is
linear in the length, and so is a window's time.
"""

import collections
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from halfstep.core.dropout import keep_rule
from halfstep.core.tensors import sum_dtype, without_autocast
from halfstep.models.layers.attention import distances
from halfstep.models.layers.attention.grid import Grid, Group, Members, band, extents
from halfstep.models.layers.attention.route import Gradients, Route, Saved, Settings
from halfstep.models.layers.packing import Packing
from halfstep.models.ops.masks import cpu_kept

_SHORT = 16  # sequences up to this length are not worth sorting into groups
_BLOCK_SCORES = 2**19
# Fewer queries in a block make slow products. More of them span keys that a window hides.
_LEAST_QUERIES = 64


class _Block(NamedTuple):
    """Some scores of a group, which has a matrix for each head of each sequence."""

    number: int  # over all groups
    queries: tuple[slice, slice]  # the matrices, and their rows
    keys: tuple[slice, slice]
    heads: slice  # of those matrices: all heads of some sequences, or some of one
    slots: tuple[range, range]  # of the queries, and of the keys
    biases: list[Tensor]  # they hide the slots that are no keys, and those outside the window
    adds: bool  # to its keys' gradients. If not, it is the first to write them, and has them all


class CpuRoute(Route):
    def __init__(self, like: Tensor, packing: Packing, settings: Settings) -> None:
        self._settings, self._dtype, self._device = settings, sum_dtype(like), like.device
        self._keep_scale, source = keep_rule(settings.p)[1], settings.source
        of_queries = extents(packing, settings)
        of_keys = source.keys if source else of_queries
        classes = collections.defaultdict(list)  # by both lengths, in powers of two
        for sequence, lengths in enumerate(zip(of_queries, of_keys, strict=True)):
            classes[tuple((max(n, _SHORT) - 1).bit_length() for n in lengths)].append(sequence)

        def members(needed: list[int]) -> Members:
            return [(max(1, *(needed[each] for each in some)), some) for some in classes.values()]

        self._grid = self._key_grid = Grid(like, packing, members(of_queries), settings)
        if source:
            self._key_grid = Grid(like, source, members(of_keys), only_keys=True)
        groups, numbers = (self._grid.groups, self._key_grid.groups), itertools.count()
        self._blocks = [[*self._plan(*pair, numbers)] for pair in zip(*groups, strict=True)]

    def forward(self, qkv: Tensor, seed: Tensor | None, *context: Tensor) -> tuple[Tensor, Saved]:
        return self.replay(qkv, (), seed, *context), (qkv, *context)

    def replay(self, qkv: Tensor, saved: Saved, seed: Tensor | None, *context: Tensor) -> Tensor:
        table, outputs = context[0] if self._settings.biased else None, []
        with without_autocast(qkv.device):
            for inputs, blocks in zip(self._inputs(qkv, *context), self._blocks, strict=True):
                query, key, value = itertools.chain(*inputs)
                output = torch.empty_like(query)
                for block in blocks:
                    kept = self._drop(self._weights(query, key, table, block), block, seed)
                    output[block.queries] = torch.bmm(kept, value[block.keys])
                if seed is not None:
                    output *= self._keep_scale
                outputs.append(self._rows(output[None], qkv.dtype))
            return self._grid.join(outputs, self._grid.outputs)

    def backward(
        self, saved: Saved, seed: Tensor | None, grad: Tensor, wants_output: bool
    ) -> Gradients:
        grid, scale, results = self._grid, self._settings.scale, []
        table = saved[1] if self._settings.biased else None
        grad_table = torch.zeros_like(table) if table is not None and table.requires_grad else None
        groups = self._inputs(*saved), grid.split(grad, grid.outputs), self._blocks
        with without_autocast(grad.device):
            for inputs, padded_grad, blocks in zip(*groups, strict=True):
                query, key, value = itertools.chain(*inputs)
                upstream = self._matrices(padded_grad)[0]
                if seed is not None:
                    upstream *= self._keep_scale
                grads = [*map(torch.empty_like, inputs)]
                grad_query, grad_key, grad_value = itertools.chain(*grads)
                if blocks[0].adds:
                    grads[-1][-2:] = 0
                for block in blocks:
                    weights = self._weights(query, key, table, block)
                    kept, incoming = self._drop(weights, block, seed), upstream[block.queries]
                    grad_value[block.keys].baddbmm_(kept.mT, incoming, beta=block.adds)
                    terms = torch.bmm(incoming, value[block.keys].mT).mul_(kept)
                    grad_scores = terms.addcmul_(weights, terms.sum(-1, keepdim=True), value=-1)
                    grad_query[block.queries].baddbmm_(
                        grad_scores, key[block.keys], beta=0, alpha=scale
                    )
                    grad_key[block.keys].baddbmm_(
                        grad_scores.mT, query[block.queries], beta=block.adds, alpha=scale
                    )
                    if grad_table is not None:
                        part = distances.entries(grad_table[block.heads], *block.slots)
                        part += distances.sum_diagonals(_by_sequence(grad_scores, block).sum(0))
                results.append([self._rows(each, grad.dtype) for each in grads])
            grad_qkv, *grad_context = (
                each.join(parts, each.inputs)
                for each, parts in zip(
                    (grid, self._key_grid), zip(*results, strict=True), strict=False
                )
            )
        return (grad_qkv, None, *grad_context) if table is None else (grad_qkv, None, grad_table)

    def _inputs(self, qkv: Tensor, *context: Tensor) -> Iterator[list[Tensor]]:
        """For each group, the ``_matrices`` of ``qkv``, and then of the source's rows."""
        sides = [self._grid.split(qkv, self._grid.inputs)]
        if self._settings.source:
            sides.append(self._key_grid.split(context[0], self._key_grid.inputs))
        return ([*map(self._matrices, padded)] for padded in zip(*sides, strict=True))

    def _plan(self, group: Group, of_keys: Group, numbers: Iterator[int]) -> Iterator[_Block]:
        heads, window, length = self._settings.heads, self._settings.window, of_keys.length
        before, after = window or (group.length, length)
        step = _LEAST_QUERIES if window else max(2 * _LEAST_QUERIES, _BLOCK_SCORES // length)
        no_key = None
        if of_keys.is_key is not None:  # finite, so that a query which sees no key gets no NaN
            no_key = _bias(of_keys.is_key, torch.finfo(self._dtype).min, self._dtype)
            no_key = no_key.repeat_interleave(heads, 0)[:, None]
        for first in range(0, group.length, step):
            queries = range(first, min(first + step, group.length))
            keys = range(max(first - before, 0), min(queries.stop + after, length))
            rows, columns = slice(first, queries.stop), slice(keys.start, keys.stop)
            outside, adds = [], first > 0 or keys.stop < length
            if window:
                outside = [
                    _bias(band(queries, keys, window, self._device), -torch.inf, self._dtype)
                ]
            together = max(1, _BLOCK_SCORES // (len(queries) * len(keys)))
            for some, its_heads in _runs(group.sequences, heads, together):
                biases = outside if no_key is None else [no_key[some, :, columns], *outside]
                places = (some, rows), (some, columns), its_heads, (queries, keys)
                yield _Block(next(numbers), *places, biases, adds)

    def _weights(self, query: Tensor, key: Tensor, table: Tensor | None, block: _Block) -> Tensor:
        first, *others = block.biases or [query.new_zeros(())]
        factors = query[block.queries], key[block.keys].mT
        scores = torch.baddbmm(first, *factors, beta=bool(block.biases), alpha=self._settings.scale)
        for bias in others:
            scores += bias
        if table is not None:
            entries = distances.entries(table[block.heads], *block.slots)
            _by_sequence(scores, block).add_(distances.spread(entries, scores.shape[2]))
        return scores.softmax(-1)

    def _drop(self, weights: Tensor, block: _Block, seed: Tensor | None) -> Tensor:
        """The weights that dropout keeps, not yet scaled."""
        if seed is None:
            return weights
        mask = cpu_kept(seed ^ block.number, self._settings.p, slice(0, 1), weights.numel())
        return weights * mask.view(weights.shape)

    def _matrices(self, padded: Tensor) -> Tensor:
        """An fp32 copy of a group, as [parts, sequences * heads, length, head size]."""
        shape = -1, self._settings.heads, self._settings.head_size
        view = torch.unflatten(padded, 2, shape).permute(2, 0, 3, 1, 4)
        copy = view.to(self._dtype, memory_format=torch.contiguous_format, copy=True)
        return copy.flatten(1, 2)

    def _rows(self, matrices: Tensor, dtype: torch.dtype) -> Tensor:
        """The inverse of ``_matrices``."""
        view = torch.unflatten(matrices, 1, (-1, self._settings.heads)).permute(1, 3, 0, 2, 4)
        return view.to(dtype, memory_format=torch.contiguous_format).flatten(2)


def _bias(is_visible: Tensor, hidden: float, dtype: torch.dtype) -> Tensor:
    return is_visible.new_full(is_visible.shape, hidden, dtype=dtype).masked_fill_(is_visible, 0)


def _runs(sequences: int, heads: int, most: int) -> Iterator[tuple[slice, slice]]:
    """Runs of at most so many matrices, with their heads: whole sequences, or parts of one."""
    count, step = max(1, most // heads), min(most, heads)
    for sequence, head in itertools.product(range(0, sequences, count), range(0, heads, step)):
        end = min(head + step, heads)
        yield slice(sequence * heads + head, (sequence + count - 1) * heads + end), slice(head, end)


def _by_sequence(scores: Tensor, block: _Block) -> Tensor:
    return torch.unflatten(scores, 0, (-1, block.heads.stop - block.heads.start))

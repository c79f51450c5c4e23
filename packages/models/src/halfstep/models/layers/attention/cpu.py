"""Attention on a CPU's PyTorch path: in fp32, a block of scores at a time.

Backward computes each block again, and draws its dropout mask from the seed again. So memory is
linear in the length, and so is a window's time.
"""

import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from halfstep.core.dropout import keep_rule
from halfstep.core.tensors import sum_dtype, without_autocast
from halfstep.models.layers.attention import distances
from halfstep.models.layers.attention.grid import Grid, Group, band, by_length, extents, hiding
from halfstep.models.layers.attention.matrices import Matrices
from halfstep.models.layers.attention.route import Gradients, Route, Saved, Settings, Window
from halfstep.models.layers.packing import Packing
from halfstep.models.ops.masks import cpu_kept

_BLOCK_SCORES = 2**19
# Fewer queries in a block make slow products. More of them span keys that a window hides.
_LEAST_QUERIES = 64


class _Block(NamedTuple):
    """Some scores of a group, which has a matrix for each key head of each sequence."""

    number: int  # over all groups
    queries: tuple[slice, slice]  # the matrices, and their rows
    keys: tuple[slice, slice]
    heads: slice  # of those matrices: all heads of some sequences, or some of one
    slots: tuple[range, range]  # of the queries, and of the keys
    no_key: Tensor | None  # added to the scores, it hides the slots that are no keys
    edges: list[tuple[slice, Tensor]]  # added to some columns, they hide what the window does
    adds: bool  # to its keys' gradients. If not, it is the first to write them, and has them all


class CpuRoute(Route):
    def __init__(self, like: Tensor, packing: Packing, settings: Settings) -> None:
        self._settings, self._dtype, self._device = settings, sum_dtype(like), like.device
        self._keep_scale, source = keep_rule(settings.p)[1], settings.source
        of_queries = extents(packing, settings)
        lengths = [of_queries, source.keys] if source else [of_queries]
        members = by_length(lengths, *lengths)
        grid = key_grid = Grid(like, packing, members[0], settings)
        matrices = functools.partial(Matrices, like, settings)
        self._outputs = matrices(grid, grid.outputs, packing.rows, 1)
        if source:
            key_grid = Grid(like, source, members[1], only_keys=True)
            self._sides = [self._outputs, matrices(key_grid, key_grid.inputs, source.rows, 2)]
        else:
            self._sides = [matrices(grid, grid.inputs, packing.rows, 3)]
        pairs, numbers = zip(grid.groups, key_grid.groups, strict=True), itertools.count()
        # If so, the window hides the other slots from every query whose output is kept.
        self._keys_come_first = settings.goes_by_rows(packing) and not settings.biased
        self._keys_come_first &= settings.window is not None and not settings.window[1]
        self._masks: dict[tuple[int, int, int], Tensor] = {}
        self._blocks = [[*self._plan(*pair, numbers)] for pair in pairs]

    def forward(self, qkv: Tensor, seed: Tensor | None, *context: Tensor) -> tuple[Tensor, Saved]:
        return self.replay(qkv, (), seed, *context), (qkv, *context)

    def replay(self, qkv: Tensor, saved: Saved, seed: Tensor | None, *context: Tensor) -> Tensor:
        table, buffer = context[0] if self._settings.biased else None, self._outputs.empty()
        keep_scale = 1 if seed is None else self._keep_scale
        with without_autocast(qkv.device):
            groups = self._inputs(qkv, *context), self._outputs.groups(buffer), self._blocks
            for (query, key, value), output, blocks in zip(*groups, strict=True):
                for block in blocks:
                    kept = self._drop(self._weights(query, key, table, block), block, seed)
                    output[0][block.queries].baddbmm_(
                        kept, value[block.keys], beta=0, alpha=keep_scale
                    )
            return self._outputs.rows(buffer, qkv.dtype)

    def backward(
        self, saved: Saved, seed: Tensor | None, grad: Tensor, wants_output: bool
    ) -> Gradients:
        keep_scale = 1 if seed is None else self._keep_scale
        scale, table = (
            keep_scale * self._settings.scale,
            saved[1] if self._settings.biased else None,
        )
        grad_table = torch.zeros_like(table) if table is not None and table.requires_grad else None
        buffers = [side.empty() for side in self._sides]
        with without_autocast(grad.device):
            grads = _by_group(map(Matrices.groups, self._sides, buffers))
            groups = self._inputs(*saved), grads, self._outputs.of(grad), self._blocks
            for inputs, (grad_query, grad_key, grad_value), (upstream,), blocks in zip(
                *groups, strict=True
            ):
                query, key, value = inputs
                if blocks[0].adds:
                    grad_key[:] = grad_value[:] = 0
                for block in blocks:
                    weights = self._weights(query, key, table, block)
                    kept, incoming = self._drop(weights, block, seed), upstream[block.queries]
                    grad_value[block.keys].baddbmm_(
                        kept.mT, incoming, beta=block.adds, alpha=keep_scale
                    )
                    terms = torch.bmm(incoming, value[block.keys].mT).mul_(kept)
                    grad_scores = terms.addcmul_(weights, terms.sum(-1, keepdim=True), value=-1)
                    grad_query[block.queries].baddbmm_(
                        grad_scores, key[block.keys], beta=0, alpha=scale
                    )
                    grad_key[block.keys].baddbmm_(
                        grad_scores.mT, query[block.queries], beta=block.adds, alpha=scale
                    )
                    if grad_table is not None:
                        sums = distances.sum_diagonals(_by_sequence(grad_scores, block).sum(0))
                        part = distances.entries(grad_table[block.heads], *block.slots)
                        part.add_(sums, alpha=keep_scale)
            pairs = zip(self._sides, buffers, strict=True)
            grad_qkv, *grad_source = (side.rows(buffer, grad.dtype) for side, buffer in pairs)
        return (grad_qkv, None, *grad_source) if table is None else (grad_qkv, None, grad_table)

    def _inputs(self, qkv: Tensor, *context: Tensor) -> Iterator[list[Tensor]]:
        return _by_group(map(Matrices.of, self._sides, (qkv, *context)))

    def _plan(self, group: Group, of_keys: Group, numbers: Iterator[int]) -> Iterator[_Block]:
        heads, window, length = self._settings.kv_heads, self._settings.window, of_keys.length
        shared = self._settings.group  # each query has so many rows
        before, after = window or (group.length, length)
        step = max(2 * _LEAST_QUERIES, _BLOCK_SCORES // (shared * length))
        if window:
            step = _LEAST_QUERIES // min(shared, 2)
        no_key = None
        if of_keys.is_key is not None and not self._keys_come_first:
            # Finite, so that a query which sees no key gets no NaN.
            no_key = hiding(of_keys.is_key, torch.finfo(self._dtype).min, self._dtype)
            no_key = no_key.repeat_interleave(heads, 0)[:, None]
        for first in range(0, group.length, step):
            queries = range(first, min(first + step, group.length))
            keys = range(max(first - before, 0), min(queries.stop + after, length))
            rows = slice(shared * first, shared * queries.stop)
            columns = slice(keys.start, keys.stop)
            edges = [*self._edges(queries, keys, window)] if window else []
            adds = first > 0 or keys.stop < length
            together = max(1, _BLOCK_SCORES // (shared * len(queries) * len(keys)))
            for some, its_heads in _runs(group.sequences, heads, together):
                places = (some, rows), (some, columns), its_heads, (queries, keys)
                hidden = None if no_key is None else no_key[some, :, columns]
                yield _Block(next(numbers), *places, hidden, edges, adds)

    def _edges(self, queries: range, keys: range, window: Window) -> Iterator[tuple[slice, Tensor]]:
        """The keys that only some of these queries see. Blocks of one shape share their masks."""
        early = range(keys.start, min(queries[-1] - window[0], keys.stop))
        # This one starts a key early, so that its rows are whole vectors.
        late = range(queries.start + window[1], keys.stop)
        for edge in (early, late):
            if len(edge) > (edge is late):
                shape = len(queries), len(edge), edge.start - queries.start
                if shape not in self._masks:
                    visible = band(queries, edge, window, self._device)
                    visible = visible.repeat_interleave(self._settings.group, 0)
                    self._masks[shape] = hiding(visible, -torch.inf, self._dtype)
                yield slice(edge.start - keys.start, edge.stop - keys.start), self._masks[shape]

    def _weights(self, query: Tensor, key: Tensor, table: Tensor | None, block: _Block) -> Tensor:
        first = query.new_zeros(()) if block.no_key is None else block.no_key
        factors, adds = (query[block.queries], key[block.keys].mT), block.no_key is not None
        scores = torch.baddbmm(first, *factors, beta=adds, alpha=self._settings.scale)
        for columns, mask in block.edges:
            scores[:, :, columns].add_(mask)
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


def _by_group(sides: Iterable[list[Tensor]]) -> Iterator[list[Tensor]]:
    """Each group's queries, keys and values, from the groups of the target and of any source."""
    return ([*itertools.chain(*group)] for group in zip(*sides, strict=True))


def _runs(sequences: int, heads: int, most: int) -> Iterator[tuple[slice, slice]]:
    """Runs of at most so many matrices, with their heads: whole sequences, or parts of one."""
    count, step = max(1, most // heads), min(most, heads)
    for sequence, head in itertools.product(range(0, sequences, count), range(0, heads, step)):
        end = min(head + step, heads)
        yield slice(sequence * heads + head, (sequence + count - 1) * heads + end), slice(head, end)


def _by_sequence(scores: Tensor, block: _Block) -> Tensor:
    return torch.unflatten(scores, 0, (-1, block.heads.stop - block.heads.start))

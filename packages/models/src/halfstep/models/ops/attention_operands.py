"""What every backend of attention takes and returns."""

from typing import NamedTuple

from torch import Tensor

from halfstep.core.tensors import sum_dtype


class AttentionOperands(NamedTuple):
    """Packed sequences. Each row is a query, and a sequence's first rows are its keys.

    With ``source_spans`` it is cross-attention: ``qkv`` has only the queries, and ``context`` is
    [source rows, 2 * width], each row a key and a value. It takes no positions.
    Without them a ``context`` is a bias [heads, 2 * length - 1] in the dtype of sums, whose middle
    entry is for a key at the query's own position. It needs positions, all below ``length``.

    With ``buckets`` it is disentangled attention, and the context is [2 * heads, rows, columns] in
    the dtype of sums: terms for the queries, and then for the keys. A score takes its query's and
    its key's term from the column of their distance, before it is scaled. A row that is no key
    gives the same weight to every row of its sequence. The window must hide nothing.

    With ``kv_heads`` the queries are grouped: adjacent heads share a key and a value. That takes
    no context.
    """

    qkv: Tensor  # [rows, 3 * width]: a query, a key and a value, each of `heads` heads
    context: Tensor | None
    spans: Tensor  # int64 [sequences, 3]: the first row, the rows, and the keys (at least 1)
    seed: Tensor | None  # None without dropout
    heads: int
    max_seqlen: int  # the most rows in a sequence
    p: float
    scale: float  # of the scores
    # A window: a key is visible if -before <= its position - the query's <= after.
    positions: Tensor | None = None  # int64 [rows], ascending over a sequence's keys. None: all are
    before: int = 0
    after: int = 0
    source_spans: Tensor | None = None
    max_source_keys: int = 0
    # int64 [before + 1 + after]: a column for each distance. Equal entries are adjacent.
    buckets: Tensor | None = None
    kv_heads: int = 0  # 0 for as many as `heads`

    @property
    def key_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def head_size(self) -> int:
        others = 2 * self.key_heads if self.source_spans is None else 0
        return self.qkv.shape[1] // (self.heads + others)

    @property
    def max_keys(self) -> int:
        """No sequence has more keys."""
        return self.max_seqlen if self.source_spans is None else self.max_source_keys

    @property
    def bias(self) -> Tensor | None:
        return self.context if self.source_spans is None and self.buckets is None else None


def empty_outputs(operands: AttentionOperands) -> tuple[Tensor, Tensor]:
    """The output, and the log-sum-exp of each row's scores in each head: 0 if it has none."""
    qkv, heads = operands.qkv, operands.heads
    output = qkv.new_empty(qkv.shape[0], heads * operands.head_size)
    return output, qkv.new_empty(qkv.shape[0], heads, dtype=sum_dtype(qkv))

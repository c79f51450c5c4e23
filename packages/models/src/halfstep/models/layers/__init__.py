"""Runs layers on packed rows. It knows no framework. ``block.py`` is the place to start.

These are the names that halfstep's other packages build on.
"""

from halfstep.models.layers.activation import Activation
from halfstep.models.layers.attention import Attention
from halfstep.models.layers.block import Block, Layer, Shared
from halfstep.models.layers.code_hash import hash_of
from halfstep.models.layers.norm import Norm
from halfstep.models.layers.packing import Batch, Packing
from halfstep.models.layers.plan import IGNORED, Reads
from halfstep.models.layers.plan import plan as plan_packing  # `plan` is its module
from halfstep.models.layers.refusal import CannotFuse
from halfstep.models.layers.stack import Encoded, Stack, encode
from halfstep.models.layers.watch import Watch
from halfstep.models.ops.linear import Linear
from halfstep.models.ops.product import best_row_multiple

__all__ = [
    "IGNORED", "Activation", "Attention", "Batch", "Block", "CannotFuse", "Encoded", "Layer",
    "Linear", "Norm", "Packing", "Reads", "Shared", "Stack", "Watch", "best_row_multiple", "encode",
    "hash_of", "plan_packing",
]  # fmt: skip

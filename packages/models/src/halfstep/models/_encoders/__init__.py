"""Fused forwards for BERT-like encoders. ``base.py`` is the place to start reading."""

from halfstep.models._encoders import base, heads
from halfstep.models._encoders.padding import set_keep_padding

__all__ = ["FUSIONS", "set_keep_padding"]

FUSIONS = base.FUSIONS | heads.FUSIONS

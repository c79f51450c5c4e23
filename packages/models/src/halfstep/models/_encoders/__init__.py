"""Fused forwards for BERT and its kin. ``base.py`` is the place to start reading."""

from halfstep.models._encoders import base, heads
from halfstep.models._encoders.padding_watch import decide_on_padding

__all__ = ["FUSIONS", "decide_on_padding"]

FUSIONS = base.FUSIONS | heads.FUSIONS

"""Apex's older FusedLAMB, which has the same formula as the later one."""

from apex.optimizers.fused_lamb import FusedLAMB

__all__ = ["FusedLAMB"]

"""Apex's optional modules. As in Apex, only ``optimizers`` comes with ``import apex``."""

from apex._absent import explain_missing
from apex.contrib import optimizers

__all__ = ["optimizers"]
__getattr__ = explain_missing(__name__)

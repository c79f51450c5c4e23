"""Where Apex had the optimizer wrapper of its API of 2018."""

from apex.amp.handle import OptimWrapper

__all__ = ["OptimWrapper"]

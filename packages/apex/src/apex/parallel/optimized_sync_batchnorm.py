"""The second module that Apex had its SyncBatchNorm in."""

from apex.parallel.sync_batchnorm import SyncBatchNorm

__all__ = ["SyncBatchNorm"]

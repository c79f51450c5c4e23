"""torch's distributed modules, under Apex's signatures."""

from apex.parallel.distributed import DistributedDataParallel
from apex.parallel.sync_batchnorm import SyncBatchNorm, convert_syncbn_model

__all__ = ["DistributedDataParallel", "SyncBatchNorm", "convert_syncbn_model"]

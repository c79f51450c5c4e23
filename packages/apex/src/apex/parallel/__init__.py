"""torch's distributed modules under Apex's signatures, and LARC."""

from torch.distributed import ReduceOp

from apex._absent import explain_missing
from apex.parallel import LARC, optimized_sync_batchnorm
from apex.parallel.distributed import DistributedDataParallel, Reducer
from apex.parallel.sync_batchnorm import (
    SyncBatchNorm,
    convert_syncbn_model,
    create_syncbn_process_group,
)

__all__ = [
    "LARC",
    "DistributedDataParallel",
    "ReduceOp",
    "Reducer",
    "SyncBatchNorm",
    "convert_syncbn_model",
    "create_syncbn_process_group",
    "optimized_sync_batchnorm",
]
__getattr__ = explain_missing(__name__)

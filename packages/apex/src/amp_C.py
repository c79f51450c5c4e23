"""Apex's ops on lists of tensors, for any device.

Each takes ``(chunk_size, flag, tensor_lists, ...)``. halfstep chooses its own chunks, and the
result does not depend on them. The ops that scale or measure set ``flag`` to 1, and never clear it,
when an input is not finite or a tensor's norm is beyond fp32. No op waits for the device.
"""

from apex.multi_tensor_apply._lamb import (
    multi_tensor_lamb,
    multi_tensor_lamb_mp,
    multi_tensor_lamb_stage1_cuda,
    multi_tensor_lamb_stage2_cuda,
)
from apex.multi_tensor_apply._novograd import multi_tensor_novograd
from apex.multi_tensor_apply._optimizers import (
    multi_tensor_adagrad,
    multi_tensor_adam,
    multi_tensor_adam_capturable,
    multi_tensor_sgd,
)
from apex.multi_tensor_apply._scaling import (
    multi_tensor_axpby,
    multi_tensor_l2norm,
    multi_tensor_l2norm_mp,
    multi_tensor_l2norm_scale,
    multi_tensor_scale,
    multi_tensor_unscale_l2norm,
    update_scale_hysteresis,
)

__all__ = [
    "multi_tensor_adagrad",
    "multi_tensor_adam",
    "multi_tensor_adam_capturable",
    "multi_tensor_adam_capturable_master",
    "multi_tensor_axpby",
    "multi_tensor_l2norm",
    "multi_tensor_l2norm_mp",
    "multi_tensor_l2norm_scale",
    "multi_tensor_lamb",
    "multi_tensor_lamb_mp",
    "multi_tensor_lamb_stage1_cuda",
    "multi_tensor_lamb_stage2_cuda",
    "multi_tensor_novograd",
    "multi_tensor_scale",
    "multi_tensor_sgd",
    "multi_tensor_unscale_l2norm",
    "update_scale_hysteresis",
]

multi_tensor_adam_capturable_master = multi_tensor_adam_capturable

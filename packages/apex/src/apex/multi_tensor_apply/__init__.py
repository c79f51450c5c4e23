"""Calls ``amp_C``'s ops. Its private modules hold the optimizer steps among them."""

from apex.multi_tensor_apply.multi_tensor_apply import MultiTensorApply

__all__ = ["MultiTensorApply", "multi_tensor_applier"]

multi_tensor_applier = MultiTensorApply(65536)

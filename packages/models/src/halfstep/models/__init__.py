"""One call that puts a whole Hugging Face model on the fused ops."""

from halfstep.models._fuse import Report, fuse, report

__all__ = ["Report", "fuse", "report"]

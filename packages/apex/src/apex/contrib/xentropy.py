"""Apex's cross-entropy with label smoothing."""

from torch import Tensor

from halfstep.xentropy import cross_entropy

__all__ = ["SoftmaxCrossEntropyLoss"]


class SoftmaxCrossEntropyLoss:
    """Used through ``apply``, as an autograd Function is."""

    @staticmethod
    def apply(
        logits: Tensor,
        labels: Tensor,
        smoothing: float = 0.0,
        padding_idx: int = 0,
        half_to_float: bool = False,
    ) -> Tensor:
        """Return each row's loss: in fp32, whatever ``half_to_float`` is.

        Rows labelled ``padding_idx`` get 0, so the default drops class 0.
        """
        return cross_entropy(
            logits, labels, ignore_index=padding_idx, reduction="none", label_smoothing=smoothing
        )

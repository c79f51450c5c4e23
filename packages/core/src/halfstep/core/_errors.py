"""The errors that send an op to its PyTorch path."""


class KernelsUnavailableError(RuntimeError):
    """The kernels cannot run; the message says why.

    Raised only before a caller's tensor is written, so the call can be retried on the PyTorch path.
    """


class TransientError(KernelsUnavailableError):
    """A temporary failure, such as running out of memory. The next call tries again."""

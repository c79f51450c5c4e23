"""The errors that send an op to its PyTorch path."""


class KernelsUnavailableError(RuntimeError):
    """Kernels cannot run, for the cause in the message.

    Raised only before a caller's tensor is written, so the work can be done again elsewhere.
    """


class PassingFailureError(KernelsUnavailableError):
    """A cause that may be gone at the next call, such as full memory. It is never remembered."""

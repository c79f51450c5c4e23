"""The functions of Apex's layer norm extension, for tensors on any device."""

from typing import cast

from torch import Tensor

from apex.normalization import _passes
from apex.normalization._passes import Norm
from halfstep.normalization.op import Shape


def forward(input: Tensor, normalized_shape: Shape, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """Return the output, and each row's mean and reciprocal standard deviation."""
    return _passes.forward(input, Norm(normalized_shape, None, None, eps))


def forward_affine(
    input: Tensor, normalized_shape: Shape, weight: Tensor, bias: Tensor, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the output, and each row's mean and reciprocal standard deviation."""
    return _passes.forward(input, Norm(normalized_shape, weight, bias, eps))


def forward_affine_mixed_dtypes(
    input: Tensor, normalized_shape: Shape, weight: Tensor, bias: Tensor, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """As :func:`forward_affine`, with the output in the weight's dtype."""
    return _passes.forward(input, Norm(normalized_shape, weight, bias, eps, is_mixed=True))


def backward(
    dout: Tensor,
    mean: Tensor | None,
    invvar: Tensor,
    input: Tensor,
    normalized_shape: Shape,
    eps: float,
    memory_efficient: bool = False,
) -> Tensor:
    """Return the input's gradient. With ``memory_efficient``, ``input`` is forward's output."""
    norm = Norm(normalized_shape, None, None, eps)
    return _passes.backward(dout, mean, invvar, input, norm, memory_efficient)[0]


def backward_affine(
    dout: Tensor,
    mean: Tensor | None,
    invvar: Tensor,
    input: Tensor,
    normalized_shape: Shape,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    memory_efficient: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """As :func:`backward`, and the gradients of weight and bias too."""
    norm = Norm(normalized_shape, weight, bias, eps)
    grads = _passes.backward(dout, mean, invvar, input, norm, memory_efficient)
    return cast(tuple[Tensor, Tensor, Tensor], grads)


def rms_forward(input: Tensor, normalized_shape: Shape, eps: float) -> tuple[Tensor, Tensor]:
    """Return the output, and each row's reciprocal root mean square."""
    return _passes.forward(input, Norm(normalized_shape, None, None, eps, centered=False))[::2]


def rms_forward_affine(
    input: Tensor, normalized_shape: Shape, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """Return the output, and each row's reciprocal root mean square."""
    return _passes.forward(input, Norm(normalized_shape, weight, None, eps, centered=False))[::2]


def rms_forward_affine_mixed_dtypes(
    input: Tensor, normalized_shape: Shape, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """As :func:`rms_forward_affine`, with the output in the weight's dtype."""
    norm = Norm(normalized_shape, weight, None, eps, centered=False, is_mixed=True)
    return _passes.forward(input, norm)[::2]


def rms_backward(
    dout: Tensor,
    invvar: Tensor,
    input: Tensor,
    normalized_shape: Shape,
    eps: float,
    memory_efficient: bool = False,
) -> Tensor:
    """Return the input's gradient. With ``memory_efficient``, ``input`` is forward's output."""
    norm = Norm(normalized_shape, None, None, eps, centered=False)
    return _passes.backward(dout, None, invvar, input, norm, memory_efficient)[0]


def rms_backward_affine(
    dout: Tensor,
    invvar: Tensor,
    input: Tensor,
    normalized_shape: Shape,
    weight: Tensor,
    eps: float,
    memory_efficient: bool = False,
) -> tuple[Tensor, Tensor]:
    """As :func:`rms_backward`, and the weight's gradient too."""
    norm = Norm(normalized_shape, weight, None, eps, centered=False)
    grads = _passes.backward(dout, None, invvar, input, norm, memory_efficient)
    return cast(tuple[Tensor, Tensor], grads[:2])

"""A language model's loss, straight from its last hidden states, when its layers are not fused.

transformers' own forward still runs, but with no labels, and with a head that defers its logits.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halfstep.core.cpu.half_matmul import has_matrix_hardware
from halfstep.core.cuda import is_capturing
from halfstep.core.cuda.alignment import aligned_classes
from halfstep.core.tensors import ORDINARY_TYPES
from halfstep.models.huggingface.arguments import Arguments
from halfstep.models.huggingface.fusion import Call, can_defer
from halfstep.models.huggingface.guards import has_hooks
from halfstep.models.huggingface.losses import per_item
from halfstep.models.layers.deferred import deferred, through_logits
from halfstep.models.layers.plan import IGNORED
from halfstep.models.layers.refusal import CannotFuse
from halfstep.models.ops.linear import linear
from halfstep.models.ops.product import product_dtype
from halfstep.xentropy import cross_entropy, linear_cross_entropy

# A head of up to this many weights is too small for the choice between the two losses to matter.
_SMALL_HEAD = 1 << 20


class _Request(NamedTuple):
    """A call with labels, split into the forward's arguments and the loss's."""

    arguments: dict[str, Any]  # for transformers' forward, without the labels
    targets: Tensor  # one for each row of the logits
    ignore_index: int = IGNORED
    items: Tensor | int | None = None  # the sum of the losses is divided by this. None for a mean


def causal_targets(arguments: Arguments, labels: Tensor) -> Tensor:
    """What each position predicts, as transformers' loss has it."""
    if (targets := arguments.get("shift_labels")) is not None:
        return targets  # type: ignore[no-any-return]
    return F.pad(labels[..., 1:], (0, 1), value=arguments.get("ignore_index", IGNORED))


def loss_of_causal_lm(module: Any, call: Call) -> Callable[[], Any]:
    """What computes the call's output. The head and the loss must have been checked."""
    arguments, labels = split_labels(call)
    _check_gain(module)
    options = arguments.get("ignore_index", IGNORED), arguments.get("num_items_in_batch")
    request = _Request(arguments, causal_targets(arguments, labels), *options)
    return functools.partial(_forward_with_loss, call.forward, module, request)


def loss_of_seq2seq(module: Any, call: Call, shift: Callable[..., Any]) -> Callable[[], Any]:
    """The same for T5, whose labels feed its decoder."""
    arguments, labels = split_labels(call)
    _check_gain(module)
    if all(arguments.get(f"decoder_{name}") is None for name in ("input_ids", "inputs_embeds")):
        arguments["decoder_input_ids"] = shift(module, labels)
    return functools.partial(_forward_with_loss, call.forward, module, _Request(arguments, labels))


def check_head(module: Any, head: Any, name: str = "lm_head") -> nn.Linear:
    """The model's head, if its call can be left out."""
    if type(head) is not nn.Linear or has_hooks(head):
        raise CannotFuse(
            f"{name} is not a plain nn.Linear, or has a hook or a precision of its own"
        )
    weights = [each for each in (head.weight, head.bias) if each is not None]
    if any(type(each) not in ORDINARY_TYPES for each in weights):
        raise CannotFuse(f"the weights of {name} are not ordinary tensors")
    if vars(module).get("model_parallel"):  # transformers 4 then moves the head during forward
        raise CannotFuse("the model is spread over several devices")
    return head


def split_labels(call: Call) -> tuple[dict[str, Any], Tensor]:
    """The other arguments, and the labels."""
    # To transformers, an option that is None is not always one that was left out.
    arguments = call.kwargs | call.arguments
    labels = arguments.pop("labels", None)
    if type(labels) is not Tensor or labels.dtype != torch.int64 or not labels.numel():
        raise CannotFuse("the labels are not class indices")
    return arguments, labels


def _check_gain(module: Any) -> None:
    is_training = module.training and torch.is_grad_enabled()
    if not (is_training or _is_misaligned(module.lm_head.weight)):
        raise CannotFuse("the logits will be read")


def _forward_with_loss(forward: Callable[..., Any], model: Any, request: _Request) -> Any:
    head, losses, may_defer = model.lm_head, [], can_defer(model) and torch.is_grad_enabled()

    def head_and_loss(hidden: Tensor) -> Tensor:
        logits, loss = _logits_and_loss(head, hidden, request, may_defer)
        losses.append(loss)
        return logits

    # The model itself never changes, so another thread or an exception cannot find it altered.
    shallow_copy = object.__new__(type(model))
    vars(shallow_copy).update(vars(model), lm_head=head_and_loss)
    output = forward(shallow_copy, **request.arguments)
    (loss,) = losses
    return (loss, *output) if isinstance(output, tuple) else type(output)(loss=loss, **output)


def _logits_and_loss(
    head: nn.Linear, hidden: Tensor, request: _Request, may_defer: bool
) -> tuple[Tensor, Tensor]:
    rows, targets = hidden.flatten(0, -2), request.targets.flatten().to(hidden.device)
    if len(rows) != len(targets):
        raise ValueError(f"there are {len(targets)} labels for {len(rows)} rows of logits")
    reduction = "mean" if request.items is None else "sum"
    options: dict[str, Any] = {"ignore_index": request.ignore_index, "reduction": reduction}
    weights = [head.weight] if head.bias is None else [head.weight, head.bias]

    def from_logits(logits: Tensor) -> tuple[Tensor, Tensor]:
        return cross_entropy(logits.flatten(0, -2), targets, **options), logits

    if may_defer and _saves_by_skipping_logits(rows, head.weight):
        loss = linear_cross_entropy(rows, head.weight, targets, linear_bias=head.bias, **options)
        shape = *hidden.shape[:-1], len(head.weight)
        logits = deferred(_logits, [hidden], weights, shape, product_dtype(rows))
        loss = through_logits(loss, logits, lambda *t: from_logits(_logits(*t)), hidden, *weights)
    else:
        loss, logits = from_logits(
            _logits(hidden, *weights) if _is_misaligned(head.weight) else head(hidden)
        )
    return logits, loss if request.items is None else per_item(loss, request.items)


def _logits(hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return linear(hidden.flatten(0, -2), weight, bias).view(*hidden.shape[:-1], -1)


def _is_misaligned(weight: Tensor) -> bool:
    """Whether ``linear`` may pad this vocabulary, which torch would multiply slowly."""
    return aligned_classes(len(weight), product_dtype(weight), weight.device) != len(weight)


def _saves_by_skipping_logits(rows: Tensor, weight: Tensor) -> bool:
    if type(rows) is not Tensor or rows.device.type not in ("cpu", "cuda"):
        return False
    if rows.is_cuda and is_capturing(rows.device):  # a graph's replay runs no Python
        return False
    if (dtype := product_dtype(rows)) != product_dtype(weight):  # let torch raise its error
        return False
    if weight.numel() <= _SMALL_HEAD:
        return True
    # On a CPU linear cross-entropy multiplies fp16 in fp32, which would leave that hardware idle.
    if rows.is_cpu and dtype == torch.float16 and has_matrix_hardware(dtype):
        return False
    # It holds an fp32 gradient and a copy of the weight, which outweigh the logits of fewer rows.
    return len(rows) >= weight.shape[1]

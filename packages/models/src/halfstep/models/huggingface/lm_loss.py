"""A language model's loss, straight from its last hidden states.

transformers' own forward still runs, but with no labels, and with a head that defers its logits.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halfstep.core.cpu.half_matmul import has_matrix_hardware
from halfstep.core.cuda import is_capturing
from halfstep.core.cuda.alignment import aligned_classes
from halfstep.core.tensors import ORDINARY_TYPES
from halfstep.models.huggingface.fusion import Call, Fusion, can_defer
from halfstep.models.huggingface.guards import has_hooks
from halfstep.models.huggingface.losses import CAUSAL, check_loss, loss_functions, per_item
from halfstep.models.huggingface.trial_calls import text_model_calls
from halfstep.models.layers.deferred import deferred, through_logits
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
    ignore_index: int = -100
    items: Tensor | int | None = None  # the sum of the losses is divided by this. None for a mean


class CausalLm(Fusion[None]):
    """A model whose ``lm_head`` and loss are fused in training, or for a misaligned vocabulary.

    Its loss is ``loss_function``, and each row predicts the next.
    """

    gain = "linear cross-entropy"

    def read(self, module: Any) -> None:
        check_loss(module, CAUSAL, len(check_head(module, "lm_head").weight))

    def watched(self, module: Any) -> list[Any]:
        return [child for name, child in module.named_children() if name == "lm_head"]

    def outside(self, module: Any) -> list[Any]:
        return loss_functions(module)

    def prepare(self, module: Any, call: Call) -> Callable[[], Any]:
        arguments, labels = _split(call)
        self.recall(module)
        _check_gain(module)
        ignore_index, targets = arguments.get("ignore_index", -100), arguments.get("shift_labels")
        if targets is None:
            targets = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
        request = _Request(arguments, targets, ignore_index, arguments.get("num_items_in_batch"))
        return functools.partial(_forward_with_loss, call.forward, module, request)

    def trial_inputs(self, module: Any) -> Iterator[dict[str, Any]]:
        return text_model_calls(module)


def loss_of_seq2seq(module: Any, call: Call, shift: Callable[..., Any]) -> Callable[[], Any]:
    """The same for T5, whose labels feed its decoder. Its head must have been checked."""
    arguments, labels = _split(call)
    _check_gain(module)
    if all(arguments.get(f"decoder_{name}") is None for name in ("input_ids", "inputs_embeds")):
        arguments["decoder_input_ids"] = shift(module, labels)
    return functools.partial(_forward_with_loss, call.forward, module, _Request(arguments, labels))


def check_head(module: Any, name: str) -> nn.Linear:
    """The model's head of this name, if its call can be left out."""
    head = getattr(module, name)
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


def _split(call: Call) -> tuple[dict[str, Any], Tensor]:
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

"""Notices that a model's parameters are no longer those that its optimizer trains."""

from collections import Counter

from torch import Tensor
from torch.optim import Optimizer

from halfstep.amp.weights.cast_model import CastModel
from halfstep.amp.weights.masters import params_of, weights_of
from halfstep.amp.weights.owners import owners

_HINT = "Call mp.release(), then build a new optimizer and a new MixedPrecision"


def check_same_parameters(cast: CastModel, optimizer: Optimizer) -> None:
    names: dict[Tensor, str] = {param: name for name, param in cast.model.named_parameters()}
    params = weights_of(optimizer)
    for param, stepped in zip(params, params_of(optimizer), strict=True):
        old = cast.shapes.get(param)
        if old is None or old == param.shape:
            continue
        kept = [stepped, *optimizer.state.get(stepped, {}).values()]
        if any(isinstance(tensor, Tensor) and tensor.shape == old for tensor in kept):
            raise RuntimeError(
                f"{names.get(param)!r} was resized from {tuple(old)} to {tuple(param.shape)} "
                f"after MixedPrecision, as by resize_token_embeddings. {_HINT}"
            )

    # An optimizer may hold tensors from outside the model, and leave some of the model's alone.
    gone = [param for param in params if param.requires_grad and param not in names]
    if not gone:
        return
    trained = {*params, *(param for each in list(owners) for param in each.engine.masters.params())}
    untrained = [param for param in names if param.requires_grad and param not in trained]
    new = [param for param in untrained if param not in cast.given]
    if new and any(param in cast.given for param in gone):
        raise RuntimeError(
            f"{names[new[0]]!r} has replaced a parameter that the optimizer still holds, so it "
            "would not train. load_state_dict(assign=True), resize_token_embeddings and changes "
            f"of parametrization do that. {_HINT}"
        )
    ignored = [param for param in untrained if param.grad is not None]
    are_copies = all(param.grad is None for param in gone) and _shapes(ignored) <= _shapes(gone)
    if ignored and are_copies:
        raise RuntimeError(
            f"{names[ignored[0]]!r} would not train: the optimizer holds copies of the model's "
            f"parameters, as after pickling the two apart. {_HINT}"
        )


def _shapes(params: list[Tensor]) -> Counter[tuple[int, ...]]:
    return Counter(tuple(param.shape) for param in params)

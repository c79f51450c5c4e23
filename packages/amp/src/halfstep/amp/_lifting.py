"""Shows a cast model as an ordinary fp32 one, and then puts back exactly what it had."""

import torch
from torch import nn

from halfstep.amp._distributed import has_process_group
from halfstep.amp._wrap import precision_of, set_precision, unwrap
from halfstep.amp.masters import ByParam, set_gradient
from halfstep.core.tensors import HALF_DTYPES


class Lifted:
    """Gives each 16-bit weight the values in ``wide``, and unwraps each forward."""

    def __init__(self, model: nn.Module, wide: ByParam, is_read_only: bool) -> None:
        self._model, self.is_read_only = model, is_read_only
        self._parameters = set(model.parameters())
        self._precisions = {m: p for m in model.modules() if (p := precision_of(m))}
        # The very memory is put back, because a CUDA graph may hold its address.
        self._set_aside = {param: (param.data, param.grad) for param in wide}
        self._stand_ins: ByParam = {}
        for param, values in wide.items():
            if param.requires_grad and has_process_group():
                # Changing this one's dtype, even briefly, would detach DDP's hooks for good.
                self._stand_ins[param] = nn.Parameter(values)
            else:
                param.grad = None
                param.data = values
        _replace_parameters(model, self._stand_ins)
        for module in model.modules():
            unwrap(module)

    @torch.no_grad()
    def round_again(self) -> ByParam:
        """Returns the exact values that the weights have now, unless they were only read."""
        _replace_parameters(self._model, {new: old for old, new in self._stand_ins.items()})
        exact = {}
        for param, (rounded, grad) in self._set_aside.items():
            shown = self._stand_ins.get(param, param)
            if not self.is_read_only:
                param.requires_grad_(shown.requires_grad)
                if shown.shape == rounded.shape and shown.device == rounded.device:
                    rounded.copy_(shown)
                else:
                    rounded, grad = shown.data.to(rounded.dtype), None
                if shown.dtype not in HALF_DTYPES:
                    exact[param] = shown.data
            param.grad = None
            param.data = rounded
            set_gradient(param, grad)
        return exact

    def has_new_parameters(self) -> bool:
        return not self._parameters.issuperset(self._model.parameters())

    def wrap_again(self) -> None:
        for module, precision in self._precisions.items():
            set_precision(module, precision)


def _replace_parameters(model: nn.Module, new: ByParam) -> None:
    for module in model.modules() if new else ():
        for name, param in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if param in new:
                setattr(module, name, new[param])

"""Shows a 16-bit model as an ordinary fp32 one, and then puts back exactly what it had."""

from typing import Literal

import torch
from torch import nn

from halfstep.amp.forward.wrap import precision_of, set_precision, unwrap
from halfstep.amp.forward.wrapping_order import has_process_group
from halfstep.amp.weights.masters import ByParam
from halfstep.amp.weights.wide_gradients import set_gradient
from halfstep.core.overlap import overlapping
from halfstep.core.tensors import HALF_DTYPES

Purpose = Literal["edit", "read", "save"]


class Fp32View:
    """Gives each 16-bit weight the values in ``wide``, and unwraps each forward."""

    def __init__(self, model: nn.Module, wide: ByParam, purpose: Purpose) -> None:
        self._model, self.purpose = model, purpose
        self._parameters = set(model.parameters())
        self._precisions = {m: p for m in model.modules() if (p := precision_of(m))}
        # The very memory is put back, because a CUDA graph may hold its address.
        self._set_aside = {param: (param.data, param.grad) for param in wide}
        self.stand_ins: ByParam = {}
        if has_process_group():
            # Changing a parameter's dtype, even briefly, would detach DDP's hooks for good.
            self.stand_ins = {p: nn.Parameter(v, p.requires_grad) for p, v in wide.items()}
        else:
            for param, values in wide.items():
                param.grad = None
                param.data = values
        # A parameter that has a stand-in can still be edited, through an optimizer's groups.
        self._unedited = {p: p.detach().clone() for p in self.stand_ins if purpose == "edit"}
        self._ties = self._shown_ties()
        _replace_parameters(model, self.stand_ins)
        for module in model.modules():
            unwrap(module)

    @torch.no_grad()
    def round_again(self) -> ByParam:
        """Returns the exact values that the weights have now, if they may have been edited."""
        _replace_parameters(self._model, {new: old for old, new in self.stand_ins.items()})
        exact = {}
        for param, (rounded, grad) in self._set_aside.items():
            shown = self.stand_ins.get(param, param)
            if self.purpose == "edit":
                param.requires_grad_(shown.requires_grad)
                if shown.shape != rounded.shape or shown.device != rounded.device:
                    rounded, grad = shown.data.to(rounded.dtype), None
                else:
                    if param in self._unedited:
                        shown.copy_(torch.where(param == self._unedited[param], shown, param))
                    rounded.copy_(shown)
                if shown.dtype not in HALF_DTYPES:
                    exact[param] = shown.data
            param.grad = None
            param.data = rounded
            with torch.DisableTorchFunctionSubclass():  # a scaled gradient stays so
                set_gradient(param, grad)
        return exact

    def has_new_ties(self) -> bool:
        """Ask before ``round_again``, which gives each weight its own memory back."""
        return not set(self._shown_ties()) <= set(self._ties)

    def _shown_ties(self) -> list[tuple[int, ...]]:
        shown = [self.stand_ins.get(param, param) for param in self._set_aside]
        return list(map(tuple, overlapping(shown))) if self.purpose == "edit" else []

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

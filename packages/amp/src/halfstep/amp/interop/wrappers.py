"""Notices a DistributedDataParallel or an AveragedModel as it is built around a cast model.

Neither leaves a mark on the model, so this takes torch's hook for new submodules. The first cast
installs the hook, and releasing the last model removes it.
"""

import weakref

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel
from torch.utils.hooks import RemovableHandle

from halfstep.amp.interop.averaging import note_average
from halfstep.amp.interop.ddp import note_ddp

__all__ = ["watch_for_wrappers"]

_models: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()
_hooks: list[RemovableHandle] = []


def watch_for_wrappers(model: nn.Module) -> None:
    if not _hooks:
        _hooks.append(nn.modules.module.register_module_module_registration_hook(_note_child))
    _models.add(model)


def stop_watching_for_wrappers(model: nn.Module) -> None:
    _models.discard(model)
    if _hooks and not _models:
        _hooks.pop().remove()


def _note_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if child is not None and isinstance(parent, DistributedDataParallel):
        note_ddp(parent, child)
    elif child is not None and isinstance(parent, AveragedModel):
        note_average(parent, child)

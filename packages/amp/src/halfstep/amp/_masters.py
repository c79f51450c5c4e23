"""fp32 master weights for an optimizer's 16-bit parameters, and the step that uses them."""

import abc
from collections.abc import Callable, Iterable, Mapping
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from halfstep.amp._refresh import refresh
from halfstep.amp._scaler import params_of, step_unless
from halfstep.core.overlap import overlapping
from halfstep.core.step_protocol import FusedOptimizer, Handover, is_fused
from halfstep.core.tensors import HALF_DTYPES, local_shard, memory_order, moved


def check_swappable(optimizer: Optimizer, lasting: bool = True) -> None:
    """Masters go into ``param_groups``, so those must be the groups that are stepped."""
    for inner in vars(optimizer).values():
        if isinstance(inner, Optimizer) and inner.param_groups is not optimizer.param_groups:
            raise TypeError(
                f"{type(optimizer).__name__} steps an inner optimizer with its own parameter "
                'groups, which fp32 masters cannot enter; use opt_level="O1"'
            )
    if not is_fused(optimizer):
        # Lasting masters of fp32 parameters are those very values, and so share their memory.
        params = params_of(optimizer)
        _check_unshared([param for param in params if param.dtype in HALF_DTYPES or not lasting])


def _check_unshared(params: list[Tensor]) -> None:
    """Each would get a master of its own, and the last to be copied back would undo the others."""
    dense = [
        param
        for param in dict.fromkeys(params)
        if param.requires_grad and not is_lazy(param) and not param.is_sparse
        if param.permute(memory_order(param)).is_contiguous()  # interleaved views share no element
    ]
    for indices in overlapping(dense):
        shapes = " and ".join(str(tuple(dense[index].shape)) for index in indices[:2])
        raise ValueError(
            f"two parameters, of shapes {shapes}, share memory; tie weights by using one "
            "Parameter for both, as in b.weight = a.weight, or use halfstep's FusedAdam"
        )


def attach_masters(
    optimizer: Optimizer, lasting: bool, cast_model: Callable[[], Mapping[Tensor, Tensor]]
) -> "Masters":
    """Cast the model and set up masters. ``cast_model`` returns the values that it replaced."""
    earlier = _earlier_masters(optimizer)
    unrounded = cast_model()
    for param, master in earlier.items():
        param.data.copy_(master)  # it may have room for more digits now
    kind = FusedMasters if is_fused(optimizer) else SwappedMasters
    return kind(optimizer, lasting, {**unrounded, **earlier})


@torch.no_grad()
def _earlier_masters(optimizer: Optimizer) -> dict[Tensor, Tensor]:
    """The masters that an optimizer brings along, as when a run changes its dtype, up to date."""
    if is_fused(optimizer):
        stored = {p: state["master"] for p, state in optimizer.state.items() if "master" in state}
    else:
        swapped = _swapped_into(optimizer)
        stored = swapped._masters if swapped and swapped.lasting else {}
    masters = {p: m.detach().to(p.device) for p, m in stored.items() if not m.is_meta}
    refresh(masters)
    return masters


def _swapped_into(optimizer: Optimizer) -> "SwappedMasters | None":
    owner = getattr(optimizer.zero_grad, "__self__", None)
    return owner if isinstance(owner, SwappedMasters) else None


class Masters(abc.ABC):
    """Pairs each parameter with the tensor, at least fp32, that takes its unscaled gradient.

    That is the parameter itself, unless it has 16 bits. Masters that are not ``lasting`` are
    made for one step only, and so remember nothing that the parameter does not.
    """

    def __init__(self, optimizer: Optimizer, lasting: bool) -> None:
        self.optimizer = optimizer
        self.lasting = lasting
        self._with_grad: dict[Tensor, Tensor] = {}  # masters that hold a gradient, by parameter

    @abc.abstractmethod
    def params(self) -> list[Tensor]:
        """The model's parameters, in the optimizer's order. Notices groups that were added."""

    @abc.abstractmethod
    def stored(self, param: Tensor) -> Tensor | None:
        """The lasting master of a parameter, if it has one. It may be stale."""

    @abc.abstractmethod
    def master(self, param: Tensor) -> Tensor:
        """A parameter's master, which may be stale; or the parameter, if it needs none."""

    @abc.abstractmethod
    def step(
        self, gradients: Mapping[Tensor, Tensor], divisor: Tensor | None, skip: Tensor
    ) -> None:
        """Update the parameters and masters by ``gradients / divisor``, unless ``skip``."""

    def current(self, params: Iterable[Tensor]) -> dict[Tensor, Tensor]:
        """``master`` of each parameter, brought up to date."""
        masters = {param: self.master(param) for param in params}
        if self.lasting:
            refresh({param: master for param, master in masters.items() if master is not param})
        return masters

    def unscaled_gradients(self, params: list[Tensor]) -> dict[Tensor, Tensor]:
        """The gradients of ``make_targets``, as they are now. One may be dropped on either side."""
        for param, master in self._with_grad.items():
            if param.grad is None or master.grad is None:
                param.grad = master.grad = None
        grads = {param: self._with_grad.get(param, param).grad for param in params}
        return {param: grad for param, grad in grads.items() if grad is not None}

    def make_targets(self, gradients: dict[Tensor, Tensor]) -> dict[Tensor, Tensor]:
        """Give each master a gradient to unscale into. Sparse ``gradients`` become their target."""
        targets = dict(gradients)
        for param, grad in gradients.items():
            master = self.master(param)
            if master is param:
                continue
            if grad.is_sparse:
                gradients[param] = master.grad = grad.to(master.dtype, copy=True).coalesce()
            else:
                master.grad = torch.empty_like(master, requires_grad=False)
            targets[param] = master.grad
            self._with_grad[param] = master
        return targets

    def finish_step(self) -> None:
        """Free the masters' gradients, and the masters that do not last."""
        for master in self._with_grad.values():
            master.grad = None
        self._with_grad = {}


class FusedMasters(Masters):
    """For an optimizer that keeps masters in its own state."""

    def __init__(
        self, optimizer: Optimizer, lasting: bool, unrounded: Mapping[Tensor, Tensor]
    ) -> None:
        super().__init__(optimizer, lasting)
        self._stand_ins: dict[Tensor, Tensor] = {}
        cast(FusedOptimizer, optimizer)._keep_masters(lasting, unrounded)

    def params(self) -> list[Tensor]:
        return params_of(self.optimizer)

    def stored(self, param: Tensor) -> Tensor | None:
        if not (param.requires_grad or param in self.optimizer.state):
            return None
        return cast(FusedOptimizer, self.optimizer)._master_of(param)

    @torch.no_grad()
    def master(self, param: Tensor) -> Tensor:
        if param.dtype not in HALF_DTYPES:
            return param
        master = self.stored(param)
        if master is not None:
            return master
        if param not in self._stand_ins:
            self._stand_ins[param] = param.float()
        return self._stand_ins[param]

    def step(
        self, gradients: Mapping[Tensor, Tensor], divisor: Tensor | None, skip: Tensor
    ) -> None:
        step_unless(self.optimizer, Handover(divisor, skip, gradients))

    def finish_step(self) -> None:
        super().finish_step()
        self._stand_ins = {}


class SwappedMasters(Masters):
    """For any other optimizer: masters take the parameters' places in its groups."""

    def __init__(
        self, optimizer: Optimizer, lasting: bool, unrounded: Mapping[Tensor, Tensor]
    ) -> None:
        super().__init__(optimizer, lasting)
        if earlier := _swapped_into(optimizer):
            earlier._swap_back()
        self._masters: dict[Tensor, Tensor] = {}  # by parameter
        self._params: dict[Tensor, Tensor] = {}  # by master
        self.adopt(unrounded=unrounded)
        self.finish_step()
        optimizer.zero_grad = self._zero_grad  # type: ignore[method-assign]

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self.optimizer.zero_grad = self._zero_grad  # type: ignore[method-assign]

    def params(self) -> list[Tensor]:
        self.adopt()
        return [self._params.get(tensor, tensor) for tensor in params_of(self.optimizer)]

    def stored(self, param: Tensor) -> Tensor | None:
        return self._masters.get(param) if self.lasting else None

    def adopt(
        self, frozen: Iterable[Tensor] = (), unrounded: Mapping[Tensor, Tensor] | None = None
    ) -> None:
        """Swap in a master for each 16-bit parameter that trains, and for these ``frozen`` ones."""
        wanted = set(frozen)
        for group in self.optimizer.param_groups:
            tensors, new = group["params"], set()
            for index, param in enumerate(tensors):
                if param.dtype not in HALF_DTYPES:
                    continue
                if param in self._masters and param not in new:
                    raise ValueError("some parameters appear in more than one parameter group")
                if param not in new and (param.requires_grad or param in wanted):
                    self._create(param, (unrounded or {}).get(param, param))
                    new.add(param)
                if param in new:
                    tensors[index] = self._masters[param]

    def _create(self, param: Tensor, values: Tensor) -> None:
        master = values.detach().float().requires_grad_()
        self._masters[param], self._params[master] = master, param
        if param in self.optimizer.state:
            self.optimizer.state[master] = {
                key: value.float() if getattr(value, "dtype", None) in HALF_DTYPES else value
                for key, value in self.optimizer.state.pop(param).items()
            }

    def _swap_back(self) -> None:
        for group in self.optimizer.param_groups:
            group["params"][:] = [self._params.get(tensor, tensor) for tensor in group["params"]]
        for master, param in self._params.items():
            if master in self.optimizer.state:
                self.optimizer.state[param] = self.optimizer.state.pop(master)

    @torch.no_grad()
    def master(self, param: Tensor) -> Tensor:
        master = self._masters.get(param)
        if master is None:
            return param
        if not self.lasting:
            master.data = param.float()
        elif master.device != param.device:
            master.data = master.to(param.device)
        return master

    def step(
        self, gradients: Mapping[Tensor, Tensor], divisor: Tensor | None, skip: Tensor
    ) -> None:
        if self.lasting:
            refresh(self._with_grad)
        skipped = bool(skip)
        if divisor is not None and not skipped:
            by_device: dict[torch.device, list[Tensor]] = {}
            for grad in map(local_shard, gradients.values()):
                by_device.setdefault(grad.device, []).append(grad)
            for device, grads in by_device.items():
                torch._foreach_div_(grads, moved(divisor, device))
        step_unless(self.optimizer, Handover(None, skip, {}))
        if self._with_grad and not skipped:
            with torch.no_grad():
                torch._foreach_copy_(list(self._with_grad), list(self._with_grad.values()))

    def finish_step(self) -> None:
        super().finish_step()
        if not self.lasting:
            for master in self._params:
                master.data = master.new_zeros(()).expand(master.shape)

    def _zero_grad(self, set_to_none: bool = True) -> None:
        """Stands in for the optimizer's method, which no longer sees the model's gradients."""
        type(self.optimizer).zero_grad(self.optimizer, set_to_none)
        for param in self._masters:
            if set_to_none:
                param.grad = None
            elif param.grad is not None:
                param.grad.detach().zero_()

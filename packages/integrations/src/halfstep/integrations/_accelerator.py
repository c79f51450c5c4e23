"""Routes backward, clipping and the step of Trainer's Accelerator through halfstep.

Trainer's loop differs between versions and subclasses, but all of them call these methods.
"""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor, nn
from torch.optim import Optimizer

from halfstep.amp.hosted import HostedRun
from halfstep.core.optimizer_state.step_protocol import is_fused


@dataclasses.dataclass
class Training:
    """The state of one call of ``train``."""

    run: HostedRun
    optimizer: Optimizer
    # Whether a user's code sees the gradients. If not, the step unscales and clips in its own pass.
    shows_gradients: bool
    max_norm: float | None = None  # for the coming step
    skipped: Tensor | bool = False
    has_stepped: bool = False  # on the gradients that are there now

    def drop_stepped_gradients(self) -> None:
        """Clear gradients after a step. Trainer clears the model's, but not those of masters."""
        if self.has_stepped:
            self.optimizer.zero_grad()
            self.has_stepped = False


class HostingAccelerator(Accelerator):  # type: ignore[misc]
    training: Training | None = None

    @classmethod
    def take_over(cls, accelerator: Accelerator) -> None:
        """Change an Accelerator's class: Trainer builds it, from arguments that vary by version."""
        accelerator.__class__ = cls
        accelerator.native_amp, accelerator.scaler = False, None

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: Any = None) -> Optimizer:
        if self.training is None or plain_optimizer(optimizer) is not self.training.optimizer:
            return super().prepare_optimizer(optimizer, device_placement)  # type: ignore[no-any-return]
        # Its state is on the device already, and placing it would copy all of it.
        prepared = super().prepare_optimizer(optimizer, device_placement=False)
        prepared.__class__, prepared.host = _HostedOptimizer, self
        return prepared  # type: ignore[no-any-return]

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        if self.training is None:
            super().backward(loss, **kwargs)
            return
        with self.training.run.backward(loss) as scaled:
            super().backward(scaled, **kwargs)

    def unscale_gradients(self, optimizer: Any = None) -> None:
        if (training := self.training) is not None:
            unscaled = training.run.unscale(training.optimizer)
            if training.max_norm is not None:  # it can no longer wait for the step
                nn.utils.clip_grad_norm_(unscaled, training.max_norm)
                training.max_norm = None

    def clip_grad_norm_(
        self, parameters: Iterable[Tensor] | Tensor, max_norm: float, norm_type: float = 2
    ) -> Any:
        if (training := self.training) is None:
            return super().clip_grad_norm_(parameters, max_norm, norm_type)
        run, optimizer = training.run, training.optimizer
        params = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        is_usual = norm_type == 2 and training.max_norm is None and not training.shows_gradients
        if is_usual and run.can_clip_in_step(optimizer, params):
            training.max_norm = max_norm if max_norm < math.inf else None  # inf asks for the norm
            return run.grad_norm(optimizer)
        self.unscale_gradients()
        return nn.utils.clip_grad_norm_(params, max_norm, norm_type)


class _HostedOptimizer(AcceleratedOptimizer):  # type: ignore[misc]
    host: HostingAccelerator

    def step(self, closure: Any = None) -> None:
        if (training := self.host.training) is None:
            super().step(closure)
        elif closure is not None:
            raise ValueError("a closure would recompute the gradients after they were checked")
        elif self.gradient_state.sync_gradients:
            if training.shows_gradients or not is_fused(self.optimizer):
                self.host.unscale_gradients()
            max_norm, training.max_norm = training.max_norm, None
            # As after torch's step, the gradients stay: AdafactorSchedule looks for them.
            training.skipped = training.run.step(self.optimizer, max_norm, keep_grads=True)
            training.has_stepped = True

    @property
    def step_was_skipped(self) -> bool:
        return self.host.training is not None and bool(self.host.training.skipped)


def plain_optimizer(optimizer: Optimizer) -> Optimizer:
    return optimizer.optimizer if isinstance(optimizer, AcceleratedOptimizer) else optimizer

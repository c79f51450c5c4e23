"""MixedPrecision, the front for a training loop of the user's own."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from halfstep.amp.forward.policy import Policy
from halfstep.amp.interop.wrappers import stop_watching_for_wrappers
from halfstep.amp.scaler import LossScaler, make_scaler
from halfstep.amp.step.loss_scale import multiplied
from halfstep.amp.step.stepper import Options, Stepper, StepResult
from halfstep.core.checks import check_number
from halfstep.core.torch_private import uncompiled


class MixedPrecision:
    """Trains a model in mixed precision: wraps it in place, scales the loss, and takes the step.

    ======  ============================================================
    O0      fp32
    O1      torch's autocast over fp32 weights
    O2      16-bit weights, with fp32 masters that the optimizer updates
    O3      16-bit weights with no masters
    ======  ============================================================

    Args:
        optimizer: any torch optimizer that needs no closure. With FusedAdam, a step is two passes
            over memory and never waits for the device.
        dtype: ``torch.float16`` or ``torch.bfloat16``.
        loss_scale: a number, a LossScaler, or "dynamic", which is a default LossScaler for fp16
            and 1 where there is fp32's range anyway. Overflowing steps are always skipped.
        max_grad_norm: clip the gradients to this global L2 norm.
        cast_inputs: at O2 and O3, cast floating inputs other than ``labels`` to ``dtype``.
        keep_fp32: names of submodules, with ``*`` as a wildcard, that keep fp32 weights and
            compute in fp32.
        exact_frozen: at O2 and O3, keep the unrounded values of weights that do not train, in
            host memory, so that ``fp32_model`` and ``release`` can give them back.

    Example::

        mp = MixedPrecision(model, FusedAdam(model.parameters()), max_grad_norm=1.0)
        for batch in batches:
            mp.backward(model(**batch).loss)
            mp.step()
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        opt_level: str = "O1",
        *,
        dtype: torch.dtype = torch.float16,
        loss_scale: str | float | LossScaler = "dynamic",
        max_grad_norm: float | None = None,
        cast_inputs: bool = True,
        keep_fp32: str | Iterable[str] = (),
        exact_frozen: bool = True,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
        policy = Policy.of_level(opt_level, dtype, cast_inputs, keep_fp32)
        if max_grad_norm is not None:
            check_number("max_grad_norm", max_grad_norm, 0)
            if max_grad_norm == 0:
                raise ValueError("max_grad_norm must be above 0; None turns clipping off")
        scale = make_scaler(loss_scale, policy.dtype == torch.float16)._loss_scale
        is_users_scale = isinstance(loss_scale, LossScaler)
        options = Options(policy, opt_level != "O3", exact_frozen, is_users_scale, max_grad_norm)
        self._stepper = Stepper(uncompiled(model), optimizer, scale, options)

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        """Backpropagate the scaled loss, as ``loss.backward(**kwargs)``. Several calls accumulate.

        Afterwards ``.grad`` is the true gradient, to be clipped, logged or edited as in fp32.
        """
        if not isinstance(loss, Tensor):
            raise TypeError(f"loss must be a Tensor, got {type(loss).__name__}")
        with self._stepper.backward_pass(loss, kwargs.get("inputs")) as scale:
            is_usual = type(loss) is Tensor and loss.dtype is torch.float32 and not loss.dim()
            if scale is None or not is_usual or loss.device != scale.device or "gradient" in kwargs:
                multiplied(loss, scale).backward(**kwargs)
            else:  # starting from the scale saves three ops. It is copied, as a leaf may keep it
                loss.backward(scale.clone(), **kwargs)

    def unscale_(self) -> None:
        """Give 16-bit parameters fp32 gradients, which they share with ``master_params()``.

        Reading a scaled gradient, or that of a master, does the same.
        """
        self._stepper.unscale()

    def master_params(self) -> Iterator[Tensor]:
        """The fp32 tensor behind each of the optimizer's parameters that is not frozen.

        An edit of one reaches the model at once.
        """
        stepper, cast = self._stepper, self._stepper.cast
        if cast.is_in_fp32:
            return (cast.shown(param) for param in stepper.masters.params() if param.requires_grad)
        with stepper.working(hands_over=True):
            masters = stepper.masters
            current = masters.current(param for param in masters.params() if param.requires_grad)
            masters.watch(current)
        return iter(current.values())

    def step(self) -> StepResult:
        """Check and clip the gradients, update the weights, clear the gradients, move the scale.

        If a gradient is not finite, on any rank, the weights and the optimizer stay as they are.
        """
        return self._stepper.step(self._stepper.options.max_grad_norm)

    @contextlib.contextmanager
    def fp32_model(self) -> Iterator[None]:
        """Inside, the model is an ordinary fp32 one with the exact weights, frozen ones too.

        Edits are kept when the block ends::

            with mp.fp32_model():
                model.load_state_dict(best)
        """
        with self._stepper.cast.in_fp32():
            yield

    def release(self) -> None:
        """Make the model an ordinary fp32 one for good, and its optimizers ordinary ones.

        They can be wrapped anew. Gradients are dropped, and so is the optimizer's state of any
        weight that was resized.
        """
        if not self._stepper.cast.is_released:
            self._stepper.cast.release()
            stop_watching_for_wrappers(self._stepper.model)

    def after_replay(self, result: StepResult) -> None:
        """Call after ``graph.replay()`` to count the step, log it and check for divergence.

        ``result`` is what ``step`` returned during the capture::

            with torch.cuda.graph(graph):
                mp.backward(model(batch))
                result = mp.step()
            graph.replay()
            mp.after_replay(result)
        """
        if not isinstance(result, StepResult):
            raise TypeError(f"result must be what step() returned, got {type(result).__name__}")
        self._stepper.after_replay(result)

    def state_dict(self) -> dict[str, Any]:
        """Optimizer, masters and scale: with ``model.state_dict()``, a whole checkpoint."""
        return self._stepper.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Resume, before or after the model's own state is loaded. Gradients are dropped.

        A state that does not fit is refused before anything changes.
        """
        self._stepper.load_state_dict(state_dict)

    def fp32_state_dict(self) -> dict[str, Any]:
        """``model.state_dict()`` with a copy of its exact fp32 values for each 16-bit weight."""
        with (cast := self._stepper.cast).in_16_bits():
            return cast.exact_state(self._stepper.model.state_dict(keep_vars=True))

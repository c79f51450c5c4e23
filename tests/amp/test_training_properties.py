"""Any sequence of a training loop's calls, held against a plain float64 model."""

import math

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from torch import nn

from halfstep.amp import LossScaler, MixedPrecision
from tests.amp.models import ADAMS, Weights, exact_gradients
from tests.amp.reference import Twin
from tests.optimizers.reference import through_a_file, wide
from tests.support.compare import assert_close

SHAPES = [(3, 5), (2,), (9,), ()]
OPTIONS = {"lr": 0.1, "eps": 0.1, "weight_decay": 0.1}
LOWEST, HIGHEST, INTERVAL = 16.0, 256.0, 2
masks = st.lists(st.booleans(), min_size=len(SHAPES), max_size=len(SHAPES)).filter(any)


class Training(RuleBasedStateMachine):
    def __init__(self, device, kind):
        super().__init__()
        self.device, self.kind = device, kind

    @initialize(
        level=st.sampled_from(["O2", "O1", "O0"]),
        dtype=st.sampled_from([torch.float16, torch.bfloat16]),
        max_grad_norm=st.sampled_from([None, 1.0]),
    )
    def start(self, level, dtype, max_grad_norm):
        torch.manual_seed(0)
        self.options = {"opt_level": level, "dtype": dtype, "max_grad_norm": max_grad_norm}
        self.count = 2  # of the parameters that the optimizer has
        self.build()
        self.twin = Twin(
            self.mp.master_params(), lambda p: torch.optim.AdamW(p, **OPTIONS), max_grad_norm
        )
        self.scale, self.good_steps = 64.0, 0
        self.drop_gradients()

    def build(self):
        self.model = Weights(self.device, *SHAPES)
        self.optimizer = self.kind([self.model[0], self.model[1]], **OPTIONS)
        scaler = LossScaler(64.0, 2.0, 0.5, INTERVAL, LOWEST, HIGHEST)
        self.mp = MixedPrecision(self.model, self.optimizer, loss_scale=scaler, **self.options)
        for index in range(2, self.count):
            self.optimizer.add_param_group({"params": [self.model[index]]})

    def drop_gradients(self):
        self.grads, self.passes, self.is_unscaled = [None] * len(SHAPES), 0, False

    @precondition(lambda self: not self.is_unscaled and self.passes < 16)  # sums stay exact
    @rule(used=masks, factor=st.sampled_from([1.0, 1.0, 1.0, 1.0, math.inf, math.nan]))
    def backward(self, used, factor):
        grads = [None] * len(SHAPES)
        for index in {index % self.count for index, is_used in enumerate(used) if is_used}:
            grads[index] = exact_gradients([self.model[index]])[0] * factor
            earlier = self.grads[index]
            self.grads[index] = wide(grads[index]) + (0 if earlier is None else earlier)
        self.mp.backward(self.model(grads))
        self.passes += 1

    @rule()
    def unscale(self):
        self.mp.unscale_()
        self.is_unscaled = True
        for master, grad in zip(self.mp.master_params(), self.grads, strict=False):
            if grad is None:
                assert master.grad is None
            else:
                assert_close(master.grad, grad, terms=0.0, roundings=0)

    @rule()
    def step(self):
        result, grads = self.mp.step(), self.grads[: self.count]
        overflowed = any(grad is not None and not grad.isfinite().all() for grad in grads)
        self.good_steps = 0 if overflowed else self.good_steps + 1
        if overflowed:
            self.scale = max(self.scale / 2, LOWEST)
        else:
            assert_close(result.grad_norm, self.twin.step(grads))
        if self.good_steps == INTERVAL:
            self.scale, self.good_steps = min(self.scale * 2, HIGHEST), 0
        assert (result.skipped.item(), result.loss_scale.item()) == (overflowed, self.scale)
        self.drop_gradients()

    @precondition(lambda self: not self.is_unscaled and self.passes < 16)
    @rule(used=masks)
    def train(self, used):
        self.backward(used, 1.0)
        self.step()

    @precondition(lambda self: self.passes)
    @rule()
    def zero_grad(self):
        self.optimizer.zero_grad()
        self.drop_gradients()

    @precondition(lambda self: self.count < len(SHAPES))
    @rule(lr=st.sampled_from([0.05, 0.2]))
    def add_param_group(self, lr):
        param = self.model[self.count]
        self.optimizer.add_param_group({"params": [param], "lr": lr})
        exact = self.mp.fp32_state_dict()[str(self.count)]  # a resumed run may have only 16 bits
        self.twin.params.append(nn.Parameter(wide(exact)))
        self.twin.optimizer.add_param_group({"params": self.twin.params[-1:], "lr": lr})
        self.count += 1

    @rule(index=st.integers(0, 1), value=st.sampled_from([-9.0, 11.0]))
    def edit_weight(self, index, value):
        if not self.model[index][0].eq(value).any():  # otherwise it is no edit
            self.model[index].data[0] = self.twin.params[index].data[0] = value

    @rule(model_first=st.booleans())
    def save_and_load(self, model_first):
        saved = through_a_file([self.model.state_dict(), self.mp.state_dict()])
        self.build()
        loads = list(zip([self.model, self.mp], saved, strict=True))
        for target, state in loads if model_first else reversed(loads):
            target.load_state_dict(state)
        self.drop_gradients()

    @invariant()
    def weights_follow_float64(self):
        # Unlike master_params, exporting changes nothing: a stale master stays stale.
        exported = list(self.mp.fp32_state_dict().values())
        self.twin.assert_followed_by(exported[: self.count])
        for param, master in zip(self.model, exported, strict=True):
            assert torch.equal(param, master.to(param.dtype))


@pytest.mark.extended
@pytest.mark.parametrize("kind", ADAMS)
def test_any_sequence_of_calls_matches_float64(backend, kind):
    run_state_machine_as_test(
        lambda: Training(backend.device, kind),
        settings=settings(max_examples=settings().max_examples * 2, stateful_step_count=25),
    )
    backend.assert_ran("amp/scaled_norms")

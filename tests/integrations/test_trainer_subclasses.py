"""What other libraries do to transformers' Trainer and to its model. It runs on 4.57 too."""

import types

import pytest
import torch
from torch import bfloat16, float16, float32

from halfstep.models import report
from halfstep.optimizers import FusedAdam
from tests.integrations.compare import weights
from tests.integrations.test_transformers import NO_SKIPS, O2, STOCK, Watch, against_stock
from tests.integrations.trainer_runs import (
    DATA,
    TEXT,
    bert,
    build,
    llama,
    logged,
    train,
    transformers,
    with_lora,
)
from tests.optimizers.reference import assert_identical

from halfstep.integrations.transformers import Trainer, TrainerMixin  # isort: skip

LEVELS = pytest.mark.parametrize("level", [{}, O2], ids=["default", "O2"])
PADDED = [
    row | {"attention_mask": (torch.arange(6) <= index % 6).long()}
    for index, row in enumerate(DATA)
]


def pooling_forward(self, input_ids, attention_mask, labels):
    """It reads the padding, which the class's forward does not."""
    logits = self.classifier(self.bert(input_ids, attention_mask).last_hidden_state.mean(1))
    return {"loss": torch.nn.functional.cross_entropy(logits.float(), labels), "logits": logits}


def replaced():
    model = bert()
    model.forward = types.MethodType(pooling_forward, model)
    return model


def dispatched():
    from accelerate import dispatch_model

    return dispatch_model(bert(), {"bert": "cpu", "classifier": "cpu"}, force_hooks=True)


@LEVELS
@pytest.mark.parametrize("make", [replaced, dispatched])
def test_a_forward_that_is_set_on_the_instance_trains_and_is_given_back(level, make, tmp_path):
    def remembered():
        model = make()
        model.own, model.computed = [model.forward], set()
        model.classifier.register_forward_hook(lambda *call: model.computed.add(call[2].dtype))
        return model

    ours, *_ = against_stock(remembered, tmp_path, "cpu", float16, level, data=PADDED)
    assert ours.model.computed == {float16} and [ours.model.forward] == ours.model.own


def test_a_patch_that_was_undone_leaves_the_model_fit_to_fuse(tmp_path):
    model = bert()
    model.forward = model.forward
    assert report(train(model, tmp_path, "cpu", fp16=True).model) == report(
        train(bert(), tmp_path, "cpu", fp16=True).model
    )


class WithLossWeights(STOCK):
    """As sentence-transformers' Trainer, it has weights in its loss, and groups them itself."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.temperature = torch.nn.Parameter(torch.ones(()))
        self._run = self._dtype = self._options = "its own"

    def get_optimizer_cls_and_kwargs(self, args, model=None):
        kind, options = super().get_optimizer_cls_and_kwargs(args, model)
        groups = [{"params": [*self.model.parameters(), self.temperature]}]
        return kind, {**options, "optimizer_dict": groups}

    def compute_loss(self, model, inputs, **kwargs):
        self.temperature.grad = None
        logits = model(inputs["input_ids"]).logits
        return torch.nn.functional.cross_entropy(logits * self.temperature, inputs["labels"])


@pytest.mark.parametrize("keywords", [{}, O2, {"compact": True}], ids=["default", "O2", "compact"])
def test_the_mixin_serves_a_subclass_that_builds_its_optimizer_from_self(keywords, tmp_path):
    kinds = type("Ours", (TrainerMixin, WithLossWeights), {}), WithLossWeights
    ours, stock, watch = against_stock(
        bert, tmp_path, "cpu", float16, keywords, kinds, gradient_accumulation_steps=1
    )
    assert watch.optimizer is FusedAdam and ours._run == ours._dtype == "its own"
    assert 1 - ours.temperature.item() == pytest.approx(1 - stock.temperature.item(), rel=0.01)


def test_the_optimizer_s_class_can_be_asked_of_the_class(tmp_path):
    args = build(bert(), tmp_path, "cpu").args
    assert Trainer.get_optimizer_cls_and_kwargs(args)[0] is FusedAdam


@pytest.mark.parametrize("full_eval", [False, True])
def test_training_is_compiled_after_evaluating_and_after_training(full_eval, tmp_path):
    class Recording(Trainer):
        def training_step(self, model, *args):
            compiled.append(isinstance(model, torch._dynamo.OptimizedModule))
            return super().training_step(model, *args)

    torch.compiler.reset()
    compiled, arguments = [], {"torch_compile_backend": "eager", "bf16_full_eval": full_eval}
    arguments |= {"max_steps": 1, "gradient_accumulation_steps": 1, "bf16": True}
    trainer = build(bert(), tmp_path, "cpu", Recording, {"fuse": False}, **arguments)
    with torch.compiler.set_stance("force_eager"):
        trainer.evaluate()
        trainer.train()
        trainer.train()
    assert compiled == [True, True]


@LEVELS
@pytest.mark.parametrize("max_grad_norm", [0, 0.5])
def test_adafactor_s_schedule_finds_the_gradients_after_the_step(level, max_grad_norm, tmp_path):
    class AfterStep(transformers.TrainerCallback):
        def on_log(self, args, state, control, optimizer, **kwargs):
            assert all(param.grad is None for param in optimizer.param_groups[0]["params"])

    def rates(kind, keywords, **flags):
        optimizer = transformers.Adafactor((model := bert()).parameters())
        schedule = transformers.optimization.AdafactorSchedule(optimizer)
        keywords = {**keywords, "optimizers": (optimizer, schedule), "callbacks": [AfterStep()]}
        trainer = train(
            model, tmp_path, "cpu", kind, keywords, max_grad_norm=max_grad_norm, **flags
        )
        return logged(trainer, "learning_rate")

    stock = rates(STOCK, {})
    assert min(stock[1:]) > 0
    assert rates(Trainer, NO_SKIPS | level, fp16=True) == pytest.approx(stock, rel=1e-3)


@pytest.mark.parametrize("adapters", [float32, bfloat16])
def test_a_quantized_base_is_never_cast(adapters, tmp_path):
    class Unchanged(Watch):
        def on_step_end(self, args, state, control, model, **kwargs):
            assert_identical({key: weights(model)[key] for key in frozen}, frozen)

    model = with_lora(llama().bfloat16())
    for param in model.parameters():
        param.data = param.data.to(adapters) if param.requires_grad else param.data
    start = weights(model)
    frozen = {key: value for key, value in start.items() if "lora" not in key}
    trainer = build(model, tmp_path, "cpu", Trainer, {"callbacks": [Unchanged()]}, TEXT, bf16=True)
    model.base_model.model.is_quantized = True  # earlier, transformers would want its quantizer
    trainer.train()
    for key, value in weights(model).items():
        assert torch.equal(value.float(), start[key].float()) == (key in frozen)

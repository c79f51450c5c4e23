"""The gradient of a model's own loss can be seen, and changed, at its logits."""

import copy

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from halfstep.models import fuse
from halfstep.models.huggingface import lm_loss
from tests.models import decoders
from tests.models.encoders import assert_near, assert_same_gradients, batch_for, exact_twin, tiny
from tests.models.test_decoders import batch as language_batch

NAMES = [
    "BertForTokenClassification", "ElectraForPreTraining", "RobertaForMaskedLM",
    "BertForPreTraining", "llama", "t5",
]  # fmt: skip


def model_and_batch(name):
    if name in decoders.FAMILIES:
        options = {"num_items_in_batch": 29} if name == "llama" else {}
        return decoders.one_layer(name), language_batch(**options)
    return tiny(name), batch_for(name)


def by_hook(loss, logits):
    seen = []
    logits.register_hook(lambda grad: seen.append(grad) or grad * 3)
    (loss + logits.sin().mean()).backward()
    (grad,) = seen
    return grad


def by_retain_grad(loss, logits):
    loss = loss / 4  # before anybody has asked
    logits.retain_grad()
    loss.backward()
    return logits.grad


def by_autograd(loss, logits):
    (grad,) = torch.autograd.grad(loss, logits, create_graph=True)
    grad.square().sum().backward()
    return grad


def by_inputs(loss, logits):
    loss.backward(inputs=[logits], retain_graph=True)
    grad = logits.grad.clone()
    loss.backward()
    return grad


@pytest.mark.parametrize("observe", [by_hook, by_retain_grad, by_autograd, by_inputs])
@pytest.mark.parametrize("trains", [True, False])
@pytest.mark.parametrize("name", NAMES)
def test_as_unfused(name, trains, observe):
    model, batch = model_and_batch(name)
    twin = exact_twin(model.train(trains))
    assert_near(*(observe(*each(**batch)[:2]) for each in (fuse(model), twin)))
    assert_same_gradients(model, twin)


@pytest.mark.parametrize("name", ["BertForTokenClassification", "RobertaForMaskedLM", "llama"])
def test_under_autocast(backend, name):
    model, batch = model_and_batch(name)
    plain = model.to(backend.device)
    batch = {key: torch.as_tensor(value).to(backend.device) for key, value in batch.items()}
    with torch.autocast(backend.device.type, torch.float16):
        outputs = [each(**batch) for each in (fuse(copy.deepcopy(plain)), plain)]
    actual, expected = (by_retain_grad(out.loss * 1024, out.logits) for out in outputs)
    assert actual.dtype == expected.dtype
    assert_near(actual, expected.cpu(), 1e-2)
    assert_near(outputs[0].logits, outputs[1].logits.cpu(), 1e-2)
    backend.assert_ran("normalization/backward")


def test_the_hooks_of_fsdp_and_the_flop_counter_compute_no_logits(monkeypatch):
    def hook(grad):
        return grad

    hook.__module__ = "torch.distributed.fsdp._runtime_utils"
    monkeypatch.setattr(lm_loss, "linear", lambda *_: pytest.fail("they were computed"))
    model, batch = model_and_batch("llama")
    with FlopCounterMode(display=False):
        output = fuse(model)(**batch)
        output.logits.register_hook(hook)
        output.loss.backward()
    assert model.lm_head.weight.grad.any()

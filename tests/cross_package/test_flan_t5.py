"""google/flan-t5-small overflows in fp16, and hides it by clamping."""

import copy

import pytest
import torch
import transformers

from halfstep.amp import MixedPrecision, needs_fp32
from halfstep.amp.forward.policy import Policy
from halfstep.models import fuse, report
from halfstep.models.layers.deferred import DeferredTensor
from halfstep.optimizers import FusedAdam

NAME = "google/flan-t5-small"
PAIRS = {
    "translate English to German: The house is wonderful.": "Das Haus ist wunderbar.",
    "Answer the question: what is the capital of France?": "Paris",
}

# What a laptop and a GPU get by default: the model is too large for the others.
pytestmark = [
    pytest.mark.extended,
    pytest.mark.parametrize("backend", ["torch", "cuda-torch"], indirect=True),
]


@pytest.fixture(scope="module")
def pretrained():
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    batch = tokenizer([*PAIRS], text_target=[*PAIRS.values()], padding=True, return_tensors="pt")
    batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(NAME, dtype=torch.float32).eval()
    return model, batch, model(**batch).loss.item()


def on_device(pretrained, device):
    model, batch, expected = pretrained
    return copy.deepcopy(model).to(device), {k: v.to(device) for k, v in batch.items()}, expected


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_it_trains_with_no_arguments(backend, pretrained, level):
    model, batch, expected = on_device(pretrained, backend.device)
    mp = MixedPrecision(model, FusedAdam(model.parameters(), lr=1e-4), level, loss_scale=128)
    assert model(**batch).loss.item() == pytest.approx(expected, rel=0.01)
    for _ in range(3):
        mp.backward(model(**batch).loss)
        assert not mp.step().skipped
    assert model(**batch).loss.item() < expected / 2


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_fused_in_fp16_it_follows_its_fp32_loss(backend, pretrained, level):
    curves = []
    for own_level in ("O0", level):
        model, batch, _ = on_device(pretrained, backend.device)
        for module in model.train().modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = 0.0
            elif isinstance(getattr(module, "dropout", None), float):
                module.dropout = 0.0
        model = model if own_level == "O0" else fuse(model)
        mp = MixedPrecision(
            model, FusedAdam(model.parameters(), lr=2e-5), own_level, loss_scale=128
        )
        curves.append([])
        for _ in range(4):
            output = model(**batch)
            mp.backward(output.loss)
            assert not mp.step().skipped
            curves[-1].append(output.loss.item())
    assert isinstance(output.logits, DeferredTensor) and not report(model).left
    assert curves[1] == pytest.approx(curves[0], rel=0.01) and curves[1][-1] < 0.8 * curves[1][0]


def test_needs_fp32_stands_in_for_the_hint(backend, pretrained):
    model, batch, expected = on_device(pretrained, backend.device)
    for module in model.modules():
        module._keep_in_fp32_modules = None
    names = needs_fp32(model, lambda: model(**batch).loss)
    assert 1 <= len(names) <= 3 and all(name.endswith(".wo") for name in names)
    for level in ("O1", "O2"):
        Policy.of_level(level, torch.float16, keep_fp32=names).apply(model)
        assert model(**batch).loss.item() == pytest.approx(expected, rel=0.01)

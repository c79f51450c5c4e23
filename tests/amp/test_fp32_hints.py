"""What a transformers model lists as needing fp32 is kept in it."""

import pytest
import torch
from torch import nn

from apex import amp
from halfstep.amp.forward.policy import Policy
from halfstep.optimizers import FusedAdam

fp16, bf16, fp32 = torch.float16, torch.bfloat16, torch.float32


class Hinted(nn.Module):
    def __init__(self, hints=None, strict=None):
        super().__init__()
        self._keep_in_fp32_modules, self._keep_in_fp32_modules_strict = hints, strict
        self.word, self.table = nn.Linear(4, 4), nn.Parameter(torch.randn(4, 4))
        self.block = nn.ModuleDict({"wo": nn.Linear(4, 4), "two": nn.Linear(4, 4)})

    def forward(self, input):
        return self.block.wo(self.block.two(self.word(input) @ self.table))


def fp32_names(model):
    return {name for name, param in model.named_parameters() if param.dtype == fp32}


@pytest.mark.parametrize(
    ("hint", "names"),
    [
        ("wo", {"block.wo.weight", "block.wo.bias"}),
        ("block.wo", {"block.wo.weight", "block.wo.bias"}),
        ("wo.weight", {"block.wo.weight"}),
        ("block.*.bias", {"block.wo.bias", "block.two.bias"}),
        ("block", {"block.wo.weight", "block.wo.bias", "block.two.weight", "block.two.bias"}),
        ("table", {"table"}),
        ("absent", set()),
    ],
)
@pytest.mark.parametrize("level", ["O2", "O3"])
def test_names_match_by_whole_parts(backend, level, hint, names):
    model, input = Hinted([hint]).to(backend.device), backend.randn(3, 4)
    expected = model(input)
    Policy.of_level(level, fp16).apply(model)
    assert fp32_names(model) == names
    assert model(input).dtype == (fp32 if hint in ("wo", "block.wo", "block") else fp16)
    torch.testing.assert_close(model(input).float(), expected, atol=4e-3, rtol=0)


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize(
    ("dtype", "kind", "computed"),
    [(fp16, "hints", fp32), (fp16, "strict", fp32), (bf16, "hints", bf16), (bf16, "strict", fp32)],
)
def test_only_strict_hints_apply_to_bf16(level, dtype, kind, computed):
    model = Hinted(**{kind: {"wo"}})
    exact = Policy.of_level(level, dtype).apply(model)
    assert model(torch.randn(3, 4)).dtype == computed
    Policy.remove(model, exact)
    assert type(model.block.wo) is nn.Linear


def test_a_submodule_s_hints_apply_to_it_alone():
    model = nn.Sequential(Hinted(["wo"]), Hinted())
    Policy.of_level("O2", fp16).apply(model)
    assert fp32_names(model) == {"0.block.wo.weight", "0.block.wo.bias"}


@pytest.mark.parametrize("hint", ["wo", "wo.weight"])
def test_hints_apply_under_peft(hint):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(Hinted([hint]), peft.LoraConfig(target_modules=["wo"]))
    Policy.of_level("O2", fp16).apply(model)
    assert (model.block.wo.base_layer.weight.dtype, model.word.weight.dtype) == (fp32, fp16)
    assert model(torch.randn(3, 4)).dtype == (fp32 if hint == "wo" else fp16)


@pytest.mark.parametrize("front", ["halfstep", "apex"])
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_t5_whose_feed_forward_overflows(backend, request, level, front):
    transformers = pytest.importorskip("transformers")
    config = transformers.T5Config(
        vocab_size=50, d_model=16, d_kv=8, d_ff=32, num_layers=1, num_heads=2
    )
    config.decoder_start_token_id = 0
    model = transformers.T5ForConditionalGeneration(config).to(backend.device).eval()
    for stack in (model.encoder, model.decoder):
        stack.block[0].layer[-1].DenseReluDense.wo.weight.data *= 1e6
    ids = torch.randint(2, 50, (4, 6), device=backend.device)
    expected = model(ids, labels=ids).loss.item()
    if front == "apex":
        request.addfinalizer(vars(amp._amp_state).clear)
        amp.initialize(model, FusedAdam(model.parameters()), opt_level=level, verbosity=0)
    else:
        Policy.of_level(level, fp16).apply(model)
    assert model(ids, labels=ids).loss.item() == pytest.approx(expected, rel=0.01)

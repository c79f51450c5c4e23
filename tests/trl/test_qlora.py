"""LoRA on a 4-bit base, with bitsandbytes' CPU backend."""

import copy

import pytest
import torch

from halfstep.amp import MixedPrecision
from halfstep.models import fuse, report
from halfstep.optimizers import FusedAdam
from tests.models import decoders, encoders
from tests.models.encoders import assert_near, assert_same_gradients

bnb, peft = pytest.importorskip("bitsandbytes"), pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")


def quantized(folder, family, targets, dtype=torch.float32, nested=False):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16}
    torch.manual_seed(0)
    decoders.build(family, **({"n_embd": 64} if family == "gpt2" else sizes)).save_pretrained(
        folder
    )
    bits = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=dtype,
        bnb_4bit_use_double_quant=nested,
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=bits, device_map="cpu", dtype=dtype
    )
    config = peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False)
    return peft.get_peft_model(model, config).train()


def batch():
    return encoders.batch_for("ForMaskedLM")


@pytest.mark.parametrize(
    ("family", "targets"), [("llama", "all-linear"), ("qwen3", ["v_proj"]), ("gpt2", "all-linear")]
)
def test_the_4_bit_layers_are_called_on_the_real_tokens(tmp_path, monkeypatch, family, targets):
    model, plain = (quantized(tmp_path, family, targets) for _ in range(2))
    inputs, rows, multiply = batch(), [], bnb.matmul_4bit
    inputs["labels"][inputs["attention_mask"] == 0] = -100
    expected = plain(**inputs)
    monkeypatch.setattr(
        bnb,
        "matmul_4bit",
        lambda x, *a, **k: rows.append(len(x.flatten(0, -2))) or multiply(x, *a, **k),
    )
    output = fuse(model)(**inputs)
    assert rows and max(rows) < inputs["attention_mask"].sum()
    assert not report(model).left and "transformers' own" not in str(report(model))
    for each in (output, expected):
        each.loss.backward()
    assert_near(output.loss, expected.loss)
    assert_near(output.logits, expected.logits)
    assert_same_gradients(model, plain)


@pytest.mark.parametrize("is_prepared", [False, True])
def test_it_trains_in_bf16_and_leaves_the_base_as_it_was(tmp_path, is_prepared):
    model, inputs, losses = quantized(tmp_path, "llama", "all-linear", torch.bfloat16), batch(), []
    if is_prepared:  # which also turns gradient checkpointing on, and freezes the adapters
        peft.prepare_model_for_kbit_training(model).set_adapter("default")
    base = copy.deepcopy({n: p.data for n, p in model.named_parameters() if not p.requires_grad})
    optimizer = FusedAdam([p for p in model.parameters() if p.requires_grad], lr=1e-2)
    mp = MixedPrecision(fuse(model), optimizer, dtype=torch.bfloat16)
    for _ in range(12):
        mp.backward(loss := model(**inputs).loss)
        mp.step()
        losses.append(loss.item())
    assert losses[-1] < 0.5 * losses[0]
    assert not report(model).left and "transformers' own" not in str(report(model))
    torch.testing.assert_close({n: model.get_parameter(n).data for n in base}, base, rtol=0, atol=0)


def _under_amp(model):
    trained = [param for param in model.parameters() if param.requires_grad]
    MixedPrecision(model, FusedAdam(trained), opt_level="O0")


def _four_bit_layers(model):
    return [each for each in model.modules() if isinstance(each, bnb.nn.Linear4bit)]


@pytest.mark.parametrize("prepare", [fuse, _under_amp], ids=["fuse", "amp"])
def test_every_adapter_trains_after_an_evaluation(tmp_path, prepare):
    """bitsandbytes would repack the weights for a kernel with no backward."""
    model, plain = (quantized(tmp_path, "llama", "all-linear") for _ in range(2))
    for layer in _four_bit_layers(model):
        layer.support_avx512bf16_for_cpu = True  # whatever this CPU is
    prepare(model)
    inputs = batch()
    with torch.no_grad():
        model.eval()(**inputs)
    for each in (model.train(), plain):
        each(**inputs).loss.backward()
    assert_same_gradients(model, plain)


@pytest.mark.parametrize("nested", [False, True])
def test_layers_that_were_repacked_before_train_again(tmp_path, nested):
    model = quantized(tmp_path, "llama", "all-linear", nested=nested)
    weights, functional = [layer.weight for layer in _four_bit_layers(model)], bnb.functional
    before = [functional.dequantize_4bit(each.data, each.quant_state) for each in weights]
    for each in weights:
        each.data, _ = functional._convert_weight_packed_for_cpu(each.data, each.quant_state)
    fuse(model)(**batch()).loss.backward()
    after = [functional.dequantize_4bit(each.data, each.quant_state) for each in weights]
    # Packing has rounded the scales to bf16, and nested ones are quantized to 8 bits again.
    torch.testing.assert_close(after, before, rtol=2e-2 if nested else 2**-8, atol=0)
    assert all(param.grad.any() for param in model.parameters() if param.requires_grad)

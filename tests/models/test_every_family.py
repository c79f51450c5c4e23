"""What must hold of a fused model, for every family. A new family adds a line to ``MODELS``."""

import contextlib
import copy
import io

import pytest
import torch
from torch import nn

from halfstep.amp import MixedPrecision
from halfstep.models import fuse, report
from halfstep.models.families import FAMILIES
from halfstep.models.layers.deferred import DeferredTensor
from halfstep.optimizers import FusedAdam
from tests.models import decoders, encoders, images, seq2seqs
from tests.models.encoders import (
    MASKS,
    assert_near,
    assert_same_gradients,
    assert_same_outputs,
    exact_twin,
)
from tests.support.ranks import run_ranks

# By the family's package: a model with a label for each token or image, and a linear for LoRA.
MODELS = {
    "bert": (encoders.tiny, "BertForMaskedLM", "query"),
    "roberta": (encoders.tiny, "RobertaForTokenClassification", "value"),
    "xlm_roberta": (encoders.tiny, "XLMRobertaForMaskedLM", "dense"),
    "electra": (encoders.tiny, "ElectraForTokenClassification", "key"),
    "distilbert": (encoders.tiny, "DistilBertForMaskedLM", "lin1"),
    "modernbert": (encoders.tiny, "ModernBertForMaskedLM", "Wqkv"),
    "mpnet": (encoders.tiny, "MPNetForMaskedLM", "q"),
    "deberta_v2": (encoders.tiny, "DebertaV2ForTokenClassification", "key_proj"),
    "vit": (images.tiny, "ViTForImageClassification", "v_proj" if images.HAS_NEW_VIT else "value"),
    "dinov2": (images.tiny, "Dinov2ForImageClassification", "fc2"),
    "llama": (decoders.tiny, "LlamaForCausalLM", "q_proj"),
    "mistral": (decoders.tiny, "MistralForCausalLM", "v_proj"),
    "qwen2": (decoders.tiny, "Qwen2ForCausalLM", "up_proj"),
    "qwen3": (decoders.tiny, "Qwen3ForCausalLM", "k_proj"),
    "qwen2_moe": (decoders.tiny, "Qwen2MoeForCausalLM", "q_proj"),
    "qwen3_moe": (decoders.tiny, "Qwen3MoeForCausalLM", "q_proj"),
    "gemma3": (decoders.tiny, "Gemma3ForCausalLM", "o_proj"),
    "gpt2": (decoders.tiny, "GPT2LMHeadModel", "c_attn"),
    "t5": (seq2seqs.tiny, "T5ForConditionalGeneration", "q"),
    "mt5": (seq2seqs.tiny, "MT5ForConditionalGeneration", "wo"),
    "bart": (seq2seqs.tiny, "BartForConditionalGeneration", "v_proj"),
    "mbart": (seq2seqs.tiny, "MBartForConditionalGeneration", "fc2"),
    "marian": (seq2seqs.tiny, "MarianMTModel", "out_proj"),
    "whisper": (seq2seqs.tiny, "WhisperForConditionalGeneration", "k_proj"),
}
_IS_FUSED = {"modernbert": encoders.HAS_MODERNBERT, "qwen2_moe": decoders.IS_VERSION_5}
FUSED_HERE = [name for name in MODELS if _IS_FUSED.get(name, True)]

# Each shares nearly all its code with a family above it.
_RELATIVES = ("xlm_roberta", "mistral", "qwen2", "qwen3_moe", "mt5", "mbart", "marian")


@pytest.fixture(
    params=[
        pytest.param(name, marks=[pytest.mark.extended] * (name in _RELATIVES))
        for name in FUSED_HERE
    ]
)
def family(request):
    return request.param


def build(family, **options):
    make, name, _ = MODELS[family]
    return make(name, **options)


def pair(family, device="cpu", **options):
    """A fused model, and its unfused twin in float64.

    Both are on one device, since that decides how some releases treat padding that sees no key.
    """
    model = build(family, **options)
    twin = exact_twin(model).to(device)
    result = report(fuse(model.to(device)))
    assert result.fused and not result.left, result
    return model, twin


def has_images(family):
    return MODELS[family][0] is images.tiny


def is_seq2seq(family):
    return family in seq2seqs.CLASSES


def batch_for(family, mask="ragged", device="cpu"):
    """Labels fall on padding too, and some are ignored in the middle of a row."""
    if has_images(family):
        return images.batch_for("Classification", device)
    batch = encoders.batch_for("ForTokenClassification", mask, device)
    batch["labels"][:, 2] = 1
    batch["labels"] = batch["labels"].contiguous()
    return seq2seqs.with_audio(batch) if family == "whisper" else batch


def results(output):
    return type(output)(loss=output.loss, logits=output.logits)


def assert_step_alike(model, twin, batch, **options):
    output, expected = model(**batch, **options), twin(**batch, **options)
    output.loss.backward()
    expected.loss.backward()
    assert_same_outputs(results(output), results(expected))
    assert_same_gradients(model, twin)
    return output, expected


def test_every_family_is_listed():
    assert {each.package for each in FAMILIES} == set(MODELS)


def test_any_padding_gives_the_unfused_loss_and_gradients(backend, family):
    model, twin = pair(family, backend.device)
    for mask in MASKS:
        assert_step_alike(model, twin, batch_for(family, mask, backend.device))
    backend.assert_ran("normalization/backward", "models/attention_backward")


@pytest.mark.parametrize("trains", [False, True])
def test_every_output_has_the_unfused_values(family, trains):
    (model, twin), batch = pair(family), batch_for(family)
    outputs = [each.train(trains)(**batch, output_hidden_states=True) for each in (model, twin)]
    for name in (name for name in outputs[1] if name not in ("past_key_values", "cache")):
        ours, theirs = (each[name] for each in outputs)
        assert_near(
            *(torch.stack(each) if type(each) is tuple else each for each in (ours, theirs))
        )


def test_frozen_parts(family):
    model, twin = pair(family)
    for frozen in (slice(0, None, 2), slice(1, None, 3), slice(-3)):
        for each in (model, twin):
            each.requires_grad_().zero_grad()
            for param in list(each.parameters())[frozen]:
                param.requires_grad_(False)
        assert_step_alike(model, twin, batch_for(family))


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_lora_added_after_a_step(family):
    peft = pytest.importorskip("peft")
    model, twin = pair(family)
    model(**batch_for(family))
    config = peft.LoraConfig(r=2, init_lora_weights=False, target_modules=[MODELS[family][2]])
    model, twin = (peft.get_peft_model(each, config) for each in (model, twin))
    twin.double().load_state_dict(model.state_dict())
    _, expected = assert_step_alike(model, twin, batch := batch_for(family))
    with model.disable_adapter(), twin.disable_adapter():
        assert_near(model(**batch).loss, twin(**batch).loss)
    assert_near(model.merge_and_unload()(**batch).loss, expected.loss)


@pytest.mark.parametrize("reentrant", [True, False])
def test_gradient_checkpointing(family, reentrant):
    model, twin = pair(family)
    refusal = pytest.raises(ValueError, match="does not support")  # transformers' own, for MPNet
    with contextlib.nullcontext() if twin.supports_gradient_checkpointing else refusal:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_step_alike(model, twin, batch_for(family))


def test_a_hook_added_after_a_step_is_called_and_may_be_removed(family):
    (model, twin), batch = pair(family), batch_for(family)
    loss, fused = model(**batch).loss, report(model).fused
    name = next(name for name, _ in model.named_modules() if name.endswith(MODELS[family][2]))
    with (
        model.get_submodule(name).register_forward_hook(lambda module, args, output: -output),
        twin.get_submodule(name).register_forward_hook(lambda module, args, output: -output),
    ):
        assert assert_step_alike(model, twin, batch)[0].loss != loss
    assert model(**batch).loss == loss and report(model).fused == fused


def test_copies_and_saved_models(family, tmp_path):
    (model, _), batch = pair(family), batch_for(family)
    fused, loss = report(model), model(**batch).loss
    model.save_pretrained(tmp_path)
    plain = type(build(family)).from_pretrained(tmp_path)
    assert set(report(plain).fused.values()) <= {"norm"}  # T5 may take its norms from Apex
    assert_near(plain(**batch).loss, loss)
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    for copied in (copy.deepcopy(model), torch.load(file, weights_only=False)):
        assert report(copied) == fused
        (own := copied(**batch).loss).backward()
        assert own == loss and all(
            p.requires_grad == (p.grad is not None) for p in copied.parameters()
        )
    assert all(param.grad is None for param in model.parameters())


@pytest.mark.parametrize("family", decoders.DECODERS)
def test_generate(family):
    prompt = {"input_ids": torch.tensor([[3, 4, 5]]), "max_new_tokens": 4, "do_sample": False}
    assert torch.equal(*(each.eval().generate(**prompt) for each in pair(family)))


@pytest.mark.extended
def test_export(family):
    (model, twin), first, second = pair(family), batch_for(family, "right"), batch_for(family)
    for each in (first, second):
        del each["labels"]
        each |= {"use_cache": False} if is_seq2seq(family) or family in decoders.FAMILIES else {}
        each |= {"decoder_input_ids": each["attention_mask"] + 3} if is_seq2seq(family) else {}
    if family.endswith("moe"):  # which tokens an expert takes is not known to the exporter
        model.config._experts_implementation = "batched_mm"
    program = torch.export.export(model.eval(), (), first)
    assert "halfstep" not in program.graph_module.code
    assert_near(program.module()(**second).logits, twin.eval()(**second).logits)


def test_three_forwards_before_one_backward(family):
    (model, twin), batches = pair(family), [batch_for(family, mask) for mask in MASKS]
    for each in (model, twin):
        sum([each(**batch).loss for batch in batches]).backward()
    assert_same_gradients(model, twin)


@pytest.mark.parametrize("has_labels", [True, pytest.param(False, marks=pytest.mark.extended)])
def test_a_forward_with_no_gradient_drops_the_same(backend, family, has_labels):
    model, batch = (
        fuse(build(family, dropout=0.3).to(backend.device)),
        batch_for(family, "right", backend.device),
    )

    if not has_labels:
        labels = batch.pop("labels")
        batch |= {"decoder_input_ids": labels.clamp(min=0)} if is_seq2seq(family) else {}

    def logits(seed, has_gradient):
        torch.manual_seed(seed)
        with torch.set_grad_enabled(has_gradient):
            output = model(**batch)
        return output.logits.detach().cpu()

    assert_near(logits(1, False), logits(1, True), 1e-5)
    assert not torch.allclose(logits(1, False), logits(2, False))
    backend.assert_ran("normalization/forward")


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_gradient_over_thousands_of_tokens_is_summed_in_fp32(family, level):
    """Each sequence is the same, so that a sum in bf16 would stop growing at 256 of them."""
    model = build(family).to(torch.bfloat16).float()
    one = {
        name: value[:1] if value.dim() != 2 else value[:1, :3]
        for name, value in batch_for(family, "full").items()
    }
    twin, many = (
        copy.deepcopy(model),
        {name: torch.cat([value] * 1024) for name, value in one.items()},
    )
    for each, batch in ((model, many), (twin, one)):
        mp = MixedPrecision(fuse(each), FusedAdam(each.parameters()), level, dtype=torch.bfloat16)
        mp.backward(each(**batch).loss)
    assert_same_gradients(model, twin, 16 * torch.finfo(torch.bfloat16).eps)


def test_an_option_that_the_fused_code_lacks_runs_the_librarys(family):
    model, twin = pair(family, attn_implementation="eager")
    outputs = assert_step_alike(model, twin, batch_for(family, "full"), output_attentions=True)
    name = "encoder_attentions" if is_seq2seq(family) else "attentions"
    assert_near(*(torch.stack(output[name]) for output in outputs))


def test_the_report_says_why_a_part_is_left(family):
    model, _ = pair(family)
    name = next(name for name, _ in model.named_modules() if name.endswith(MODELS[family][2]))
    model.get_submodule(name).register_forward_hook(lambda *_: None)
    result = report(model)
    whole = "dinov2" if family == "dinov2" else ""  # whose classifier has no fused code of its own
    assert "has a hook" in (result.left | result.fused)[whole]  # T5 keeps its fused loss


@pytest.mark.extended
def test_a_new_release_with_the_same_results_is_fused(family, monkeypatch):
    encoders.pretend_a_new_release(monkeypatch)
    model, twin = pair(family)
    gains = [gain for gain in report(model).fused.values() if gain != "norm"]
    assert gains and all("same outputs and gradients in a trial" in gain for gain in gains)
    output, _ = assert_step_alike(model, twin, batch_for(family, "right"))
    assert isinstance(output.logits, DeferredTensor) != has_images(family)


def train_every_family(backend):
    for family in FUSED_HERE:
        torch.manual_seed(0)
        (model, twin), batches = (
            pair(family),
            [batch_for(family, mask) for mask in ("right", "ragged")],
        )
        wrapped = nn.parallel.DistributedDataParallel(model)
        for _ in range(2):
            wrapped(**batches[torch.distributed.get_rank()]).loss.backward()
            (sum(twin(**batch).loss for batch in batches) / 2).backward()
        assert_same_gradients(model, twin)


@pytest.mark.extended
def test_ddp():
    run_ranks(2, "torch", train_every_family)

"""FusedAdam, fuse_norms and MixedPrecision with Hugging Face models and their Trainer."""

import copy
import math

import pytest
import torch

from halfstep.amp import MixedPrecision
from halfstep.normalization import fuse_norms
from halfstep.optimizers import FusedAdam
from tests.optimizers.reference import assert_identical

transformers = pytest.importorskip("transformers")

VOCABULARY, STEPS = 5000, 4
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def bert():
    torch.manual_seed(0)
    dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return transformers.BertForMaskedLM(transformers.BertConfig(**SIZES, **dropout))


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES))


def train(model, kind, folder, device, resume=None):
    tokens = torch.randint(20, (4 * STEPS, 8), generator=torch.Generator().manual_seed(0))
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=STEPS,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        save_steps=2,
        logging_steps=1,
        use_cpu=device.type == "cpu",
        report_to=[],
        disable_tqdm=True,
    )
    options = {"lr": 0.01, "eps": 1e-3, "weight_decay": 0.1}
    trainer = transformers.Trainer(
        model,
        arguments,
        train_dataset=[{"input_ids": row, "labels": row} for row in tokens],
        optimizer_cls_and_kwargs=(kind, options),
    )
    trainer.train(resume_from_checkpoint=resume)
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def test_trainer_follows_its_run_with_torch_s_own_ops(backend, tmp_path):
    ours, theirs = fuse_norms(bert()), bert()
    losses = train(ours, FusedAdam, tmp_path / "ours", backend.device)
    backend.assert_ran("optimizers/adam", "normalization/forward", "normalization/backward")
    expected = train(theirs, torch.optim.AdamW, tmp_path / "theirs", backend.device)
    assert losses == pytest.approx(expected, rel=1e-5)
    assert losses[-1] < losses[0]
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_trainer_resumes_bit_for_bit(backend, tmp_path, dtype):
    unbroken, resumed = (fuse_norms(bert().to(dtype)) for _ in range(2))
    train(unbroken, FusedAdam, tmp_path / "first", backend.device)
    checkpoint = str(tmp_path / "first/checkpoint-2")
    train(resumed, FusedAdam, tmp_path / "second", backend.device, resume=checkpoint)
    assert_identical(resumed.state_dict(), unbroken.state_dict())
    backend.assert_ran("optimizers/adam")


@pytest.mark.extended
def test_o2_model_s_own_loss_over_8192_targets_is_finite():
    model, tokens = bert(), torch.randint(VOCABULARY, (256, 32))
    mp = MixedPrecision(model, FusedAdam(model.parameters()), "O2", loss_scale=1024)
    output = model(input_ids=tokens, labels=tokens)
    assert isinstance(output, transformers.modeling_outputs.MaskedLMOutput)
    assert output.loss.item() == pytest.approx(math.log(VOCABULARY), rel=0.01)
    mp.backward(output.loss)
    assert 0 < mp.step().grad_norm < math.inf


@pytest.mark.parametrize("make", [bert, llama])
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_model_trains_with_gradient_checkpointing_and_is_exported(make, level, tmp_path):
    model, tokens = make(), torch.randint(VOCABULARY, (2, 8))
    batch = {"input_ids": tokens, "attention_mask": tokens > 1000, "labels": tokens}
    plain = copy.deepcopy(model)
    expected = plain(**batch).loss
    expected.backward()
    model.gradient_checkpointing_enable()
    mp = MixedPrecision(model, FusedAdam(model.parameters()), level, loss_scale=1024)
    loss = model(**batch).loss
    mp.backward(loss)
    norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), math.inf)
    assert loss.item() == pytest.approx(expected.item(), rel=2**-9)
    assert mp.step().grad_norm.item() == pytest.approx(norm.item(), rel=2**-7)

    model.save_pretrained(tmp_path, state_dict=mp.fp32_state_dict())
    opened = type(plain).from_pretrained(tmp_path, dtype=torch.float32)
    assert opened.config.architectures == [type(plain).__name__]
    assert_identical(list(opened.parameters()), list(mp.master_params()))

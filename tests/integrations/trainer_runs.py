"""Short runs of transformers' Trainer and of ours, on 4.57 and on 5."""

import pytest
import torch

transformers = pytest.importorskip("transformers")

from halfstep.integrations.transformers import Trainer  # noqa: E402

STEPS = 6
TOKENS = torch.randint(3, 30, (24, 6), generator=torch.Generator().manual_seed(0))
DATA = [{"input_ids": row, "labels": row[0] % 3} for row in TOKENS]
TEXT = [{"input_ids": row, "labels": row} for row in TOKENS]
SIZES = {
    "vocab_size": 30,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 8,
    "initializer_range": 0.2,
}
# Each of these changes the result. So large an epsilon makes it depend on the gradients' size.
ARGUMENTS = {
    "max_steps": STEPS,
    "per_device_train_batch_size": 3,
    "gradient_accumulation_steps": 2,
    "learning_rate": 0.02,
    "adam_beta1": 0.8,
    "adam_beta2": 0.9,
    "adam_epsilon": 0.03,
    "weight_decay": 0.3,
    "max_grad_norm": 0.5,
    "lr_scheduler_type": "cosine",
    "warmup_steps": 1,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": [],
    "disable_tqdm": True,
    "dataloader_pin_memory": False,
}


def bert(dropout=0.0, seed=0, **sizes):
    torch.manual_seed(seed)
    rates = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    config = transformers.BertConfig(**SIZES | sizes, **rates, num_labels=3)
    return transformers.BertForSequenceClassification(config)


def llama():
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES))


def t5():
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_ff": 32, "d_kv": 8, "num_layers": 1, "num_heads": 2}
    sizes["feed_forward_proj"] = "gated-gelu"  # a rounding can switch a ReLU, and its gradient
    config = transformers.T5Config(
        vocab_size=30, **sizes, dropout_rate=0.0, decoder_start_token_id=0
    )
    return transformers.T5ForConditionalGeneration(config)


def with_lora(model, **options):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, **options))


def build(model, folder, device, kind=Trainer, keywords=(), data=DATA, **arguments):
    is_seq2seq = issubclass(kind, transformers.Seq2SeqTrainer)
    make = transformers.Seq2SeqTrainingArguments if is_seq2seq else transformers.TrainingArguments
    args = make(str(folder), use_cpu=torch.device(device).type == "cpu", **ARGUMENTS | arguments)
    return kind(model, args, train_dataset=data, eval_dataset=data[:8], **dict(keywords))


def train(*args, resume=None, **kwargs):
    trainer = build(*args, **kwargs)
    trainer.train(resume_from_checkpoint=resume and str(resume))
    return trainer


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]

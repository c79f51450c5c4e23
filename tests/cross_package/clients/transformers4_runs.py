"""transformers 4: its Trainer on a small BERT, and T5 loaded from a folder. One batch each."""

import math
import tempfile

import torch
import transformers

from tests.cross_package.clients.baseline import report

STEPS = 12


def tokens():
    torch.manual_seed(1)
    return torch.randint(2, 50, (8, 8))


def train_bert(folder, device="cpu", steps=STEPS, resume=None, **arguments):
    """Return the losses of the steps that were not skipped, and the Trainer."""
    rows = [{"input_ids": ids, "labels": ids[0] % 4} for ids in tokens()]
    torch.manual_seed(0)
    config = transformers.BertConfig(50, 40, 2, 2, 64, "gelu", 0.0, 0.0, num_labels=4)
    model = transformers.BertForSequenceClassification(config)
    options = transformers.TrainingArguments(
        str(folder),
        max_steps=steps,
        learning_rate=3e-3,
        weight_decay=0.01,
        lr_scheduler_type="constant",
        logging_steps=1,
        save_steps=STEPS,
        use_cpu=str(device) == "cpu",
        disable_tqdm=True,
        report_to=[],
        **arguments,
    )
    trainer = transformers.Trainer(model, options, train_dataset=rows)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train(resume_from_checkpoint=resume)
    history = trainer.state.log_history
    return [
        log["loss"] for log in history if math.isfinite(log.get("grad_norm", math.nan))
    ], trainer


def load_t5(folder, dtype):
    """In fp16, from_pretrained keeps some layers in fp32, and so the residual stream too."""
    torch.manual_seed(0)
    config = transformers.T5Config(50, 40, 20, 64, 2, 2, 2, dropout_rate=0.0)
    config.decoder_start_token_id = 0
    transformers.T5ForConditionalGeneration(config).save_pretrained(folder)
    return transformers.T5ForConditionalGeneration.from_pretrained(folder, dtype=dtype)


def train_t5(model, optimizer, backward):
    losses, ids = [], tokens().to(model.device)
    for _ in range(STEPS):
        loss = model(input_ids=ids, labels=ids.flip(1)).loss
        backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        t5 = load_t5(folder, torch.float32)
        adam = torch.optim.AdamW(t5.parameters(), 3e-3, weight_decay=0)
        report(
            bert=train_bert(folder, optim="adamw_torch")[0],
            t5=train_t5(t5, adam, torch.Tensor.backward),
        )

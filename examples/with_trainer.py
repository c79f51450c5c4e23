"""Fine-tune a classifier with transformers' Trainer: python examples/with_trainer.py [MODEL]"""

import sys
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, TrainingArguments

from halfstep.integrations.transformers import Trainer  # was: from transformers import Trainer

MODEL = sys.argv[1] if len(sys.argv) > 1 else "google/bert_uncased_L-2_H-128_A-2"

# Put your own (text, class) pairs here.
THINGS = ["film", "book", "meal", "room", "music", "long train ride", "view from the top floor"]
OPINIONS = [["awful", "dull", "a waste of time"], ["great", "lovely", "worth every penny"]]
rows = [
    (f"the {thing} was {opinion}", label)
    for thing in THINGS
    for label, opinions in enumerate(OPINIONS)
    for opinion in opinions
]
training, held_out = rows[:-6], rows[-6:]

torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(MODEL)
model = AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=2)


def encode(some: list[tuple[str, int]]) -> Any:
    return [{**tokenizer(text, truncation=True, max_length=64), "label": c} for text, c in some]


args = TrainingArguments(
    "classifier",
    fp16=True,  # on a CPU too
    learning_rate=3e-4,
    num_train_epochs=10,
    per_device_train_batch_size=6,
    logging_steps=12,
    report_to=[],
)
# It fuses the model, and trains it in mixed precision with FusedAdam.
trainer = Trainer(
    model,
    args,
    train_dataset=encode(training),
    eval_dataset=encode(held_out),
    processing_class=tokenizer,
)
trainer.train()

print(f"held-out loss: {trainer.evaluate()['eval_loss']:.4f}")
trainer.save_model()

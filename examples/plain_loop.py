"""Fine-tune a text classifier in a plain loop: python examples/plain_loop.py [MODEL]"""

import sys

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from halfstep.amp import MixedPrecision
from halfstep.models import fuse
from halfstep.optimizers import FusedAdam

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
device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(MODEL)
model = AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=2).to(device)


def collate(some: list[tuple[str, int]]) -> dict[str, torch.Tensor]:
    texts, labels = zip(*some, strict=True)
    batch = tokenizer(
        list(texts), padding=True, truncation=True, max_length=64, return_tensors="pt"
    )
    return {**batch.to(device), "labels": torch.tensor(labels, device=device)}


fuse(model)  # the same results from fewer, faster kernels
optimizer = FusedAdam(model.parameters(), lr=3e-4, weight_decay=0.01)  # was: torch.optim.AdamW
mp = MixedPrecision(model, optimizer, max_grad_norm=1.0)  # fp16 compute, fp32 weights

model.train()
for epoch in range(10):
    for indices in torch.randperm(len(training)).split(6):
        loss = model(**collate([training[index] for index in indices])).loss
        mp.backward(loss)  # was: loss.backward()
        mp.step()  # was: clip_grad_norm_(...); optimizer.step(); optimizer.zero_grad()
    print(f"epoch {epoch + 1}: loss {loss.item():.4f}")

with torch.no_grad():
    print(f"held-out loss: {model.eval()(**collate(held_out)).loss.item():.4f}")
model.save_pretrained("classifier")
tokenizer.save_pretrained("classifier")

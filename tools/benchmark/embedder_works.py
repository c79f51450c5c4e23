"""An embedder, its pairs of texts, and sentence-transformers' trainer taken one step at a time."""

import copy
import csv
import random
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import sentence_transformers
import torch
import transformers
from accelerate.state import AcceleratorState
from sentence_transformers.sentence_transformer import losses, modules
from torch import Tensor

from halfstep.integrations.sentence_transformers import SentenceTransformerTrainer
from tools.benchmark.models import Model

Pairs = Sequence[Sequence[str]]

MINILM = Model(
    "all-MiniLM-L6-v2",
    "BertModel",
    {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6},
)
PAIRS_A_BATCH = 32
_LOSS_SCALE = 1024.0  # static, so that no timed step is a skipped one
_SPECIAL_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")

# The token counts, under this model's tokenizer, of both columns of three shuffled batches from the
# training set of the STS benchmark (Cer, Diab, Agirre, Lopez-Gazpio and Specia). By their share of
# padding, they are the middle ones of each third of its batches.
STS_LENGTHS = (
    (
        (7, 13, 14, 9, 7, 13, 7, 11, 12, 26, 19, 11, 29, 20, 27, 10,
         14, 10, 12, 9, 12, 12, 27, 8, 22, 8, 14, 12, 7, 36, 15, 21),
        (10, 9, 21, 12, 8, 10, 7, 11, 14, 33, 19, 9, 28, 18, 18, 9,
         15, 8, 12, 12, 16, 13, 30, 12, 22, 11, 11, 8, 7, 37, 14, 22),
    ),
    (
        (13, 8, 11, 17, 9, 24, 8, 13, 14, 13, 38, 10, 12, 9, 24, 24,
         12, 11, 16, 9, 9, 7, 11, 9, 16, 10, 9, 11, 14, 15, 11, 20),
        (10, 9, 11, 18, 12, 20, 7, 12, 13, 18, 37, 8, 9, 9, 34, 21,
         16, 11, 17, 10, 10, 7, 12, 7, 13, 11, 10, 11, 14, 13, 10, 21),
    ),
    (
        (29, 8, 10, 10, 11, 25, 9, 10, 14, 14, 10, 10, 21, 17, 14, 15,
         24, 11, 12, 9, 11, 25, 12, 30, 14, 19, 8, 8, 12, 15, 12, 13),
        (36, 11, 11, 10, 16, 22, 12, 9, 15, 15, 9, 15, 20, 18, 14, 11,
         23, 12, 16, 9, 9, 23, 14, 36, 14, 21, 9, 9, 12, 11, 11, 12),
    ),
)  # fmt: skip


def random_embedder(model: Model) -> Any:
    """With random weights, and a tokenizer for which "w0", "w1" and so on are one token each."""
    encoder = model.build()
    count = encoder.config.vocab_size - len(_SPECIAL_TOKENS)
    tokens = [*_SPECIAL_TOKENS, *(f"w{index}" for index in range(count))]
    with tempfile.TemporaryDirectory() as folder:
        encoder.save_pretrained(folder)
        Path(folder, "vocab.txt").write_text("\n".join(tokens))
        transformers.BertTokenizer.from_pretrained(folder).save_pretrained(folder)
        transformer = copy.deepcopy(modules.Transformer(folder))  # out of the mapped file
    parts = [transformer, modules.Pooling(encoder.config.hidden_size), modules.Normalize()]
    return sentence_transformers.SentenceTransformer(
        modules=parts, device="cpu", local_files_only=True
    )


def random_pairs(embedder: Any, lengths: Sequence[Sequence[Sequence[int]]]) -> Pairs:
    """For a ``random_embedder``. The lengths are by batch and column, and count [CLS] and [SEP]."""
    draw, words = random.Random(0), len(embedder.tokenizer) - len(_SPECIAL_TOKENS)
    return [
        [" ".join(f"w{draw.randrange(words)}" for _ in range(length - 2)) for length in pair]
        for columns in lengths
        for pair in zip(*columns, strict=True)
    ]


def read_pairs(path: Path) -> Pairs:
    """The first two columns of a CSV file, shuffled."""
    with path.open(newline="", encoding="utf-8") as file:
        pairs = [row[:2] for row in csv.reader(file) if len(row) > 1]
    return random.Random(0).sample(pairs, len(pairs))


class Training:
    """A copy of the embedder in a trainer, under MultipleNegativesRankingLoss and fused AdamW."""

    def __init__(self, embedder: Any, device: torch.device, dtype: torch.dtype, ours: bool) -> None:
        AcceleratorState._reset_state(reset_partial_state=True)  # it keeps one setup for a process
        self.model = copy.deepcopy(embedder).to(device)
        with tempfile.TemporaryDirectory() as folder:
            args = sentence_transformers.SentenceTransformerTrainingArguments(
                folder,
                use_cpu=device.type == "cpu",
                fp16=dtype is torch.float16,
                bf16=dtype is torch.bfloat16,
                optim="adamw_torch_fused",
                learning_rate=2e-5,
                report_to=[],
            )
            args._n_gpu = min(args.n_gpu, 1)  # or it would use DataParallel
            options = {"loss_scale": _LOSS_SCALE} if ours and dtype is torch.float16 else {}
            stock = sentence_transformers.SentenceTransformerTrainer
            kind = SentenceTransformerTrainer if ours else stock
            loss = losses.MultipleNegativesRankingLoss(self.model)
            self.trainer: Any = kind(self.model, args, loss=loss, **options)
        # What `train` does before its loop. Contenders take turns, so none can own that loop.
        trainer = self.trainer
        trainer.create_optimizer()
        prepared = trainer.accelerator.prepare(trainer._wrap_model(self.model), trainer.optimizer)
        trainer.model_wrapped, trainer.optimizer = prepared
        trainer.current_gradient_accumulation_steps = 1

    def tokenize(self, pairs: Pairs) -> dict[str, Any]:
        rows = [{"anchor": first, "positive": second} for first, second in pairs]
        return self.trainer.data_collator(rows)  # type: ignore[no-any-return]

    def forward_and_backward(self, batch: dict[str, Any]) -> Tensor:
        return self.trainer.training_step(self.trainer.model_wrapped, batch)  # type: ignore[no-any-return]

    def update(self) -> None:
        trainer = self.trainer
        trainer.accelerator.clip_grad_norm_(self.model.parameters(), trainer.args.max_grad_norm)
        trainer.optimizer.step()
        self.model.zero_grad()

    def step(self, pairs: Pairs) -> None:
        self.forward_and_backward(self.tokenize(pairs))
        self.update()

    def loss_without_dropout(self, pairs: Pairs) -> Tensor:
        return self.trainer.prediction_step(self.model.eval(), self.tokenize(pairs), True)[0]  # type: ignore[no-any-return]

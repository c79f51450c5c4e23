"""sentence-transformers' trainers, with halfstep's fused models, mixed precision and FusedAdam."""

from halfstep.integrations.sentence_transformers._trainers import (
    CrossEncoderTrainer,
    SentenceTransformerTrainer,
)

__all__ = ["CrossEncoderTrainer", "SentenceTransformerTrainer"]

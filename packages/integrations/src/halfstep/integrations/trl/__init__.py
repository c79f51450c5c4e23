"""TRL's trainers, with halfstep's fused models and head, mixed precision and FusedAdam."""

from halfstep.integrations.trl._trainers import DPOTrainer, SFTTrainer

__all__ = ["DPOTrainer", "SFTTrainer"]

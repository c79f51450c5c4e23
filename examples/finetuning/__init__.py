"""The parts of finetune_bert.py."""

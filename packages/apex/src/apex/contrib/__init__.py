"""What Apex built only on request: ``multihead_attn``, ``optimizers`` and ``xentropy``."""

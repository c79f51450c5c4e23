"""What amp and the optimizers share: how state is stored, checked, loaded and stepped."""

"""Matrix products on a CPU, for the PyTorch path."""

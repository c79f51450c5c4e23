"""Matrix products on a CPU, for the PyTorch path. Imports only core's helpers."""

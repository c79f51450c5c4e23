"""Where each weight's fp32 value is kept. Imports only from kernels and forward."""

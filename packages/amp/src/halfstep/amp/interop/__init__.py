"""DDP, AveragedModel and replaced parameters. Imports only from forward and weights."""

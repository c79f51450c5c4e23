"""How amp and the optimizers store, check, load and step state. Imports only core's helpers."""

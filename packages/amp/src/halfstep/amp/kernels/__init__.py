"""Gradient norms and a step's scalars, on each backend. Imports no other folder of amp."""

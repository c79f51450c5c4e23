"""Casts a model and runs its forward in 16 bits. Imports no other folder of amp."""

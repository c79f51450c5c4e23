"""Finds and shows overflow. It may import all of amp, and nothing in amp imports it."""

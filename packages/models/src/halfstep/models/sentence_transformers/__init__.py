"""Lets a SentenceTransformer's encoder skip padding. It never imports sentence-transformers."""

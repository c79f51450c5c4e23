"""Checks the kernels on a GPU. ``__main__.py`` has the command line."""

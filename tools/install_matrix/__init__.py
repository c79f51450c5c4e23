"""Installs halfstep in every supported way. ``__main__.py`` has the command line."""

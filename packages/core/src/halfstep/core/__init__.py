"""What halfstep's own packages share. None of it is for users: they pin core's exact version.

``op``, ``backends`` and ``_backend_mode`` choose and run a backend, and import the cuda folder. The
other modules here are helpers, which import only each other. Any folder may import the helpers.
"""

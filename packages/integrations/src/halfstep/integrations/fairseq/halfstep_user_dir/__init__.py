"""What fairseq imports for ``--user-dir``."""

from halfstep.integrations.fairseq import enable

enable()

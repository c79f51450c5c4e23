"""What only the pickles of earlier releases need. ``halfstep._finder`` reads this."""

MOVED = {
    "halfstep.core._subclass": "halfstep.core.subclass",
    "halfstep.core.saved_digits": "halfstep.core.optimizer_state.saved_precision",
}

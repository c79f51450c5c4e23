"""What only the pickles of earlier releases need. ``halfstep._finder`` reads this."""

from apex.amp._accumulator import GradientAccumulator

MOVED = {"apex.amp._stash": "apex.amp._accumulator"}
REPLACED = {"apex.amp._stash:Stash": GradientAccumulator}

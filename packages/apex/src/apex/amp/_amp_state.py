"""What the last call of ``initialize`` set up. As in Apex, there is one for the process."""

import dataclasses

from apex.amp._options import Options
from apex.amp.scaler import LossScaler


@dataclasses.dataclass
class AmpState:
    opt_properties: Options | None = None
    loss_scalers: list[LossScaler] = dataclasses.field(default_factory=list)
    verbosity: int = 1
    casts_disabled: bool = False


_amp_state = AmpState()

"""What only the pickles of earlier releases need. ``halfstep._finder`` reads this."""

from halfstep.amp.step.engine import GradientCheck
from halfstep.amp.step.scale_state import ScaleState

_SUCCESSORS = {
    "_averaging": "interop.averaging",
    "_cast_model": "weights.cast_model",
    "_exact_methods": "weights.exact_methods",
    "_exact_weights": "weights.exact_weights",
    "_function_mode": "forward.function_mode",
    "_guard": "step.guard",
    "_join": "interop.ddp",
    "_masters": "weights.masters",
    "_measure": "kernels.norms",
    "_mixed_precision": "mixed_precision",
    "_scale": "step.scale_state",
    "_scaler": "scaler",
    "_verdict": "step.engine",
    "_wrap": "forward.wrap",
    "engine": "step.engine",
    "masters": "weights.masters",
    "policy": "forward.policy",
    "scale_state": "step.scale_state",
    "tensor_norms": "kernels.norms",
}
MOVED = {f"halfstep.amp.{old}": f"halfstep.amp.{new}" for old, new in _SUCCESSORS.items()}
REPLACED = {"halfstep.amp._scale:Scale": ScaleState, "halfstep.amp._verdict:Verdict": GradientCheck}

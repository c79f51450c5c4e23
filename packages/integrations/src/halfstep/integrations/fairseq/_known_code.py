"""Tells whether a module runs the code of fairseq that the fused code was written from.

People subclass fairseq's classes, patch them, and edit a checkout in place. A hash of each
function's source notices the last two alike. ``source_hash`` gives the hash of a new version.
"""

import ast
import functools
import inspect
import sys
import textwrap
from types import CodeType
from typing import Any

from fairseq import criterions, models, modules, utils  # type: ignore[attr-defined]
from fairseq.criterions import label_smoothed_cross_entropy as smoothed
from fairseq.criterions.cross_entropy import CrossEntropyCriterion
from fairseq.criterions.masked_lm import MaskedLmLoss
from fairseq.criterions.sentence_prediction import SentencePredictionCriterion
from fairseq.models import bart, roberta, transformer
from fairseq.models.transformer_lm import TransformerLanguageModel
from fairseq.modules import transformer_layer
from torch import nn

from halfstep.core.subclass import original_class
from halfstep.core.torch_private import has_call_hooks
from halfstep.models.layers import CannotFuse, hash_of
from halfstep.normalization import FusedLayerNorm

Code = dict[tuple[Any, str], str]  # hashes, by a function's class or Python module and its name

# The methods that fused code stands in for or relies on. A subclass inherits its bases' entries.
# A second hash is of PyPI's 0.12.2, whose sinusoidal table has none: its forward also casts it.
_METHODS: dict[type, dict[str, str]] = {
    models.BaseFairseqModel: {"get_targets": "595fee3727"},
    models.FairseqLanguageModel: {"forward": "5f7ffe60da"},
    transformer.TransformerModelBase: {"forward": "d7045b955e"},
    bart.BARTModel: {"forward": "ff21714ba7"},
    roberta.RobertaModel: {"forward": "edc3440b35"},
    roberta.RobertaEncoder: {
        "forward": "5de0a6dbf0",
        "extract_features": "eb17f22fdc",
        "output_layer": "9540e5479d",
    },
    roberta.RobertaLMHead: {"forward": "e9bf4ee0c7"},
    roberta.RobertaClassificationHead: {"forward": "7256928c3d"},
    transformer.TransformerEncoderBase: {
        "forward": "94a2884f8f",
        "forward_scriptable": "d02f60d810 efc2b51466",
        "forward_embedding": "5e7379f4a3",
    },
    transformer.TransformerDecoderBase: {
        "forward": "50119fa336",
        "extract_features": "00263c6506",
        "extract_features_scriptable": "c6ec2d06bd",
        "buffered_future_mask": "5e35da84c6",
        "output_layer": "db49e024b8",
    },
    transformer_layer.TransformerEncoderLayerBase: {
        "forward": "a32fff3247 59304636c8",
        "residual_connection": "cb2914cd65",
    },
    transformer_layer.TransformerDecoderLayerBase: {
        "forward": "fd67943bcb",
        "residual_connection": "cb2914cd65",
    },
    modules.MultiheadAttention: {
        "forward": "dea815c80c 32da3a5060",
        "apply_sparse_mask": "e8f2e812bc",
    },
    modules.FairseqDropout: {"forward": "8eb5377bf4"},
    modules.LayerDropModuleList: {"__iter__": "511c984d54"},
    modules.LearnedPositionalEmbedding: {"forward": "83d24a1899"},
    modules.SinusoidalPositionalEmbedding: {"forward": "f292de3f71"},
    CrossEntropyCriterion: {"forward": "767f8f8d34", "compute_loss": "6a6276842c"},
    smoothed.LabelSmoothedCrossEntropyCriterion: {
        "forward": "0ab3bd6202",
        "compute_loss": "626ce7e4e3",
        "compute_accuracy": "0d1ea2ebb8",
        "get_lprobs_and_target": "3ccc03990b",
    },
    MaskedLmLoss: {"forward": "d5a68a1523"},
    SentencePredictionCriterion: {"forward": "40270cd358 e4fd9222f0"},
}
# What those call. fairseq has another cross-entropy where it finds Apex.
_FUNCTIONS: dict[type, Code] = {
    modules.MultiheadAttention: {(utils, "softmax"): "daacbfc6c7"},
    CrossEntropyCriterion: {(utils, "log_softmax"): "c29d726829"},
    smoothed.LabelSmoothedCrossEntropyCriterion: {
        (utils, "log_softmax"): "c29d726829",
        (smoothed, "label_smoothed_nll_loss"): "74f0b7f054",
    },
    MaskedLmLoss: {(modules, "cross_entropy"): "8f0298b3aa 4a32f45c02"},
}
# Each leads from a model's output to the log-softmax of its first item.
_NORMALIZERS = "ea8e3d2336 3c116f28df 20a77476b0 04bee4a171"
ACTIVATIONS = {"7051a5e121": "gelu", "50bd473082": "gelu_tanh"}
CHECKPOINT = "42c80d0adb"

# These change only how the module is built.
_SUBCLASSES = (
    transformer.TransformerModel, transformer.TransformerEncoder, transformer.TransformerDecoder,
    TransformerLanguageModel, modules.TransformerEncoderLayer, modules.TransformerDecoderLayer,
)  # fmt: skip
# fairseq has a norm of its own only where it finds Apex.
_APEX_NORM = getattr(sys.modules["fairseq.modules.layer_norm"], "FusedLayerNorm", FusedLayerNorm)
NORMS = (nn.LayerNorm, FusedLayerNorm, _APEX_NORM)
_PLAIN = (nn.Linear, nn.Embedding, nn.ModuleList, *NORMS)


def check_known(name: str, module: nn.Module, *kinds: type, own_forward: bool = False) -> None:
    """Raise CannotFuse unless the module is one of these kinds, and fused code can skip its call.

    ``own_forward`` allows a forward on the instance, which the caller must check.
    """
    if reason := why_unknown(module, *kinds, own_forward=own_forward):
        raise CannotFuse(f"{name}: {reason}")
    if has_call_hooks(module):
        raise CannotFuse(f"{name} has a hook")


def is_known(module: nn.Module, *kinds: type) -> bool:
    return not (why_unknown(module, *kinds) or has_call_hooks(module))


def why_unknown(module: nn.Module, *kinds: type, own_forward: bool = False) -> str | None:
    """Why the module's own code, without its children's, may compute anything. Or None."""
    # Only models and criteria have overrides of ours.
    is_ours = isinstance(module, (models.BaseFairseqModel, criterions.FairseqCriterion))
    kind: Any = original_class(module) if is_ours else type(module)
    if not issubclass(kind, kinds) or not (kind in _METHODS or kind in _SUBCLASSES + _PLAIN):
        return f"halfstep does not know {kind.__name__}"
    for (owner, name), hashes in code_run_by(kind).items():
        if owner is kind and name in vars(module) and not (own_forward and name == "forward"):
            return f"its {name} has been replaced"
        function = getattr(owner, name)
        if not (source_hash(function) in hashes.split() if hashes else _is_own(function, kind)):
            return patched(owner, name)
    return None


def patched(owner: Any, name: str) -> str:
    return f"{owner.__name__}.{name} has been patched, or is of another release"


@functools.cache
def code_run_by(kind: type) -> Code:
    """The code that matters in a call of this class. torch's and halfstep's has no hash."""
    code: Code = {(kind, "forward"): ""} if kind in _PLAIN and kind is not nn.ModuleList else {}
    for base in reversed(kind.__mro__):
        code |= {(kind, name): hashes for name, hashes in _METHODS.get(base, {}).items()}
    return code | _FUNCTIONS.get(kind, {})


def is_log_softmax(method: Any) -> bool:
    """Whether a ``get_normalized_probs``, plain or scriptable, is one of fairseq's usual ones."""
    return source_hash(method) in _NORMALIZERS.split()


def source_hash(function: Any) -> str | None:
    """Of the function itself, and not of one that it wraps. None if it has no source."""
    code = getattr(function, "__code__", None)
    return hash_of_code(code) if isinstance(code, CodeType) else None


@functools.lru_cache(256)
def hash_of_code(code: CodeType) -> str | None:
    try:
        return hash_of(ast.parse(textwrap.dedent(inspect.getsource(code))).body)
    except (OSError, SyntaxError):
        return None


def is_torchs(function: Any) -> bool:
    """Whether its code is torch's. ``functools.wraps`` overwrites ``__module__``."""
    return str(getattr(function, "__globals__", {}).get("__name__")).startswith("torch.")


def _is_own(function: Any, kind: type) -> bool:
    return getattr(function, "__globals__", None) is vars(sys.modules[kind.__module__])

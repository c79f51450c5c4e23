"""Checks a release of transformers that halfstep does not know, the first time that it is used.

A small model is built from the user's configuration, with random weights in float64. It must give
the same outputs and gradients fused as it does unfused. The user's own model is not run, so its
gradients, hooks and random numbers are untouched, and its dtype does not blur the comparison.
"""

import contextvars
import copy
import itertools
import threading
import warnings
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from halfstep.core.subclass import add_override, forward_overrides, original_class
from halfstep.core.torch_private import global_call_hooks, tree_leaves
from halfstep.models.huggingface.modules import attention_of
from halfstep.models.huggingface.trial_calls import EVALUATES, WORDS
from halfstep.models.layers.refusal import CannotFuse

Inputs = Callable[[Any], Iterable[dict[str, Any]]]

_TOLERANCE = 1e-4  # transformers computes softmaxes, norms and losses in fp32 for any model
_WIDTH, _HEAD_SIZE, _INNER_WIDTH = 16, 8, 20
# The known dropout rates are built with this value, which then shows where they are kept. A rate of
# another name that is read without a module stays on, and fails the trial.
_RATE = 0.123
_RATES = (
    "attention_dropout", "attention_probs_dropout_prob", "dropout_rate", "dropout",
    "activation_dropout", "encoder_layerdrop", "decoder_layerdrop",
)  # fmt: skip
# Each configuration has only some of these. The count of layers stays, since layers may differ.
_SMALL = {
    "vocab_size": WORDS, "hidden_size": _WIDTH, "embedding_size": _WIDTH // 2,
    "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": _HEAD_SIZE, "d_kv": _HEAD_SIZE,
    **dict.fromkeys(("intermediate_size", "hidden_dim", "d_ff", "n_inner"), _INNER_WIDTH),
    "encoder_ffn_dim": _INNER_WIDTH, "decoder_ffn_dim": _INNER_WIDTH, "decoder_attention_heads": 2,
    "decoder_vocab_size": WORDS, "num_mel_bins": 3, "max_source_positions": 9,
    "apply_spec_augment": False, "attention_head_size": _HEAD_SIZE, "pooler_hidden_size": _WIDTH,
    "position_buckets": 4, "max_relative_positions": 6,
    "image_size": 6, "patch_size": 2, "mlp_ratio": 5, "drop_path_rate": 0.0,
    "moe_intermediate_size": _INNER_WIDTH, "shared_expert_intermediate_size": _INNER_WIDTH,
    "num_experts": 3, "num_experts_per_tok": 2, "_experts_implementation": "eager",
    "local_attention": 4, "num_labels": 2, "problem_type": None, **dict.fromkeys(_RATES, _RATE),
}  # fmt: skip

_running = contextvars.ContextVar("running", default=False)
_one_at_a_time = threading.Lock()  # since a trial borrows torch's generator
_verdicts: dict[object, str | None] = {}


def is_running() -> bool:
    return _running.get()


def why_different(module: Any, inputs: Inputs, methods: Sequence[tuple[Any, str]]) -> str | None:
    """How the fused forward of a module like this one differs from its own, or None."""
    if is_running():
        return None
    if global_call_hooks():
        return "a hook on every module would see the trial"
    config = _small_config(module.config) if hasattr(module, "config") else None
    code = [getattr(*method) for method in methods]
    key = original_class(module), config and repr(vars(config)), *code
    with _one_at_a_time:
        if key not in _verdicts:
            # A new thread is outside the caller's autocast, no_grad, modes and saved-tensor hooks.
            with (
                ThreadPoolExecutor(1) as thread,
                torch.random.fork_rng([]),
                warnings.catch_warnings(),
            ):
                warnings.simplefilter("ignore")
                _verdicts[key] = thread.submit(_verdict, module, config, inputs).result()
    return _verdicts[key]


def _verdict(module: Any, config: Any, inputs: Inputs) -> str | None:
    _running.set(True)
    torch.default_generator.manual_seed(0)
    try:
        plain = _randomised(original_class(module)(config or _WIDTH))
        fused, rates = copy.deepcopy(plain), _rates_in(plain)
        _fuse_like(module, fused)

        def set_rate(path: str, name: str, value: float) -> None:
            for twin in (plain, fused):
                setattr(attrgetter(path)(twin) if path else twin, name, value)

        for place in rates:
            set_rate(*place, 0.0)
        for call in (calls := [*inputs(plain)]):
            if reason := _compare(plain, fused, call):
                return reason
        # A rate of 1 is not random, and shows where each dropout applies. One layer will do.
        for path, name in rates:
            if {part for part in path.split(".") if part.isdigit()} <= {"0"}:
                set_rate(path, name, 1.0)
                if reason := _compare(plain, fused, calls[0]):
                    return f"{reason} under {path}.{name}"
                set_rate(path, name, 0.0)
        for twin in (plain, fused):
            _enlarge_an_activation(twin)
        if reason := _compare(plain, fused, calls[0]):
            return f"{reason} on large values"
    except CannotFuse as reason:
        return str(reason)
    except Exception as error:  # new code may fail in any way, and the user's model must still run
        return f"a trial of it raised {error!r}"
    return None


def _small_config(real: Any) -> Any:
    config, tokens = copy.deepcopy(real), itertools.cycle(range(2, WORDS))
    for name, value in vars(real).items():
        if name.endswith("_token_id") and value is not None:
            setattr(config, name, 1 if name == "pad_token_id" else next(tokens))
        if name.startswith("rope_") and isinstance(value, dict):
            for key, factors in value.items():
                if type(factors) is list:  # one for each pair of a head's features
                    getattr(config, name)[key] = factors[: _HEAD_SIZE // 2]
    for name, value in _SMALL.items():
        if hasattr(config, name):
            setattr(config, name, value)
    if vars(config).get("sliding_window"):
        config.sliding_window = 3
    if hasattr(config, "relative_attention_max_distance"):  # MPNet lacks it, and needs 32 buckets
        config.relative_attention_num_buckets, config.relative_attention_max_distance = 8, 6
    if attention_of(config) != "eager":  # the others need a GPU
        setattr(config, "_attn_implementation", "sdpa")  # noqa: B010
    return config


def _randomised(twin: nn.Module) -> nn.Module:
    with torch.no_grad():
        for parameter in twin.double().parameters():  # ones and zeros would hide a lost term
            if parameter.dim() > 1:
                parameter.normal_(0, parameter.shape[-1] ** -0.5)
            else:
                parameter.add_(torch.randn_like(parameter), alpha=0.2)
        if hasattr(twin, "final_logits_bias"):  # a buffer of zeros
            twin.get_buffer("final_logits_bias").normal_()
    return twin


def _enlarge_an_activation(twin: nn.Module) -> None:
    """Trained models have outliers, so a release that clips them must fail."""
    for each in twin.modules():
        if isinstance(each, nn.Linear) and each.out_features % _INNER_WIDTH == 0:
            each.weight.detach().mul_(1000)
            return


def _rates_in(twin: nn.Module) -> list[tuple[str, str]]:
    """Where the model keeps a dropout rate: the path of the object, and the attribute."""
    holders = [
        *twin.named_modules(),
        *([("config", twin.config)] if hasattr(twin, "config") else []),
    ]
    return [
        (path, name)
        for path, holder in holders
        for name, value in vars(holder).items()
        if (type(value) is float and value == _RATE) or (name == "p" and type(holder) is nn.Dropout)
    ]


def _fuse_like(module: nn.Module, twin: nn.Module) -> None:
    (override,) = (
        o for o in forward_overrides(module) if o.__module__.startswith("halfstep.models")
    )
    fused = {
        original_class(each) for each in module.modules() if override in forward_overrides(each)
    }
    for each in twin.modules():
        if original_class(each) in fused:
            add_override(each, override)


def _compare(plain: nn.Module, fused: nn.Module, call: dict[str, Any]) -> str | None:
    call = dict(call)
    for twin in (plain, fused):
        twin.train(EVALUATES not in call)
    call.pop(EVALUATES, None)
    try:
        expected = plain(**call)
    except TypeError:  # this release lacks an argument, so no user passes it
        if "num_items_in_batch" in call:
            return None
        raise
    actual = fused(**call)
    if type(actual) is not type(expected) or (
        isinstance(actual, dict) and [*actual] != [*expected]
    ):
        return "it returns other fields"
    outputs = [_tensors_in(each) for each in (actual, expected)]
    if not _agree(*outputs):
        return "its outputs differ from the fused code's"
    grads = []
    for model, tensors in zip((fused, plain), outputs, strict=True):
        loss = sum(each.sin().mean() for each in tensors)
        parameters = [each for each in model.parameters() if each.requires_grad]
        grads.append(torch.autograd.grad(loss, parameters, materialize_grads=True))  # type: ignore[arg-type]
    return None if _agree(*grads) else "its gradients differ from the fused code's"


def _tensors_in(output: Any) -> list[Tensor]:
    values = tree_leaves([*output.values()] if isinstance(output, dict) else output)
    caches = [each for each in values if type(each).__name__.endswith("Cache")]
    values += tree_leaves([[*cache] for cache in caches])
    return [each for each in values if isinstance(each, Tensor) and each.is_floating_point()]


def _agree(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    if [each.shape for each in actual] != [each.shape for each in expected]:
        return False
    sizes = [each.detach().abs().max().item() for each in expected]
    least = max(sizes) / 100  # some are zero but for rounding, such as the gradient of a key's bias
    return all(
        (ours.detach() - theirs.detach()).abs().max() <= _TOLERANCE * max(size, least)
        for ours, theirs, size in zip(actual, expected, sizes, strict=True)
    )

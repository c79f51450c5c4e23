"""Tiny models and data for TRL's trainers, and a run beside the stock one."""

import contextlib
import copy
import functools
import random
from unittest import mock

import peft
import pytest
import tokenizers
import torch
import transformers
import trl as stock
from accelerate.state import AcceleratorState
from datasets import Dataset
from torch import bfloat16, float16, float32

from halfstep.integrations import trl as halfstep
from halfstep.integrations.trl import _head
from halfstep.models import report
from halfstep.optimizers import FusedAdam
from tests.integrations.compare import assert_moved_alike, weights
from tests.integrations.trainer_runs import ARGUMENTS, logged

WORDS, WIDTH, ROWS, STEPS = 61, 16, 12, 2
OPTIONS = ARGUMENTS | {"max_steps": STEPS, "warmup_steps": 0, "bf16": False, "max_length": 24}
NO_SKIPS = {"loss_scale": 64.0}
_SIZES = {
    "vocab_size": WORDS,
    "hidden_size": WIDTH,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 128,
    "initializer_range": 0.2,
    "bos_token_id": None,
    "eos_token_id": 1,
    "pad_token_id": 0,
}
_GATED = {"intermediate_size": 32, "num_key_value_heads": 1, "head_dim": 8}
_OF_FAMILY = {
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "gemma3_text": _GATED | {"sliding_window": 4},
    "qwen3_moe": _GATED | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
}
_TIMES = ("runtime", "per_second", "flos")


def decoder(family="llama", seed=0, **changes):
    torch.manual_seed(seed)
    options = _SIZES | _OF_FAMILY.get(family, _GATED) | changes
    config = transformers.AutoConfig.for_model(family, **options)
    return transformers.AutoModelForCausalLM.from_config(config)


@functools.cache
def tokenizer():
    """Each of "w2", "w3" and so on is a token."""
    words = ["<pad>", "<eos>", *(f"w{index}" for index in range(2, WORDS))]
    model = tokenizers.models.WordLevel({word: index for index, word in enumerate(words)}, "<pad>")
    (inner := tokenizers.Tokenizer(model)).pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    special = {"pad_token": "<pad>", "eos_token": "<eos>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **special)


def saved(folder, **options):
    """The name of a model with its tokenizer."""
    decoder(**options).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def texts(seed, longest=9):
    """Of unequal lengths, and of so few words that the model soon guesses some."""
    draw = random.Random(seed)
    counts = (draw.randint(1, longest) for _ in range(ROWS))
    return ["".join(f" w{draw.randint(2, 9)}" for _ in range(count)) for count in counts]


TEXTS = {"text": texts(0, 16)}
COMPLETIONS = {"prompt": texts(1), "completion": texts(2)}
PREFERENCES = {"prompt": texts(1), "chosen": texts(2), "rejected": texts(3)}


def lora(**options):
    return peft.LoraConfig(**{"r": 2, "target_modules": "all-linear"} | options)


def build(library, task, model, folder, data=None, keywords=(), **arguments):
    """``task`` is "SFT" or "DPO". A policy's reference is a copy of it, where it needs one."""
    if not torch.distributed.is_initialized():  # Accelerate keeps one setup for a process
        AcceleratorState._reset_state(reset_partial_state=True)
    keywords, is_name = copy.deepcopy(dict(keywords)), isinstance(model, str)
    on_cpu = is_name or model.device.type == "cpu"
    args = getattr(stock, f"{task}Config")(str(folder), use_cpu=on_cpu, **OPTIONS | arguments)
    has_adapters = "peft_config" in keywords or isinstance(model, peft.PeftModel)
    if task == "DPO" and not (is_name or has_adapters or args.precompute_ref_log_probs):
        keywords.setdefault("ref_model", copy.deepcopy(model))
    rows = Dataset.from_dict(data or (COMPLETIONS if task == "SFT" else PREFERENCES))
    keywords |= {"train_dataset": rows, "processing_class": None if is_name else tokenizer()}
    if arguments.get("eval_strategy"):
        keywords["eval_dataset"] = rows.select(range(5))
    torch.manual_seed(0)  # for new adapters
    return getattr(library, f"{task}Trainer")(model, args=args, **keywords)


def in_dtype(dtype):
    return {"fp16": dtype is float16, "bf16": dtype is bfloat16}


@contextlib.contextmanager
def on_fused_layers(expected=True):
    """Requires that our head ran, and each time on whole fused layers. With False, on none."""
    verdicts, labelled_rows = [], _head.labelled_rows

    def watched(backbone, *args, **kwargs):
        rows, found = labelled_rows(backbone, *args, **kwargs), report(backbone)
        verdicts.append(found.fused.get("") or found.left[""])
        return rows

    with mock.patch.object(_head, "labelled_rows", watched):
        yield
    assert verdicts or not expected
    for verdict in verdicts:
        assert (verdict.startswith("whole layers") and "own layers" not in verdict) == expected, (
            verdict
        )


def against_stock(
    task, make, folder, data=None, keywords=(), dtype=float32, own=(), fused=True, **arguments
):
    """Returns our trainer, if its weights and all its logs follow those of a stock run in fp32."""
    theirs = build(stock, task, make(), folder / "stock", data, keywords, **arguments)
    start = weights(theirs.model)
    theirs.train()
    keywords = dict(keywords) | (NO_SKIPS if dtype is float16 else {}) | dict(own)
    arguments |= in_dtype(dtype)
    ours = build(halfstep, task, make(), folder / "ours", data, keywords, **arguments)
    with on_fused_layers(fused):
        ours.train()
    assert type(ours.optimizer.optimizer) is FusedAdam
    assert_moved_alike(weights(ours.model), weights(theirs.model), start, dtype)
    keys = {key for entry in theirs.state.log_history for key in entry}
    assert keys >= {"loss", "entropy", "mean_token_accuracy", "num_tokens"}
    tolerance = 1e-4 if dtype is float32 else 20 * torch.finfo(dtype).eps
    for key in (key for key in keys if not key.endswith(_TIMES)):
        # A rounding may decide which of two numbers is larger. In fp32, only if they start equal.
        if "accuracies" in key or ("accuracy" in key and dtype is not float32):
            continue
        expected = pytest.approx(logged(theirs, key), rel=tolerance, abs=tolerance / 10)
        assert logged(ours, key) == expected, key
    return ours


def assert_resumes(task, make, folder, keywords=(), **arguments):
    """Returns the weights, if a run from the middle of another ends with them bit for bit."""
    arguments |= {"max_steps": 3, "save_strategy": "steps", "save_steps": 1}
    whole = build(halfstep, task, make(), folder / "whole", None, keywords, **arguments)
    whole.train()
    arguments["save_strategy"] = "no"
    resumed = build(halfstep, task, make(), folder / "resumed", None, keywords, **arguments)
    resumed.train(str(folder / "whole/checkpoint-1"))
    torch.testing.assert_close(weights(resumed.model), weights(whole.model), rtol=0, atol=0)
    assert logged(resumed, "loss") == logged(whole, "loss")
    return weights(resumed.model)

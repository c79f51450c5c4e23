"""Tiny embedders and rerankers, texts for them, and a record of the rows that they compute."""

import atexit
import contextlib
import functools
import random
import tempfile
from typing import NamedTuple
from unittest import mock

import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer

from halfstep.models.huggingface import encoder

WIDTH = 16
WORDS = [first + second for first in "bcdfg" for second in "aeiou"]
_SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
_DEBERTA_V3 = {
    "relative_attention": True,
    "position_biased_input": False,
    "position_buckets": 8,
    "pos_att_type": ["p2c", "c2p"],
    "share_att_key": True,
    "norm_rel_ebd": "layer_norm",
}


def texts(count, seed=0):
    """Any four in a row have four lengths, so every batch has padding."""
    draw = random.Random(seed)
    lengths = ((1, 9, 3, 6)[(index + seed) % 4] for index in range(count))
    return [" ".join(draw.choices(WORDS, k=length)) for length in lengths]


@functools.cache
def saved(name="BertModel", dropout=0.0, seed=0):
    """The folder of a model of transformers, with its tokenizer."""
    atexit.register((folder := tempfile.TemporaryDirectory()).cleanup)
    vocabulary = {word: index for index, word in enumerate(_SPECIAL + WORDS)}
    kind = getattr(transformers, name)
    config = kind.config_class(
        vocab_size=len(vocabulary),
        hidden_size=WIDTH,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=48,
        initializer_range=0.2,
        hidden_dropout_prob=dropout,
        attention_probs_dropout_prob=dropout,
        pad_token_id=0,
        num_labels=1,
        **_DEBERTA_V3 if name.startswith("Deberta") else {},
        **{"num_key_value_heads": 1, "head_dim": 8} if name.startswith("Qwen") else {},
    )
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        with mock.patch.object(
            torch.distributed, "is_initialized", bool
        ):  # each rank saves its own
            kind(config).save_pretrained(folder.name)
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(folder.name)
    return folder.name


def embedder(device="cpu", mode="mean", after=(), include_prompt=True, side="right", **model):
    transformer = Transformer(saved(**model))
    transformer.tokenizer.padding_side = side
    modules = [transformer, Pooling(WIDTH, mode, include_prompt), *after, Normalize()]
    return SentenceTransformer(modules=modules, device=str(device), local_files_only=True)


def reranker(device="cpu", **model):
    folder = saved("BertForSequenceClassification", **model)
    return CrossEncoder(folder, device=str(device), local_files_only=True)


def features_of(model, count=4):
    features = model.preprocess(texts(count))
    return {k: v.to(model.device) if torch.is_tensor(v) else v for k, v in features.items()}


class Forward(NamedTuple):
    sequences: int
    rows: str  # "all", "real", "first" in the last layer, or "real" now and the rest if "lazy"


@contextlib.contextmanager
def forwards():
    """Lists the calls of fused encoders. One that falls back is not listed."""
    calls, plan = [], encoder.Encoder.plan

    def record(*args, **kwargs):
        packing = (planned := plan(*args, **kwargs)).packing
        if not packing.skips_padding:
            rows = "all"
        elif planned.defers_padding:
            rows = "lazy"
        else:
            rows = "first" if len(packing.read_from_batch.taken) == packing.shape[0] else "real"
        calls.append(Forward(packing.shape[0], rows))
        return planned

    with mock.patch.object(encoder.Encoder, "plan", record):
        yield calls


def rows_in(calls):
    return {call.rows for call in calls}

"""From the command line to a task: the model, its tokenizer, and rows to train and test on."""

import argparse
from typing import Any, NamedTuple

from finetuning.batches import Examples
from finetuning.heads import HEADS, Classes
from finetuning.labelled import (
    Labelled,
    Split,
    TokenizedRows,
    checksum_of,
    describe,
    read_cola,
    read_labelled,
)
from finetuning.lines import InputError
from finetuning.model import in_models_order, is_causal, known_classes, load_pretrained
from finetuning.text import load_text


class Task(NamedTuple):
    tokenizer: Any
    model: Any
    training: Examples
    held_out: Examples
    checksum: int  # of the training data, so that a run resumes only on the same
    head: Classes | None = None  # a language model has none


def load_task(options: argparse.Namespace, rows_needed: int | None) -> Task:
    """Of a large text, take only about ``rows_needed`` rows, unless that is None."""
    columns = options.text_column, options.label_column
    if options.labelled:
        reading = options.encoding, options.task, options.pair_column
        split = read_labelled(options.labelled, columns, *reading)
        return _task_of(split.renumbered(in_models_order(options.model, split.names)), options)
    if options.cola:
        train, dev = (options.cola / name for name in ("train.tsv", "dev.tsv"))
        parts = read_cola(train, options.encoding), read_cola(dev, options.encoding)
        names = known_classes(options.model)  # CoLA names none, so the model keeps its own
        return _task_of(
            Split(*parts, names if len(names) == 2 else ["LABEL_0", "LABEL_1"]), options
        )
    tokenizer, model, _ = load_pretrained(options.model, options.length)
    training, held_out = load_text(
        options.text,
        tokenizer,
        options.length,
        rows_needed=rows_needed,
        causal=is_causal(model.config),
        columns=columns,
        encoding=options.encoding,
    )
    return Task(tokenizer, model, training, held_out, training.checksum())


def _task_of(split: Split, options: argparse.Namespace) -> Task:
    print(describe(split))
    kind, length = HEADS[split.task], options.length
    tokenizer, model, is_new = load_pretrained(
        options.model, length, split.names, kind.problem_type
    )
    head = kind(model)
    head.prepare(split.training.targets, is_new)
    has_pairs = not isinstance(split.training.texts[0], str)
    if has_pairs and length < (least := tokenizer.num_special_tokens_to_add(pair=True) + 2):
        raise InputError(f"a pair of texts needs a --length of at least {least}")
    has_types = has_pairs and "token_type_ids" in tokenizer.model_input_names

    def examples_of(part: Labelled) -> Examples:
        rows = TokenizedRows(tokenizer, part.texts, length)
        types = (
            TokenizedRows(tokenizer, part.texts, length, "token_type_ids") if has_types else None
        )
        return Examples(tokenizer, rows, part.targets, encode=head.encode, token_types=types)

    training, held_out = examples_of(split.training), examples_of(split.held_out)
    # A table may be too large to tokenize whole.
    checksum = checksum_of(split.training) if options.labelled else training.checksum()
    return Task(tokenizer, model, training, held_out, checksum, head)

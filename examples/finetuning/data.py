"""From the command line to a task: the model, its tokenizer, and rows to train and test on."""

import argparse
from typing import Any, NamedTuple

from finetuning.batches import Examples
from finetuning.labelled import Split, checksum_of, describe, examples_of, read_cola, read_labelled
from finetuning.model import in_models_order, is_causal, known_classes, load_pretrained
from finetuning.text import load_text


class Task(NamedTuple):
    tokenizer: Any
    model: Any
    training: Examples
    held_out: Examples
    checksum: int  # of the training data, so that a run resumes only on the same


def load_task(options: argparse.Namespace, rows_needed: int | None) -> Task:
    """Of a large text, take only about ``rows_needed`` rows, unless that is None."""
    columns = options.text_column, options.label_column
    if options.labelled:
        split = read_labelled(options.labelled, columns, options.encoding)
        split = split.renumbered(in_models_order(options.model, split.names))
    elif options.cola:
        train, dev = (options.cola / name for name in ("train.tsv", "dev.tsv"))
        parts = read_cola(train, options.encoding), read_cola(dev, options.encoding)
        names = known_classes(options.model)  # CoLA names none, so the model keeps its own
        split = Split(*parts, names if len(names) == 2 else ["LABEL_0", "LABEL_1"])
    else:
        tokenizer, model = load_pretrained(options.model, options.length, None)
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

    print(describe(split))
    tokenizer, model = load_pretrained(options.model, options.length, split.names)
    training, held_out = (examples_of(part, tokenizer, options.length) for part in split[:2])
    # A table may be too large to tokenize whole.
    checksum = checksum_of(split.training) if options.labelled else training.checksum()
    return Task(tokenizer, model, training, held_out, checksum)

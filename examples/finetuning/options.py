"""The command line of finetune_bert.py."""

import argparse
import math
from pathlib import Path

import torch
import webencodings  # type: ignore[import-untyped]

from finetuning.labels import TASKS

DTYPES = {
    "float16": torch.float16,
    "fp16": torch.float16,
    "bfloat16": torch.bfloat16,
    "bf16": torch.bfloat16,
}


def parse_options(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("--model", default="google/bert_uncased_L-2_H-128_A-2", help="a model's name or folder")
    add("--opt-level", choices=["O0", "O1", "O2", "O3"], help="default: O1; O2 with --compact")
    add("--dtype", default="float16", choices=DTYPES, help="default: float16")
    add("--compact", action="store_true", help="train in 7 bytes a parameter instead of 16")

    data = parser.add_mutually_exclusive_group().add_argument
    data("--text", type=Path, metavar="FILE", help="predict masked or next tokens of your text")
    data("--labelled", type=Path, metavar="FILE", help="learn the labels of a CSV, TSV or JSONL")
    data("--cola", type=Path, metavar="DIR", help="classify GLUE's CoLA: train.tsv and dev.tsv")
    add("--text-column", default="text", metavar="NAME", help="of a table; default: text")
    add("--label-column", default="label", metavar="NAME", help="of a table; default: label")
    add("--pair-column", metavar="NAME", help="of a second text; default: text_pair, if it exists")
    add("--task", choices=TASKS, help="what --labelled's labels are; default: as the file shows")
    add("--encoding", default="utf-8", help="of a file with no byte-order mark; default: utf-8")
    duration = parser.add_mutually_exclusive_group().add_argument
    duration("--steps", type=positive_int, help="default: 300")
    duration("--epochs", type=positive_int, help="passes over the data, instead of --steps")

    add("--batch-size", type=positive_int, default=16, help="for each process; default: 16")
    add("--length", type=positive_int, default=64, help="the most tokens in a row; default: 64")
    add("--lr", type=positive_float, help="peak learning rate; default: 0.04 / the model's width")
    add("--seed", type=int, default=0, help="for dropout and new weights; default: 0")
    add("--output", type=Path, default=Path("finetuned-bert"), metavar="DIR", help="%(default)s")
    add("--log-every", type=positive_int, default=10, metavar="STEPS", help="default: 10")
    add("--save-every", type=positive_int, default=500, metavar="STEPS", help="default: 500")
    add("--resume", action="store_true", help="go on from the checkpoint in --output, if any")

    options = parser.parse_args()
    if webencodings.lookup(options.encoding) is None:
        parser.error(f"--encoding {options.encoding} is unknown; try windows-1252 or shift_jis")
    if len({options.text_column, options.pair_column, options.label_column}) < 3:
        parser.error("--text-column, --pair-column and --label-column must differ")
    if (options.task or options.pair_column) and not options.labelled:
        parser.error("--task and --pair-column are for --labelled")
    if options.length < 3:
        parser.error("--length must leave room for a token between [CLS] and [SEP]")
    if not 0 <= options.seed < 2**32:
        parser.error("--seed must be between 0 and 2**32 - 1")
    options.dtype = DTYPES[options.dtype]
    if not options.epochs:
        options.steps = options.steps or 300
    return options


def positive_int(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def positive_float(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be above 0 and finite, got {text}")
    return float(text)

"""Times whole steps of TRL's SFTTrainer and DPOTrainer, stock and with halfstep.

    make benchmark-trl ARGS="[--output DIR] [--no-checkpointing] [sft|lora|dpo|dpo-lora]"

It prints a table and writes trl.json, or fails if the losses differ.
"""

import argparse
import functools
import json
from collections.abc import Callable
from pathlib import Path

import datasets
import torch
import trl

from halfstep.core.cpu.half_matmul import has_matrix_hardware
from tools.benchmark import report
from tools.benchmark.__main__ import hardware
from tools.benchmark.case import OURS, Case, Contender, Row, Setup
from tools.benchmark.runner import run_case
from tools.benchmark.trl_works import MEDIAN, SEQUENCES, WORKS, Training, batches_of, smollm2

_CPU_ROUNDS = 3


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m tools.benchmark.trl_step", description=(__doc__ or "").partition("\n")[0]
    )
    add = parser.add_argument
    add("works", nargs="*", help=f"all by default: {' '.join(WORKS)}")
    add("--no-checkpointing", action="store_true", help="turn off TRL's gradient checkpointing")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu", choices=["cpu", "cuda"])
    add("--dtype", choices=["float16", "bfloat16"], default="bfloat16", help="default: %(default)s")
    add("--rounds", type=int, help="turns on each batch (default: 3, or 15 on a GPU)")
    add("--contender", action="append", default=[], help="run only this one; may be repeated")
    add("--quick", action="store_true", help="tiny sizes, to see that everything runs")
    add("--output", type=Path, default=Path("build/benchmark"), help="default: %(default)s")
    arguments = parser.parse_args()
    if unknown := set(arguments.works) - WORKS.keys():
        parser.error(f"no work is named {min(unknown)}; choose from {', '.join(WORKS)}")
    if arguments.rounds is not None and arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU")
    return arguments


def case_of(name: str, setup: Setup, checkpoints: bool) -> Case:
    work, model = WORKS[name], smollm2(setup.quick)
    batches = batches_of(work, model.config.vocab_size, setup.quick)

    def training(dtype: torch.dtype, ours: bool) -> Contender:
        run = Training(work, model, setup.device, dtype, ours, checkpoints)
        first, *others = (functools.partial(run.step, batch) for batch in batches)
        return Contender(first, lambda: [run.evaluate(batches[0])], other_batches=others)

    plain = functools.partial(training, torch.float32, False)
    contenders: dict[str, Callable[[], Contender]] = {
        **dict.fromkeys(OURS, functools.partial(training, setup.dtype, True)),
        "eager": plain,
    }
    # With no instructions for it, bf16 is many times as slow as fp32. On a CPU, stock has no fp16.
    is_bf16 = setup.dtype is torch.bfloat16
    if setup.device.type == "cuda" or (is_bf16 and has_matrix_hardware(setup.dtype)):
        contenders["autocast"] = functools.partial(training, setup.dtype, False)
    size = f"{SEQUENCES} x {MEDIAN}" + ", checkpointed" * checkpoints
    rounds = _CPU_ROUNDS if setup.device.type == "cpu" else None
    return Case(f"{work.name} of SmolLM2-135M", size, contenders, plain, rounds=rounds)


def main() -> None:
    arguments = parse_arguments()
    datasets.disable_progress_bars()
    device, dtype = torch.device(arguments.device), getattr(torch, arguments.dtype)
    rounds = arguments.rounds or (1 if arguments.quick else None)
    setup = Setup(device, dtype, arguments.quick, rounds, arguments.contender)
    results: Row = {"hardware": hardware(device), "torch": str(torch.__version__), "rows": []}
    results["trl"] = trl.__version__
    arguments.output.mkdir(parents=True, exist_ok=True)

    print(f"{results['hardware']}, torch {results['torch']}\n\n{report.TABLE_HEAD}", flush=True)
    for name in arguments.works or WORKS:
        row = run_case(case_of(name, setup, not arguments.no_checkpointing), setup)
        results["rows"].append(row)
        print(*report.table_lines(row), sep="\n", flush=True)
    (arguments.output / "trl.json").write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()

"""Times sentence-transformers' trainer and ``encode``, stock and with halfstep.

    make benchmark-embedder ARGS="[--output DIR] [--model NAME --pairs FILE] [step|encode|host]"

It prints two tables and writes embedder.json, or fails if the results differ with dropout off.
"""

import argparse
import json
from pathlib import Path

import sentence_transformers
import torch
import transformers

from tools.benchmark import embedder_cases, embedder_host, host_timing, report
from tools.benchmark.__main__ import hardware
from tools.benchmark.case import Row, Setup
from tools.benchmark.embedder_works import PAIRS_A_BATCH, STS_LENGTHS, read_pairs
from tools.benchmark.runner import run_case

_PARTS = ("host", "step", "encode")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m tools.benchmark.embedder_step", description=(__doc__ or "").partition("\n")[0]
    )
    add = parser.add_argument
    add("parts", nargs="*", help=f"all by default: {' '.join(_PARTS)}")
    add("--model", help="a real model's name or folder, in place of random weights")
    add("--pairs", type=Path, help="a CSV file whose first two columns are its texts")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu", choices=["cpu", "cuda"])
    add("--dtype", choices=["float16", "bfloat16"], help="default: bf16 on a CPU, fp16 on a GPU")
    add("--rounds", type=int, help="turns on each batch (default: 3, or 15 on a GPU)")
    add("--contender", action="append", default=[], help="run only this one; may be repeated")
    add("--quick", action="store_true", help="tiny sizes, to see that everything runs")
    add("--output", type=Path, default=Path("build/benchmark"), help="default: %(default)s")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(_PARTS):
        parser.error(f"no part is named {min(unknown)}; choose from {', '.join(_PARTS)}")
    if (arguments.model is None) != (arguments.pairs is None):
        parser.error("give both --model and --pairs, or neither")
    if arguments.pairs:
        least = len(STS_LENGTHS) * PAIRS_A_BATCH
        if not arguments.pairs.is_file() or len(read_pairs(arguments.pairs)) < least:
            parser.error(f"--pairs must be a CSV file with at least {least} pairs")
    if arguments.rounds is not None and arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    transformers.logging.disable_progress_bar()
    device, parts = torch.device(arguments.device), arguments.parts or _PARTS
    dtype = getattr(torch, arguments.dtype or ("float16" if device.type == "cuda" else "bfloat16"))
    rounds = arguments.rounds or (1 if arguments.quick else None)
    setup = Setup(device, dtype, arguments.quick, rounds, arguments.contender)
    results: Row = {"hardware": hardware(device), "torch": str(torch.__version__), "rows": []}
    results["sentence-transformers"] = sentence_transformers.__version__
    arguments.output.mkdir(parents=True, exist_ok=True)

    print(f"{results['hardware']}, torch {results['torch']}\n", flush=True)
    if "host" in parts:
        results["host"] = embedder_host.measure(rounds or 25)
        print(host_timing.table(results["host"]), end="\n\n", flush=True)
    if arguments.model:
        embedder = sentence_transformers.SentenceTransformer(arguments.model, device="cpu")
        cases = embedder_cases.cases(setup, arguments.model, embedder, read_pairs(arguments.pairs))
    else:
        cases = embedder_cases.default_cases(setup)
    for case in (case for case in cases if case.name.split()[0] in parts):
        if not results["rows"]:
            print(report.TABLE_HEAD)
        results["rows"].append(row := run_case(case, setup))
        print(*report.table_lines(row), sep="\n", flush=True)
    (arguments.output / "embedder.json").write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()

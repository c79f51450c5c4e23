"""Times whole steps of fairseq's Trainer, plain and with halfstep.integrations.fairseq.

    make test-clients ARGS=fairseq      installs fairseq in an environment of its own
    make benchmark-fairseq ARGS="[--output DIR] [TEXT IN A MODEL'S NAME ...]"

It prints two tables and writes fairseq.json, or fails if the results differ with dropout off.
"""

import argparse
import importlib.util
import json
import sys
from pathlib import Path

import torch

sys.path.insert(1, str(Path(__file__).resolve().parents[2]))

from tools.benchmark import fairseq_host, fairseq_trainers
from tools.benchmark.__main__ import hardware
from tools.benchmark.case import Row, Setup
from tools.benchmark.fairseq_works import WORKS, import_plain_fairseq

_HEAD = (
    "| Work | Contender | Median ms | Range | Speed-up | Over the floor | Activations MB "
    "| On a half-padded batch |\n|---|---|--:|--:|--:|--:|--:|--:|"
)
_TIMES = "{median_ms:,.1f} | {min_ms:,.1f}-{max_ms:,.1f} | {speedup:.2f}x | {over_floor:.2f}x"
_MEMORY = (
    "{activations_mb:,.0f} ({activations_share:.0%}) "
    "| {padded_activations_mb:,.0f} ({padded_activations_share:.0%})"
)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=(__doc__ or "").partition("\n")[0])
    add = parser.add_argument
    add("text", nargs="*", help='only models whose name holds one of these, as "roberta"')
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu", choices=["cpu", "cuda"])
    add("--dtype", choices=["float16", "bfloat16"], help="default: bf16 on a CPU, fp16 on a GPU")
    add("--fp16", dest="dtype", action="store_const", const="float16", help="--dtype float16")
    add("--rounds", type=int, help="timed steps of each contender (default: 5, or 15 on a GPU)")
    add("--only", choices=["steps", "host"], help="one of the two tables")
    add("--quick", action="store_true", help="tiny sizes, to see that everything runs")
    add("--output", type=Path, default=Path("build/benchmark"), help="default: %(default)s")
    arguments = parser.parse_args()
    arguments.works = tuple(w for w in WORKS if any(t in w.arch for t in arguments.text or [""]))
    if not arguments.works:
        parser.error(f"the models are {[work.arch for work in WORKS]}")
    if arguments.rounds is not None and arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU")
    if not importlib.util.find_spec("fairseq"):
        parser.error("fairseq is not installed; `make test-clients ARGS=fairseq` installs it")
    return arguments


def table_lines(row: Row) -> list[str]:
    lines: list[str] = []
    for name, entry in row["contenders"].items():
        times = _TIMES.format(**entry) if "median_ms" in entry else "too slow to time | | |"
        memory = _MEMORY.format(**entry) if "activations_mb" in entry else "|"
        work = "" if lines else f"{row['name']}, {row['size']}"
        lines.append(f"| {work} | {name} | {times} | {memory} |")
    return lines


def main() -> None:
    arguments = parse_arguments()
    import_plain_fairseq()
    device = torch.device(arguments.device)
    dtype = getattr(torch, arguments.dtype or ("float16" if device.type == "cuda" else "bfloat16"))
    rounds = arguments.rounds or (1 if arguments.quick else None)
    results: Row = {"hardware": hardware(device), "torch": str(torch.__version__)}
    results |= {"rows": [], "host": []}
    arguments.output.mkdir(parents=True, exist_ok=True)

    def save() -> None:
        (arguments.output / "fairseq.json").write_text(json.dumps(results, indent=1) + "\n")

    print(f"{results['hardware']}, torch {results['torch']}\n", flush=True)
    if arguments.only != "steps":
        for work in arguments.works:
            results["host"] += fairseq_host.measure(work, rounds or 25)
        print(fairseq_host.table(results["host"]), end="\n\n", flush=True)
        save()
    if arguments.only != "host":
        print(_HEAD, flush=True)
        setup = Setup(device, dtype, arguments.quick, rounds)
        for row in fairseq_trainers.rows(setup, arguments.works):
            results["rows"].append(row)
            print(*table_lines(row), sep="\n", flush=True)
            save()


if __name__ == "__main__":
    main()

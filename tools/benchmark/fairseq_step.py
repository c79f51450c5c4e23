"""Times a translation step of fairseq's Trainer, plain and with halfstep.integrations.fairseq.

It needs fairseq, which `make test-clients ARGS=fairseq` installs:

    PYTHONPATH=build/editable build/clients/fairseq/bin/python tools/benchmark/fairseq_step.py

The contenders start from the same weights, and take turns on the same batches with the same
dropout. It prints a table and writes fairseq.json, or fails if their losses differ.
"""

import argparse
import copy
import json
import logging
import math
import statistics
import sys
import time
import warnings
from pathlib import Path
from typing import Any

import torch

import halfstep
from halfstep.integrations.fairseq import enable

PLAIN = "fairseq"
# Each contender's backend mode. On a GPU the last two are the same.
MODES = {PLAIN: "torch", "halfstep": "auto", "halfstep, native": "native"}
# The usual recipe for IWSLT'14 German to English.
RECIPE = """unread -s de -t en --arch transformer_iwslt_de_en --share-decoder-input-output-embed
    --optimizer adam --adam-betas (0.9,0.98) --weight-decay 0.0001 --dropout 0.3 --lr 5e-4
    --lr-scheduler inverse_sqrt --warmup-updates 100 --criterion label_smoothed_cross_entropy
    --label-smoothing 0.1 --max-tokens 4096 --distributed-world-size 1"""
TINY = """--encoder-layers 1 --decoder-layers 1 --encoder-embed-dim 32 --decoder-embed-dim 32
    --encoder-ffn-embed-dim 64 --decoder-ffn-embed-dim 64"""
_SECONDS = 75  # past this, it stops once it has _LEAST_ROUNDS
_LEAST_ROUNDS = 3


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=(__doc__ or "").partition("\n")[0])
    add = parser.add_argument
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu", choices=["cpu", "cuda"])
    add("--fp16", action="store_true", help="fairseq's --fp16, which is slow on most CPUs")
    add("--sentences", type=int, help="in a batch (default: 32 on a CPU, 160 on a GPU)")
    add("--words", type=int, default=10_000, help="in the vocabulary (default: %(default)s)")
    add("--rounds", type=int, default=9, help="timed steps of each contender (default: 9)")
    add("--quick", action="store_true", help="tiny sizes, to see that everything runs")
    add("--output", type=Path, default=Path("build/benchmark"), help="default: %(default)s")
    arguments = parser.parse_args()
    if arguments.sentences is None:
        arguments.sentences = 32 if arguments.device == "cpu" else 160
    if arguments.quick:
        arguments.sentences, arguments.words, arguments.rounds = 4, 100, 2
    if min(arguments.sentences, arguments.words, arguments.rounds) < 1:
        parser.error("--sentences, --words and --rounds must be at least 1")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU")
    return arguments


def build_trainers(arguments: argparse.Namespace) -> dict[str, Any]:
    import fairseq.options as options
    from fairseq.data import Dictionary
    from fairseq.dataclass.utils import convert_namespace_to_omegaconf
    from fairseq.tasks.translation import TranslationTask
    from fairseq.trainer import Trainer

    on_cpu = arguments.device == "cpu"
    command = RECIPE.split() + TINY.split() * arguments.quick + ["--cpu"] * on_cpu
    if arguments.fp16:  # at fairseq's first scale, the first steps overflow and are skipped
        command += ["--fp16", "--fp16-init-scale", "4"] + ["--fp16-no-flatten-grads"] * on_cpu
    parsed = options.parse_args_and_arch(options.get_training_parser(), command)
    cfg = convert_namespace_to_omegaconf(parsed)
    words = Dictionary()
    for number in range(arguments.words):
        words.add_symbol(str(number))
    words.pad_to_multiple_(8)
    task = TranslationTask(cfg.task, words, words)
    torch.manual_seed(0)
    model = task.build_model(cfg.model)

    trainers = {}
    for name in list(MODES)[: 3 if on_cpu else 2]:
        if name != PLAIN:
            enable()
        criterion = task.build_criterion(cfg.criterion)
        trainers[name] = Trainer(cfg, task, copy.deepcopy(model), criterion)
        trainers[name].get_lr()  # builds the optimizer, so the plain one comes before enable()
    return trainers


def random_batch(words: Any, sentences: int) -> Any:
    """fairseq batches sentences of similar length."""
    from fairseq.data import LanguagePairDataset

    def side() -> tuple[list[torch.Tensor], list[int], Any]:
        lengths = torch.randint(22, 27, (sentences,)).tolist()
        rows = [torch.randint(words.nspecial, len(words), (length,)) for length in lengths]
        for row in rows:
            row[-1] = words.eos()
        return rows, lengths, words

    dataset = LanguagePairDataset(*side(), *side())
    return dataset.collater([dataset[index] for index in range(sentences)])


def timed_step(trainer: Any, batch: Any) -> tuple[float, float]:
    """Milliseconds, and the loss before fairseq's log rounds it."""
    losses = []
    hook = trainer.get_criterion().register_forward_hook(lambda *call: losses.append(call[2][0]))
    start = time.perf_counter()
    trainer.train_step([batch])
    if trainer.cuda:
        torch.cuda.synchronize()
    elapsed = time.perf_counter() - start
    hook.remove()
    return elapsed * 1e3, losses[0].item() / batch["ntokens"]


def measure(trainers: dict[str, Any], arguments: argparse.Namespace) -> dict[str, Any]:
    words = trainers[PLAIN].task.target_dictionary
    batches = [random_batch(words, arguments.sentences) for _ in range(1 + arguments.rounds)]
    results: dict[str, Any] = {name: {"ms": [], "losses": []} for name in trainers}
    tolerance, deadline = 2e-3 if arguments.fp16 else 1e-4, time.perf_counter() + _SECONDS
    for step, batch in enumerate(batches):
        if step > _LEAST_ROUNDS and time.perf_counter() > deadline:
            break
        for name, trainer in trainers.items():
            halfstep.set_backend(MODES[name])
            milliseconds, loss = timed_step(trainer, batch)
            results[name]["ms"] += [milliseconds] if step else []  # the first step compiles
            results[name]["losses"].append(loss)
            if not math.isclose(loss, expected := results[PLAIN]["losses"][-1], rel_tol=tolerance):
                sys.exit(f"at step {step + 1}, {name} has loss {loss} and fairseq {expected}")
    return results


def main() -> None:
    arguments = parse_arguments()
    # Plain fairseq would pick up the Apex names. None makes their import fail.
    sys.modules.update(dict.fromkeys(("apex", "amp_C", "fused_adam_cuda", "xentropy_cuda")))  # type: ignore[arg-type]
    warnings.filterwarnings("ignore", module="hydra|fairseq|torch|__main__")
    logging.disable(logging.INFO)
    results = measure(build_trainers(arguments), arguments)

    print("| Contender | Median ms | Range | Speed-up | Last loss |\n|---|--:|--:|--:|--:|")
    for name, result in results.items():
        median = result["median_ms"] = statistics.median(times := result["ms"])
        result["speedup"] = results[PLAIN]["median_ms"] / median
        cells = f"{median:,.0f} | {min(times):,.0f}-{max(times):,.0f} | {result['speedup']:.2f}x"
        print(f"| {name} | {cells} | {result['losses'][-1]:.5f} |")
    setup = {**vars(arguments), "torch": torch.__version__, "threads": torch.get_num_threads()}
    arguments.output.mkdir(parents=True, exist_ok=True)
    report = json.dumps({"setup": setup, "contenders": results}, indent=1, default=str)
    (arguments.output / "fairseq.json").write_text(report + "\n")


if __name__ == "__main__":
    main()

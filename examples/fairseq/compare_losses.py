"""Trains English to German with dropout, with and without halfstep, and prints validation losses.

The sentences are the German gettext catalogs of some wheels, the work of their translators::

    pip download --no-deps -d build/wheels django==5.2.20 wagtail==8.1.1
    python examples/fairseq/compare_losses.py build/catalogs build/wheels/*.whl
"""

import argparse
import json
import os
import random
import re
import struct
import subprocess
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path

from halfstep.integrations.fairseq import USER_DIR

SEEDS = (1, 2, 3)
VALIDATION_PAIRS = 400
TRAINING = """--arch transformer --encoder-layers 2 --decoder-layers 2 --encoder-embed-dim 96
    --decoder-embed-dim 96 --encoder-ffn-embed-dim 192 --decoder-ffn-embed-dim 192
    --encoder-attention-heads 4 --decoder-attention-heads 4 --share-decoder-input-output-embed
    --criterion label_smoothed_cross_entropy --label-smoothing 0.1
    --optimizer adam --lr 4e-3 --lr-scheduler polynomial_decay --warmup-updates 60
    --total-num-update 600 --max-update 600 --clip-norm 1 --max-tokens 512
    --validate-interval 1000 --no-save --num-workers 0 --log-format json"""
DROPOUT = "--dropout 0.2 --attention-dropout 0.1 --activation-dropout 0.1"


def messages(catalog: bytes) -> Iterator[tuple[str, str]]:
    """Each message of a .mo file and its translation, in the singular and without its context."""
    count, *tables = struct.unpack_from("<3I", catalog, 8)
    for index in range(count):
        places = (struct.unpack_from("<2I", catalog, table + 8 * index) for table in tables)
        english, german = (catalog[at : at + size].decode().split("\0")[0] for size, at in places)
        yield english.split("\x04")[-1], german


def prepare(wheels: list[Path], folder: Path) -> None:
    translations: dict[str, str] = {}  # by source, so that none is in both splits
    for wheel in map(zipfile.ZipFile, sorted(wheels)):
        for name in sorted(filter(re.compile(r"/locale/de/.*\.mo$").search, wheel.namelist())):
            for pair in messages(wheel.read(name)):
                english, german = (re.findall(r"\w+|\S", text.lower()) for text in pair)
                if 0 < len(english) <= 40 and 0 < len(german) <= 40:
                    translations[" ".join(english)] = " ".join(german)
    pairs = [*translations.items()]
    if len(pairs) < 2 * VALIDATION_PAIRS:
        sys.exit(f"these wheels have only {len(pairs)} German messages")
    random.Random(0).shuffle(pairs)
    folder.mkdir(parents=True, exist_ok=True)
    options = ["-s", "en", "-t", "de", "--thresholdsrc", "2", "--thresholdtgt", "2"]
    for split, rows in (("valid", pairs[:VALIDATION_PAIRS]), ("train", pairs[VALIDATION_PAIRS:])):
        print(f"{split}: {len(rows)} pairs")
        options += [f"--{split}pref", str(folder / split)]
        for language, lines in zip(("en", "de"), zip(*rows, strict=True), strict=True):
            (folder / f"{split}.{language}").write_text("\n".join(lines) + "\n", encoding="utf-8")
            (folder / f"dict.{language}.txt").unlink(missing_ok=True)  # fairseq would refuse it
    fairseq("preprocess", *options, "--destdir", str(folder))


def fairseq(command: str, *options: str) -> str:
    arguments = [sys.executable, "-m", f"fairseq_cli.{command}", *options]
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    run = subprocess.run(arguments, env=environment, capture_output=True, text=True)
    if run.returncode:
        sys.exit(run.stdout + run.stderr)
    return run.stdout + run.stderr


def validation_loss(folder: Path, seed: int, options: list[str]) -> str:
    """After the last update, in bits for each token."""
    where = [str(folder), "--save-dir", str(folder / "checkpoints"), "--seed", str(seed)]
    log = fairseq("train", *where, *TRAINING.split(), *options)
    if USER_DIR in options and ("left: nothing" not in log or "left, in this call" in log):
        sys.exit(f"{log}\nhalfstep did not fuse everything")
    return str(json.loads(re.findall(r'{.*"valid_loss".*}', log)[-1])["valid_loss"])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="where to write the corpus")
    parser.add_argument("wheels", type=Path, nargs="+")
    arguments = parser.parse_args()
    prepare(arguments.wheels, arguments.folder)
    fused = ["--user-dir", USER_DIR]
    for name, seeds, options in [
        ("halfstep", SEEDS, [*DROPOUT.split(), *fused]),
        ("fairseq", SEEDS, DROPOUT.split()),
        ("halfstep with no dropout", SEEDS[:1], ["--dropout", "0", *fused]),
    ]:
        for seed in seeds:
            loss = validation_loss(arguments.folder, seed, options)
            print(f"{name}, seed {seed}: {loss}", flush=True)


if __name__ == "__main__":
    main()

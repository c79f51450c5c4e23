"""Writes a toy translation corpus, from German number words to English ones, into a folder."""

import argparse
import random
from pathlib import Path

WORDS = {
    "de": ["null", "eins", "zwei", "drei", "vier", "fünf", "sechs", "sieben", "acht", "neun"],
    "en": ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"],
}
SENTENCES = {"train": 2000, "valid": 8, "test": 8}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    generator = random.Random(0)
    for split, count in SENTENCES.items():
        rows = [generator.choices(range(10), k=generator.randint(2, 5)) for _ in range(count)]
        for language, words in WORDS.items():
            lines = [" ".join(words[digit] for digit in row) + "\n" for row in rows]
            (folder / f"{split}.{language}").write_text("".join(lines), encoding="utf-8")


if __name__ == "__main__":
    main()

"""Adds a folder of files that the installed halfstep wrote, with its results on continuing them.

    python -m tests.compatibility.record NAME

Run it at each release. Folders are never rewritten: they stand for what users have on disk. A file
that an earlier folder holds byte for byte is left out.
"""

import argparse
import json
import pickle

import torch

import halfstep
from tests.compatibility import files
from tests.compatibility.cases import CASES


def record(release):
    earlier, folder = set(map(files.read, files.names())), files.FIXTURES / release
    folder.mkdir(parents=True)
    halfstep.set_backend("torch")
    lines = []
    for name, case in sorted(CASES.items()):
        torch.manual_seed(0)
        path, data = f"{release}/{name}", files.to_bytes(name, case.make())
        if data in earlier:
            continue
        files.write(path, data)
        results = case.resume(files.load(path, "cpu"), "cpu")
        entry = {key: _encode(value) for key, value in results.items()}
        entry = {"safe_globals": name.startswith("whole") and _is_safe(path), "results": entry}
        lines.append(f'"{name}": {json.dumps(entry, separators=(",", ":"))}')
    (folder / files.RESULTS).write_text("{\n" + ",\n".join(lines) + "\n}\n")


def _encode(tensor):
    """The dtype and the elements. Nine digits identify an fp32 value."""
    elements = " ".join(f"{value:.9g}" for value in tensor.flatten().tolist())
    return [str(tensor.dtype).removeprefix("torch."), elements]


def _is_safe(path):
    try:
        files.load_with_public_classes(path)
    except pickle.UnpicklingError:
        return False
    return True


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="the new folder's name: the release, or its commit")
    release = parser.parse_args().name
    print(f"Recording {halfstep.__file__} on torch {torch.__version__}")
    record(release)

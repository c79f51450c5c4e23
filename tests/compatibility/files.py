"""Writes and reads the fixtures, as users do their files. gzip removes torch's padding."""

import collections
import gzip
import inspect
import io
from pathlib import Path

import torch
from torch import nn

from tests.compatibility.api import PACKAGES, public_objects

FIXTURES = Path(__file__).with_name("fixtures")
RESULTS = "results.json"


def to_bytes(name, saved):
    buffer = io.BytesIO()
    (torch.export.save if name.endswith(".pt2") else torch.save)(saved, buffer)
    return buffer.getvalue()


def write(name, data):
    (FIXTURES / f"{name}.gz").write_bytes(gzip.compress(data, mtime=0))


def read(name):
    return gzip.decompress((FIXTURES / f"{name}.gz").read_bytes())


def names():
    """Such as "145c38e/whole_norms.pt"."""
    return {f"{path.parent.name}/{path.stem}" for path in FIXTURES.glob("*/*.gz")}


def load(name, device):
    if name.endswith(".pt2"):
        return torch.export.load(io.BytesIO(read(name)))
    return torch.load(io.BytesIO(read(name)), device, weights_only="/state" in name)


def load_with_public_classes(name):
    """With `weights_only=True`, which knows each class by where it is defined today."""
    ours = [value for objects in public_objects(PACKAGES).values() for value in objects.values()]
    others = [*vars(nn).values(), torch.optim.SGD, torch.optim.AdamW, collections.defaultdict, dict]
    # Leaving the block would also withdraw the classes that were allowed before it.
    added = set(filter(inspect.isclass, ours + others)) - {*torch.serialization.get_safe_globals()}
    with torch.serialization.safe_globals(list(added)):
        return torch.load(io.BytesIO(read(name)), weights_only=True)

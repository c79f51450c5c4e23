"""Describes the names that the user docs show, and checks them against api.json.

At a release, `python -m tests.compatibility.api` adds what is new to that file.
"""

import dataclasses
import fnmatch
import functools
import importlib
import inspect
import json
import pkgutil
import re
import sys
from pathlib import Path
from pkgutil import resolve_name

import torch

import apex
from halfstep import models
from halfstep.amp import LossScaler, MixedPrecision, find_overflow
from tests.compatibility.signatures import accepts_every_call, signature_text

FILE = Path(__file__).with_name("api.json")
OPS, RETURNED = "torch.ops.halfstep", "returned by"

_ROOT = Path(__file__).parents[2]
PACKAGES = ["amp", "models", "normalization", "optimizers", "xentropy"]
_INTEGRATIONS = ["integrations.lightning", "integrations.transformers"]
_EXTENSIONS = ["amp_C", "apex_C", "fused_adam_cuda", "fused_layer_norm_cuda", "xentropy_cuda"]
# docs/apex.md promises everything in these, without listing each name.
_SHOWN_WHOLE = [
    *_EXTENSIONS, "apex.amp.handle", "apex.contrib.layer_norm", "apex.fp16_utils", "apex.mlp",
    "apex.multi_tensor_apply", "apex.normalization.fused_layer_norm",
]  # fmt: skip
_FORWARD_OPS = ["norm", "cross_entropy", "linear_cross_entropy"]  # exported programs name them
_SPECIAL_METHODS = ["__init__", "__call__", "__bool__", "__str__", "__enter__", "__exit__"]
_HOMES_OF_BASES = ["builtins", "torch.autograd", "torch.nn", "torch.nn.parallel", "torch.optim"]


def public_objects(packages=(*PACKAGES, *_INTEGRATIONS)):
    """Each section's objects, by name."""
    inside_apex = [module.name for module in pkgutil.walk_packages(apex.__path__, "apex.")]
    names = ["halfstep", *(f"halfstep.{name}" for name in packages), "apex", *inside_apex]
    modules = [importlib.import_module(name) for name in names + _EXTENSIONS if "._" not in name]
    sections = {module.__name__: _exports(module) for module in modules}
    ops = torch.ops.halfstep
    sections[OPS] = {name: getattr(ops, name) for name in _FORWARD_OPS if hasattr(ops, name)}
    model = torch.nn.Linear(1, 1)
    mp = MixedPrecision(model, torch.optim.SGD(model.parameters()), "O0")
    with find_overflow(model) as report:
        mp.backward(model(torch.ones(1)).sum())
    returned = {"step": mp.step(), "find_overflow": report, "report": models.report(model)}
    return sections | {RETURNED: returned}


def _exports(module):
    """What its ``__all__`` lists. With none, the public functions and classes that it defines."""
    if hasattr(module, "__all__"):
        return {name: getattr(module, name) for name in module.__all__}
    public = {name: value for name, value in vars(module).items() if not name.startswith("_")}
    return {n: v for n, v in public.items() if getattr(v, "__module__", None) == module.__name__}


def describe():
    """Each section's promises, by name or by "name.member"."""
    sections, paths = _shown_objects(), {}
    for section, objects in sections.items():
        for name, value in objects.items():
            if inspect.isclass(value):
                paths.setdefault(value, f"{section}:{name}")
    for home in _HOMES_OF_BASES:
        for name, value in vars(importlib.import_module(home)).items():
            if inspect.isclass(value) and not name.startswith("_") and value is not object:
                paths.setdefault(value, f"{home}:{name}")

    promises = {section: {} for section in sections}
    for section, objects in sections.items():
        for name, value in objects.items():
            if not inspect.isclass(value):
                promises[section][name] = _describe_object(value)
            elif paths[value] != f"{section}:{name}":
                promises[section][name] = f"is {paths[value]}"
                continue
            else:
                bases = [paths[base] for base in value.__mro__[1:] if base in paths]
                promises[section][name] = " ".join(["class", *bases])
                owner = next(base for base in value.__mro__ if "__init__" in vars(base))
                if owner.__module__.startswith("torch."):  # its parameters vary with the version
                    promises[section][f"{name}.__init__"] = f"like {paths[owner]}"
            for member in _own_members(value):
                if _is_promised(value, member):
                    promises[section][f"{name}.{member}"] = _describe_member(value, member)
    return promises


@functools.cache
def _code_in_user_docs():
    """The code blocks and inline code of the README and the manual."""
    pages = [_ROOT / "README.md", *sorted(_ROOT.glob("docs/*.md"))]
    texts = [page.read_text() for page in pages if page.name != "testing.md"]
    # Of the architecture, users need only the choice of backend, which comes before this heading.
    texts = [text.partition("## One place for each idea")[0] for text in texts]
    return "\n".join(code for text in texts for code in re.findall(r"(?s)```.*?```|`.*?`", text))


def _shown_objects():
    """Those of ``public_objects`` whose module and name the user docs show."""
    code, shown = _code_in_user_docs(), {}
    words = set(re.findall(r"\w+", code))
    wildcards = re.findall(r"`(\w+\*)`", code)  # such as register_*
    for section, objects in public_objects().items():
        if section in (*_SHOWN_WHOLE, OPS, RETURNED):
            shown[section] = objects
        elif re.search(rf"{re.escape(section)}\b", code):
            names = words.union(*(fnmatch.filter(objects, pattern) for pattern in wildcards))
            shown[section] = {name: value for name, value in objects.items() if name in names}
    return {section: objects for section, objects in shown.items() if objects}


def broken(promises):
    """A line for each promise that is not kept."""
    sections, lines = public_objects(), []
    for section, entries in promises.items():
        if section not in sections:
            lines.append(f"{section} is gone")
            continue
        for path, promise in entries.items():
            name, _, member = path.partition(".")
            value = sections[section].get(name)
            if value is None or (member and not hasattr(value, member)):
                lines.append(f"{section}:{path} is gone")
                continue
            now = _describe_member(value, member) if member else _describe_object(value)
            if not _keeps(promise, now, value):
                lines.append(f"{section}:{path} was `{promise}`, and is `{now}`")
    return lines


def _keeps(promise, now, value):
    (kind, _, old), (new_kind, _, new) = promise.partition(" "), now.partition(" ")
    if kind == "is":
        return value is resolve_name(old)
    if kind == "like":
        return _keeps(_describe_member(resolve_name(old), "__init__"), now, value)
    if kind == new_kind == "class":
        return all(issubclass(value, resolve_name(base)) for base in old.split())
    if kind == new_kind == "op":
        parse = torch._C.parse_schema
        return parse(new).is_backward_compatible_with(parse(old))
    if kind == new_kind and kind in ("function", "method"):
        return accepts_every_call(new, old)
    return promise in (now, "attribute") or (promise, now) == ("property", "property settable")


def _describe_object(value):
    if isinstance(value, torch._ops.OpOverloadPacket):
        return f"op {value.default._schema}"
    if inspect.isclass(value):
        return "class"
    if inspect.isroutine(value):
        return f"function {signature_text(value)}"
    if isinstance(value, tuple):  # callers unpack it, so it cannot grow
        return " ".join(["tuple", *getattr(value, "_fields", [])])
    return "module" if inspect.ismodule(value) else "attribute"


def _describe_member(owner, name):
    member = inspect.getattr_static(owner, name)
    if isinstance(member, property):
        return "property settable" if member.fset else "property"
    if isinstance(member, (staticmethod, classmethod)):
        return f"function {signature_text(getattr(owner, name))}"
    if inspect.isfunction(member):
        return f"method {signature_text(member, without_self=True)}"
    is_constant = inspect.isclass(owner) and isinstance(member, (int, float, str))
    return f"value {member!r}" if is_constant else "attribute"


def _is_promised(owner, name):
    """Whether the user docs show this member, or torch's base class has it too."""
    if not hasattr(owner, name):  # a field that is set later
        return False
    if name == "__init__":  # a Trainer shows the parameters of the installed transformers
        return "__signature__" not in vars(owner.__init__)
    bases = (owner if inspect.isclass(owner) else type(owner)).__mro__
    homes = {base.__module__.partition(".")[0] for base in bases if hasattr(base, name)}
    if name in _SPECIAL_METHODS or "torch" in homes:
        return True
    if owner is LossScaler and hasattr(torch.amp.GradScaler, name):  # it has that interface
        return True
    shown = rf"precision(_plugin)?\.{name}\b" if "lightning" in homes else rf"[.`]{name}\b"
    return bool(re.search(shown, _code_in_user_docs()))


def _own_members(value):
    """The public members of a class or an instance, but for those that torch or Python defines."""
    if isinstance(value, tuple):
        return []
    names = [
        name
        for base in (value if inspect.isclass(value) else type(value)).__mro__
        if base.__module__.partition(".")[0] in ("halfstep", "apex")
        for name in vars(base)
        if name in _SPECIAL_METHODS or not name.startswith("_")
    ]
    if dataclasses.is_dataclass(value) and not inspect.isclass(value):
        names += [field.name for field in dataclasses.fields(value) if field.name[0] != "_"]
    return sorted({name for name in names if name != "__init__" or inspect.isclass(value)})


if __name__ == "__main__":
    earlier = json.loads(FILE.read_text())
    if lines := broken(earlier):
        sys.exit("\n".join(lines))
    merged = {section: earlier.get(section, {}) | now for section, now in describe().items()}
    FILE.write_text(json.dumps(merged, indent=1) + "\n")

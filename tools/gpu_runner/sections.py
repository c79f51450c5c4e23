"""What the GPU check runs, in which order, and by when."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from tools.packaging.link_tree import ROOT


class Section(NamedTuple):
    name: str
    tests: str | None = None  # a path for pytest; if None, `name` is a function in measurements.py
    slow: bool = False
    gap: str | None = None  # what a run with no GPU leaves unchecked
    kernels: bool = True  # if False, the tests take the PyTorch path
    needs_cuda: bool = False  # if True, --emulator leaves the section out
    keywords: str = ""  # pytest's -k, which picks from `tests`
    needs_transformers: bool = False
    needs_fairseq: bool = False
    needs_embedders: bool = False  # sentence-transformers, with what its trainers need


class Phase(NamedTuple):
    """Sections that may run on the GPU at the same time."""

    deadline: int  # when they must have ended, in seconds from the start of the whole check
    sections: list[Section]


_HARDWARE = "tests/cross_package/hardware"


def _hardware(name: str, gap: str, slow: bool = False, needs_cuda: bool = False) -> Section:
    return Section(name, f"{_HARDWARE}/test_{name}.py", slow, gap, needs_cuda=needs_cuda)


_PACKAGES = sorted(folder.name for folder in (ROOT / "packages").iterdir() if folder.name != "core")
_FOLDERS = {name: f"tests/{name}" for name in _PACKAGES} | {"compact": "tests/optimizers/compact"}
# Each test in tests/models goes to the first of these sections that it fits.
_PARTS_OF_MODELS = [
    Section("modernbert", keywords="modernbert", needs_transformers=True),
    Section("seq2seq", keywords="seq2seq", needs_transformers=True),
    Section(
        "parallel",
        keywords="test_parallel",
        gap="plain copies stood in for NCCL's, and both GPUs were one CPU",
        needs_cuda=True,
        needs_transformers=True,
    ),
    Section(
        "vocabulary",
        keywords="test_vocabulary",
        gap="the products were the CPU's, not cuBLAS's",
        needs_cuda=True,
        needs_transformers=True,
    ),
    Section(
        "attention",
        keywords="test_attention or test_rotary",
        gap="torch's own ops stood in for flash attention",
    ),
    Section("models"),
]


def _models() -> Iterator[Section]:
    taken: list[str] = []
    for part in _PARTS_OF_MODELS:
        own = [f"({part.keywords})"] if part.keywords else []
        yield part._replace(tests=_FOLDERS["models"], keywords=" and ".join(own + taken))
        taken.append(f"not ({part.keywords})")


_TESTS = [
    *_models(),
    _hardware("conversions", "C++ stood in for the inline PTX"),
    _hardware("threads", "the contexts were the stand-in driver's"),
    _hardware("streams", "launches ran at once, so no stream order could go wrong"),
    _hardware("graphs", "a recording of ops and launches stood in for a CUDA graph"),
    _hardware("host_syncs", "a model of torch's sync debug mode stood in for it"),
    _hardware("device_rules", "the simulated device was checked against itself", needs_cuda=True),
    _hardware("nccl", "gloo stood in for NCCL"),
    Section("compile", "tests/cross_package/test_compile.py", gap="Inductor made no GPU code"),
    Section("compatibility", "tests/compatibility", needs_transformers=True),
    *(
        Section(name, f"tests/cross_package/clients/test_{name}.py", needs_fairseq=True)
        for name in ("fairseq_layers", "fairseq_optimizer")
    ),
    Section("doctor", gap="there was no driver to examine"),
    *(Section(name, folder) for name, folder in _FOLDERS.items() if name != "models"),
    *(Section(f"{name}_on_pytorch", folder, kernels=False) for name, folder in _FOLDERS.items()),
]
_NO_TIMINGS = "the timings say nothing about any GPU"
PHASES = [
    Phase(60, [Section("environment", gap="there was no device or driver")]),
    Phase(260, _TESTS),
    Phase(310, [_hardware("large", "only small sizes ran, not 2^31 elements", slow=True)]),
    Phase(380, [Section("bandwidth", gap=_NO_TIMINGS)]),
    Phase(500, [Section("steps", gap=_NO_TIMINGS, needs_transformers=True)]),
    Phase(525, [Section("embedder_steps", gap=_NO_TIMINGS, needs_embedders=True)]),
    Phase(550, [Section("fairseq_steps", gap=_NO_TIMINGS, needs_fairseq=True)]),
    Phase(560, [Section("scaling", gap=_NO_TIMINGS, needs_transformers=True)]),
    Phase(580, [Section("compiled_step", gap=_NO_TIMINGS, needs_transformers=True)]),
]


def phases_of(names: Collection[str], has_cuda: bool) -> list[Phase]:
    """The phases with these sections, or with all. The last one has all the time that is left."""
    phases = []
    for deadline, sections in PHASES:
        named = [section for section in sections if section.name in names or not names]
        if wanted := [section for section in named if has_cuda or not section.needs_cuda]:
            phases.append(Phase(deadline, wanted))
    return [*phases[:-1], *(Phase(PHASES[-1].deadline, last.sections) for last in phases[-1:])]

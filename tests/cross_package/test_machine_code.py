"""What the real NVRTC makes of the variants that the ops ask for."""

import pytest

from halfstep.core.cuda._kernel import SOURCE_ROOT
from tools.machine_code import TARGETS, inspect
from tools.planned_variants import heaviest, sweep

# Any other kernel must load and store 128 bits at a time wherever its data is aligned.
_ONLY_SCALARS = {"amp/add_tile_sums.cu", "amp/decide.cu", "amp/move_scale.cu", "xentropy/total.cu"}
_ONLY_SCALARS |= {"optimizers/add_sums.cu"}
_ONLY_SCALARS |= {"models/bucket_sums.cu"}  # each thread sums a short run, at any stride
LOAD_A_FEW_SCALARS = {*_ONLY_SCALARS, "optimizers/advance.cu"}
STORE_A_FEW_SCALARS = {*_ONLY_SCALARS, "models/column_sums.cu", "xentropy/forward.cu"}
STORE_A_FEW_SCALARS |= {"optimizers/gradient_norm.cpp", "xentropy/scores.cu"}

# One for each generation, which keeps CI short. The slow sweep has every pair.
TARGETS_FOR_THE_HEAVIEST = [(12, 75), (12, 80), (13, 90), (13, 120)]


@pytest.fixture(scope="module")
def variants():
    return sweep()


def problems_of(variant, nvrtc, architecture):
    code = inspect(variant, nvrtc, architecture)
    path, constants = variant.kernel.path, variant.constants
    if code.local_bytes:
        yield f"{code.local_bytes} bytes of stack or spills"
    if constants.get("kVector") == 1:
        return
    if path not in LOAD_A_FEW_SCALARS and not code.accesses["load", 128]:
        yield "no 128-bit loads"
    stores_rows = path not in STORE_A_FEW_SCALARS and constants.get("kHasTarget", True)
    if stores_rows and not code.accesses["store", 128]:
        yield "no 128-bit stores"


def assert_sound(variants, *target):
    assert variants
    problems = [f"{v}: {problem}" for v in variants for problem in problems_of(v, *target)]
    assert not problems, "\n".join(problems)


def test_the_sweep_reaches_every_kernel_file(variants):
    files = {f"{file.parent.name}/{file.name}" for file in SOURCE_ROOT.glob("*/*.cu")}
    formulas = {f"optimizers/{file.name}" for file in SOURCE_ROOT.glob("optimizers/*.cpp")}
    assert {file for variant in variants for file in variant.kernel.files} == files | formulas
    assert files | formulas >= LOAD_A_FEW_SCALARS | STORE_A_FEW_SCALARS


def test_aligned_inputs_get_wide_variants(variants):
    wide = {v.kernel.path for v in heaviest(variants) if v.constants.get("kVector") != 1}
    assert wide == {variant.kernel.path for variant in variants}


def first_of_each_kernel(variants):
    return list({variant.kernel: variant for variant in reversed(variants)}.values())


@pytest.mark.parametrize(
    ("nvrtc", "architecture"),
    [pytest.param(*t, marks=() if t == (13, 90) else pytest.mark.extended) for t in TARGETS],
)
def test_the_first_variant_of_every_kernel(variants, nvrtc, architecture):
    """Those of the first-use checks, without which an op does not run at all."""
    assert_sound(first_of_each_kernel(variants), nvrtc, architecture)


@pytest.mark.extended
@pytest.mark.parametrize(("nvrtc", "architecture"), TARGETS_FOR_THE_HEAVIEST)
def test_the_variants_likeliest_to_spill(variants, nvrtc, architecture):
    checked_above = first_of_each_kernel(variants)
    assert_sound([v for v in heaviest(variants) if v not in checked_above], nvrtc, architecture)


@pytest.mark.slow
@pytest.mark.parametrize(("nvrtc", "architecture"), TARGETS)
def test_every_variant(variants, nvrtc, architecture):
    assert_sound(variants, nvrtc, architecture)

"""Files that earlier releases wrote still load, and continue as they did there."""

import json

import pytest
import torch

from apex.amp import _amp_state
from tests.compatibility import files
from tests.compatibility.cases import CASES
from tests.support.compare import FP32_ERROR, assert_close

RECORDED = {
    f"{index.parent.name}/{name}": entry
    for index in sorted(files.FIXTURES.glob(f"*/{files.RESULTS}"))
    for name, entry in json.loads(index.read_text()).items()
}


@pytest.fixture(autouse=True)
def uninitialized_amp():
    yield
    vars(_amp_state).clear()


def assert_continues(name, saved, device):
    case, recorded = CASES[name.partition("/")[2]], RECORDED[name]["results"]
    results = case.resume(saved, device)
    assert results.keys() == recorded.keys()
    for key, (dtype, elements) in recorded.items():
        actual = results[key].flatten()
        expected = torch.tensor(list(map(float, elements.split())), dtype=torch.float64)
        assert actual.dtype == getattr(torch, dtype), key
        if key in ("loss_scale", "loaded") or not actual.is_floating_point():
            assert actual.tolist() == expected.to(actual.dtype).tolist(), key
        elif key == "grad_norm":  # that of a skipped step may be inf or NaN
            assert_close(actual.nan_to_num(-1, -1), expected.nan_to_num(-1, -1), roundings=2)
        elif case.computes_in is None:  # both sides were rounded
            assert_close(actual, expected, roundings=2)
        else:  # each layer may round its largest value the other way
            error = case.layers * max(torch.finfo(case.computes_in).eps, FP32_ERROR)
            assert_close(actual, expected, terms=expected.abs().max() * error / FP32_ERROR)


def kernels_of(name):
    return CASES[name.partition("/")[2]].kernels


# MixedPrecision warns if it has lost the scale that the gradients were multiplied by.
@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("name", list(filter(kernels_of, RECORDED)))
def test_continues_on_each_backend(backend, name):
    assert_continues(name, files.load(name, backend.device), backend.device)
    ran = {path.partition("/")[0] for path in +backend.launches}
    assert ran >= set(kernels_of(name)) if backend.has_kernels else not ran


@pytest.mark.parametrize("name", [name for name in RECORDED if not kernels_of(name)])
def test_continues_without_kernels(name):
    assert_continues(name, files.load(name, "cpu"), "cpu")


@pytest.mark.parametrize("name", [name for name in RECORDED if RECORDED[name]["safe_globals"]])
def test_public_classes_still_suffice_for_weights_only(name):
    assert_continues(name, files.load_with_public_classes(name), "cpu")


def test_each_case_and_each_file_is_tested():
    assert files.names() == RECORDED.keys()
    assert {name.partition("/")[2] for name in RECORDED} == CASES.keys()


@pytest.mark.parametrize(
    "name", [name for name in RECORDED if name.endswith("whole_mp_O2_adam.pt")]
)
def test_a_pickled_run_has_the_ways_back_to_fp32(name):
    parts = files.load(name, "cpu")
    model, mp = parts["model"], parts["mp"]
    exact = {key: value * (1 + 2**-14) for key, value in mp.fp32_state_dict().items()}
    model.load_state_dict(exact)
    assert torch.optim.swa_utils.AveragedModel(model).module.weight.dtype == torch.float32
    mp.release()
    assert torch.equal(model.weight, exact["weight"])

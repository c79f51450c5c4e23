"""Inputs beyond the range of fp16: masks saturate, and data overflows and is named."""

import copy
import gc
import math
import pickle
import weakref

import pytest
import torch
from torch import bfloat16, float32

from halfstep.amp import find_overflow
from halfstep.amp.forward.wrap import describe_overflowing_input
from tests.amp.calls import Calls, State, prepare


@pytest.mark.parametrize("source", [bfloat16, float32, torch.float64])
def test_only_negative_values_saturate(backend, source):
    prepare(model := Calls().to(backend.device))
    values = torch.tensor([1e5, 3e6, -65536, -3e38, -math.inf], device=backend.device, dtype=source)
    expected = [math.inf, math.inf, -65504, -65504, -math.inf]
    assert model(lambda values: values, values).tolist() == expected


FINDING = (
    "The input batch['rows'][0].kept holds values up to 3e+06, which become inf in torch.float16. "
    "A lower loss scale cannot help: scale the data, use dtype=torch.bfloat16, or pass "
    "cast_inputs=False and name the module that takes it in keep_fp32."
)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("options", "finding"),
    [
        ({}, FINDING),
        ({"dtype": bfloat16}, None),
        ({"cast_inputs": False, "keep_fp32": "linear"}, None),
    ],
    ids=["fp16", "bf16", "uncast"],
)
def test_a_large_input_skips_the_step_and_is_named(backend, options, finding, compiled):
    def loss_of(batch):
        return model.linear(batch["rows"][0].kept).tanh().float().sum()  # tanh hides the inf

    torch.compiler.reset()
    mp = prepare(model := Calls().to(backend.device), **options)
    run = torch.compile(model, fullgraph=True, backend="aot_eager") if compiled else model
    values = torch.tensor([[1e5, 0], [3e6, 0]], device=backend.device)
    batch = {"mask": -1e9 * values, "rows": [State(values, None)]}
    mp.backward(run(loss_of, batch))
    assert mp.step().skipped == bool(finding)
    assert describe_overflowing_input(run) == finding
    with find_overflow(run) as report:
        run(loss_of, batch)
    expected = (
        ("", "forward", 3e6, finding) if finding else (None, None, None, "No inf or NaN was seen.")
    )
    assert (report.module, report.direction, report.largest_input, str(report)) == expected


@pytest.mark.parametrize("following", [None, torch.ones(1)])
def test_a_batch_is_kept_until_the_next_forward_and_never_copied(model, following):
    values = torch.full((10000,), 1e6)
    size, storage = len(pickle.dumps(model)), weakref.ref(values.untyped_storage())
    model(lambda *_: None, None, values)
    del values
    assert len(pickle.dumps(model)) < size + 100
    assert describe_overflowing_input(copy.deepcopy(model)) is None
    assert describe_overflowing_input(model).startswith("The input args[0] holds")
    model(lambda _: None, following)
    gc.collect()
    assert describe_overflowing_input(model) is None and storage() is None

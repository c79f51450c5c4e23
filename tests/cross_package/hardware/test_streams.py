"""Kernels go to torch's current stream."""

import pytest
import torch

from halfstep.normalization import layer_norm
from tests.support.training import KERNELS, Training, assert_same_history, make_batches


def test_a_kernel_waits_for_its_input_on_a_side_stream(backend, features):
    source = backend.randn(8, 760)
    expected = layer_norm(source, (760,))  # also compiles, which would outlast the stall
    input = torch.zeros_like(source)
    with features.side_stream():
        features.stall()
        actual = layer_norm(input.copy_(source), (760,))
    assert torch.equal(actual, expected)


@pytest.mark.extended
def test_training_on_a_side_stream(backend, features):
    batches = make_batches(backend.device)
    expected = Training(backend.device).run(batches)
    with features.side_stream():
        training, history = Training(backend.device), []
        for batch in batches:
            features.stall()
            history.append(training.run([batch]))
    assert_same_history(torch.cat(history), expected)
    backend.assert_ran(*KERNELS)

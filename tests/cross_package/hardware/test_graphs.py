"""CUDA graph capture, which freezes every address and every number that the host supplied."""

import pytest
import torch

from halfstep.normalization import dropout_add_layer_norm, rms_norm
from tests.support.training import (
    KERNELS,
    OTHER_OPTIMIZERS,
    Training,
    assert_same_history,
    make_batches,
)


def check_replays(device, features, *options):
    batches = make_batches(device)
    expected = Training(device, *options).run(batches)

    training = Training(device, *options)
    with features.side_stream():  # the warm-up that torch asks for
        history = list(training.run(batches[:2]))
    result, replay = features.capture(training.step)
    for batch in batches[2:]:
        training.feed(batch)
        replay()
        history.append(result.clone())
    assert_same_history(torch.stack(history), expected)


@pytest.mark.parametrize("opt_level", ["O1", "O2"])
def test_replays_of_a_whole_step_follow_the_lr_the_scale_and_a_skip(backend, features, opt_level):
    check_replays(backend.device, features, opt_level)
    backend.assert_ran(*KERNELS)


@pytest.mark.extended
@pytest.mark.parametrize("kernel", OTHER_OPTIMIZERS)
def test_so_do_those_of_the_other_optimizers(backend, features, kernel):
    check_replays(backend.device, features, "O2", OTHER_OPTIMIZERS[kernel])
    backend.assert_ran(kernel)


def test_a_variant_loads_during_capture(backend, features):
    width = 1112  # no other test compiles it
    input = backend.randn(4, width, dtype=torch.bfloat16)
    output, replay = features.capture(lambda: rms_norm(input, (width,)))
    input.copy_(backend.randn(4, width))
    replay()
    assert torch.equal(output, rms_norm(input, (width,)))


def test_each_replay_draws_a_new_dropout_mask(backend, features):
    input, residual = backend.randn(2, 4, 760)

    def work():
        return dropout_add_layer_norm(input, residual, (760,), p=0.5)

    work()
    output, replay = features.capture(work)
    replay()
    first = output.clone()
    replay()
    assert output.isfinite().all()
    assert not torch.equal(output, first)

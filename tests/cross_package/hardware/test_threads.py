"""A thread that has no CUDA context, or another device's."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from halfstep.core.cuda._gpu import gpu_of
from tests.support.kernels import ADD
from tests.support.training import KERNELS, Training, assert_same_history, make_batches


def in_new_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def test_a_launch_is_a_threads_first_use_of_cuda(backend):
    input, output = backend.randn(64), backend.randn(64)
    gpu = gpu_of(input)
    in_new_thread(lambda: gpu.launch(ADD, 1, (input, output), (1.0,)))
    assert torch.equal(output, input + 1)


@pytest.mark.extended
def test_training_in_a_new_thread_on_the_last_device(backend):
    """With several GPUs, that is not the thread's current one."""
    device = backend.device
    if device.type == "cuda":
        device = torch.device("cuda", torch.cuda.device_count() - 1)
    batches = make_batches(device)
    actual = in_new_thread(lambda: Training(device).run(batches))
    assert_same_history(actual, Training(device).run(batches))
    backend.assert_ran(*KERNELS)

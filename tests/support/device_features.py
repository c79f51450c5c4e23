"""Side streams, graphs and the detection of host syncs: the real ones, and emulated likenesses."""

import contextlib
import gc
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from halfstep.core.cuda._gpu import gpu_of
from tools.emulator import Recording


class CudaFeatures:
    @contextlib.contextmanager
    def side_stream(self):
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            yield
        torch.cuda.synchronize()

    def stall(self):
        """Hold up the current stream, so that work wrongly sent to another one runs first."""
        torch.cuda._sleep(200_000_000)  # clock cycles

    def capture(self, work):
        """Return `work`'s result, and a function that replays it. Capturing runs nothing."""
        gc.collect()  # freeing pinned memory records an event, which must not happen in a capture
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = work()
        return result, graph.replay

    @contextlib.contextmanager
    def forbid_syncs(self):
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")


class EmulatedFeatures:
    def __init__(self):
        self.gpu = gpu_of(torch.empty(0))

    def side_stream(self):
        return mock.patch.object(self.gpu, "current_stream", return_value=0)

    def stall(self):
        """Emulated launches end before they return, so nothing can overtake them."""

    def capture(self, work):
        with self.forbid_syncs(), Recording("cpu") as recording:
            return work(), recording.replay

    @contextlib.contextmanager
    def forbid_syncs(self):
        # Host code may read a scalar that is on the CPU, but these stand for device memory.
        with mock.patch.object(torch.Tensor, "is_cpu", False), _NoSyncs():
            yield


class _NoSyncs(TorchDispatchMode):
    """Refuses the ops whose result the host must wait for."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags):
            raise RuntimeError(f"{op} is a synchronizing operation")
        return op(*args, **kwargs or {})

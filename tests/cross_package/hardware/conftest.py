"""What only a GPU can settle. The emulator runs these tests too, so that their code is sound."""

import pytest

from tests.support.backends import AVAILABLE, use_backend
from tests.support.device_features import CudaFeatures, EmulatedFeatures


@pytest.fixture(params=[name for name in AVAILABLE if name in ("emulator", "cuda")])
def backend(request):
    with use_backend(request.param) as chosen:
        yield chosen


@pytest.fixture
def features(backend):
    return CudaFeatures() if backend.device.type == "cuda" else EmulatedFeatures()

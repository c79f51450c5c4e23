import pytest
import torch

from tests.amp.calls import Calls, prepare


@pytest.fixture(params=["eager", "compiled"])
def call(request):
    torch.compiler.reset()
    model = Calls()
    prepare(model)
    is_eager = request.param == "eager"
    return model if is_eager else torch.compile(model, fullgraph=True, backend="aot_eager")


@pytest.fixture
def model():
    prepare(model := Calls())
    return model

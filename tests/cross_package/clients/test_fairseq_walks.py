"""A fused model skips ``train`` and ``set_num_updates`` only where they would change nothing."""

from unittest import mock

import pytest
from torch import nn

from tests.cross_package.clients.fairseq_models import build_criterion, build_model, twins


@pytest.fixture(params=[("transformer", "smoothed"), ("roberta", "masked")], ids=lambda p: p[0])
def model(request):
    arch, criterion = request.param
    ours, _, reasons = twins(build_model(arch), build_criterion(criterion))
    assert not reasons
    return ours.model


def test_idle_calls_visit_no_module(model):
    with mock.patch.object(nn.Module, "named_children", side_effect=AssertionError):
        assert model.train() is model
        model.set_num_updates(3)


def test_each_module_still_gets_the_mode(model):
    [*model.modules()][-1].eval()
    for mode in (True, False, False, True):
        model.train(mode)
        assert {module.training for module in model.modules()} == {mode}
    with pytest.raises(ValueError, match="boolean"):
        model.train(1)


@pytest.mark.parametrize("name", ["train", "set_num_updates"])
@pytest.mark.parametrize("where", ["class", "instance", "patch"])
def test_a_users_method_is_still_called(model, name, where, monkeypatch):
    calls, leaf = [], next(each for each in model.modules() if type(each) is nn.Embedding)
    getattr(model, name)(True)
    if where == "class":
        leaf.added = type("Own", (nn.Module,), {name: lambda _, value: calls.append(value)})()
    elif where == "instance":
        setattr(leaf, name, calls.append)
    else:
        monkeypatch.setattr(nn.Module, name, lambda _, value: calls.append(value), raising=False)
    getattr(model, name)(True)
    assert calls

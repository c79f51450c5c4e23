"""pytorch-pretrained-bert 0.6.2 and pytorch-transformers 1.2.0."""

import pytest
import pytorch_pretrained_bert.modeling
import pytorch_transformers.modeling_bert
import torch

from apex.normalization import FusedLayerNorm
from tests.cross_package.clients import old_bert_runs
from tests.cross_package.clients.baseline import assert_tracks, run_without_shim

NORMS = ("normalization/forward", "normalization/backward")


@pytest.fixture(scope="module")
def baseline():
    return run_without_shim(old_bert_runs)


def test_they_find_the_fused_norm():
    assert pytorch_pretrained_bert.modeling.BertLayerNorm is FusedLayerNorm
    assert pytorch_transformers.modeling_bert.BertLayerNorm is FusedLayerNorm


@pytest.mark.parametrize("loss_scale", [0, 128.0], ids=["dynamic", "static"])
def test_pytorch_pretrained_bert_in_fp16(backend, baseline, loss_scale):
    losses = old_bert_runs.squad(backend.device, loss_scale)
    assert_tracks(losses, baseline["squad"], torch.float16)
    backend.assert_ran(*NORMS, "amp/scaled_norms", "optimizers/adam")


@pytest.mark.parametrize("opt_level", ["O0", "O1", "O2"])
def test_pytorch_transformers(backend, baseline, opt_level):
    losses = old_bert_runs.glue(backend.device, opt_level)
    assert_tracks(losses, baseline["glue"], torch.float32 if opt_level == "O0" else torch.float16)
    backend.assert_ran(*NORMS, "amp/scaled_norms")

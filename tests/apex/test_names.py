"""Clients probe with `except ImportError`, so a name either works or is not there."""

import importlib
import inspect

import pytest

from apex.normalization.fused_layer_norm import FusedLayerNormAffineFunction


@pytest.mark.parametrize(
    "module",
    [
        *("apex.transformer", "apex.RNN", "apex.mlp", "apex.fused_dense", "apex.parallel.LARC"),
        *("apex.contrib.layer_norm", "apex.contrib.sparsity", "apex.contrib.clip_grad"),
        *("apex_C", "syncbn", "fast_multihead_attn", "scaled_masked_softmax_cuda"),
    ],
)
def test_what_is_not_implemented_is_absent(module):
    with pytest.raises(ImportError):
        importlib.import_module(module)


def test_megatron_finds_memory_efficient_in_the_signature():
    assert "memory_efficient" in inspect.getfullargspec(FusedLayerNormAffineFunction.forward).args


def test_amp_state_has_both_of_its_import_paths():
    from apex.amp import _amp_state as short
    from apex.amp._amp_state import _amp_state as long

    assert short is long

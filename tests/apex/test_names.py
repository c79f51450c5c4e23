"""Clients probe one import and then use other names. Each works, or is absent and says why."""

import importlib
import importlib.util
import inspect
import subprocess
import sys

import pytest

import apex
import fused_adam_cuda
from apex.contrib.layer_norm.layer_norm import FastLayerNormFN
from apex.normalization.fused_layer_norm import FusedLayerNormAffineFunction

# What public programs reach by attribute after a bare `import apex`.
REACHED = """
    amp.amp.init amp.frontend.initialize amp.handle.disable_casts amp.scaler.LossScaler
    amp._initialize.applier contrib.optimizers.FP16_Optimizer contrib.optimizers.FusedLAMB
    contrib.optimizers.fused_adam.FusedAdam contrib.xentropy.SoftmaxCrossEntropyLoss
    fp16_utils.fp16_optimizer.FP16_Optimizer fp16_utils.fp16util.BN_convert_float
    fp16_utils.loss_scaler.DynamicLossScaler mlp.mlp.mlp_function
    multi_tensor_apply.multi_tensor_applier optimizers.FusedAdagrad optimizers.FusedNovoGrad
    optimizers.fused_mixed_precision_lamb.FusedMixedPrecisionLamb parallel.LARC.LARC
    parallel.distributed.flat_dist_call parallel.optimized_sync_batchnorm.SyncBatchNorm
""".split()  # noqa: SIM905


@pytest.mark.extended
def test_a_bare_import_reaches_them():
    program = "import apex\n" + "\n".join(f"assert callable(apex.{name})" for name in REACHED)
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.extended
@pytest.mark.parametrize("module", ["amp_C", "apex_C", "fused_adam_cuda", "apex.parallel.LARC"])
def test_any_module_can_be_imported_first(module):
    subprocess.run([sys.executable, "-c", f"import {module}"], check=True)


@pytest.mark.parametrize(
    "module",
    [
        *("apex.transformer", "apex.RNN", "apex.fused_dense", "apex.contrib.sparsity"),
        *("apex.contrib.optimizers.distributed_fused_adam", "apex.amp.lists"),
    ],
)
def test_a_module_that_is_out_of_scope_is_absent_and_says_so(module):
    parent, _, name = module.rpartition(".")
    message = f"{module} is out of scope"
    assert importlib.util.find_spec(module) is None
    for statement in (f"import {module}", f"from {parent} import {name}", f"import {module}.part"):
        with pytest.raises(ModuleNotFoundError, match=message):  # many probes catch only this
            exec(statement)
    with pytest.raises(AttributeError, match=message):
        getattr(importlib.import_module(parent), name)


def test_a_name_that_is_out_of_scope_says_so():
    with pytest.raises(ModuleNotFoundError, match="InstanceNorm3dNVFuser is out of scope"):
        from apex.normalization import InstanceNorm3dNVFuser  # noqa: F401
    with pytest.raises(AttributeError, match="maybe_cast is out of scope"):
        fused_adam_cuda.maybe_cast()
    for module in ("fused_adam_cuda", "apex.contrib.multihead_attn"):
        with pytest.raises(ModuleNotFoundError, match="other is out of scope"):
            exec(f"from {module} import other")
    assert not hasattr(apex, "__version__")


@pytest.mark.parametrize("module", ["syncbn", "fast_multihead_attn", "scaled_masked_softmax_cuda"])
def test_an_extension_that_is_not_implemented_is_absent(module):
    with pytest.raises(ImportError):
        importlib.import_module(module)


@pytest.mark.parametrize("function", [FusedLayerNormAffineFunction, FastLayerNormFN])
def test_megatron_finds_memory_efficient_in_the_signature(function):
    assert "memory_efficient" in inspect.getfullargspec(function.forward).args


def test_amp_state_has_both_of_its_import_paths():
    from apex.amp import _amp_state as short
    from apex.amp._amp_state import _amp_state as long

    assert short is long

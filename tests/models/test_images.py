"""ViT and DINOv2, with every head."""

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from halfstep.amp import MixedPrecision
from halfstep.core.torch_private import tree_leaves
from halfstep.models import fuse, report
from halfstep.optimizers import FusedAdam
from tests.models.encoders import (
    WIDTH,
    assert_near,
    assert_same_gradients,
    assert_same_outputs,
    exact_twin,
    on_cpu,
    pretend_a_new_release,
)
from tests.models.images import CLASSES, batch_for, tiny

VIT, DINOV2 = "ViTForImageClassification", "Dinov2ForImageClassification"


def pair(name, device="cpu", **options):
    model = tiny(name, **options)
    twin = exact_twin(model)
    return fuse(model.to(device)), twin


def assert_trains_alike(model, twin, batch, **options):
    outputs = model(**batch, **options), twin(**on_cpu(batch), **options)
    for output in outputs:
        tensors = [t for each in output.values() for t in (each if type(each) is tuple else [each])]
        sum(each.sin().mean() for each in tensors).backward()
    assert_same_outputs(*outputs)
    assert_same_gradients(model, twin)


def assert_fused(model):
    result = report(model)
    assert "whole layers" in str(result) and not result.left and "own layers" not in str(result)


@pytest.mark.parametrize("name", CLASSES)
def test_every_head(name):
    (model, twin), batch = pair(name), batch_for(name)
    assert_trains_alike(model, twin, batch)
    assert_trains_alike(model, twin, batch, output_hidden_states=True)
    with torch.no_grad():
        assert_same_outputs(model.eval()(**batch), twin.eval()(**batch))
        as_tuple, expected = (each(**batch, return_dict=False) for each in (model, twin))
    assert type(as_tuple) is tuple and [*map(type, as_tuple)] == [*map(type, expected)]
    assert_fused(model)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        (VIT, {"qkv_bias": False, "hidden_act": "quick_gelu", "attn_implementation": "eager"}),
        (DINOV2, {"use_swiglu_ffn": True}),
        ("Dinov2Backbone", {"out_indices": [0, 1], "reshape_hidden_states": False}),
        ("Dinov2Backbone", {"apply_layernorm": False, "output_hidden_states": True}),
    ],
)
def test_configurations(name, options):
    model, twin = pair(name, **options)
    assert_trains_alike(model, twin, batch_for(name))
    assert_fused(model)


@pytest.mark.parametrize("name", ["ViTModel", "Dinov2Model", "Dinov2Backbone"])
def test_images_of_another_size(name):
    (model, twin), batch = pair(name), {"pixel_values": torch.randn(2, 2, 5, 9)}
    options = {"interpolate_pos_encoding": True} if name == "ViTModel" else {}
    assert_trains_alike(model, twin, batch, **options)
    assert_fused(model)
    if options:
        with pytest.raises(ValueError, match="doesn't match model"):
            model(**batch)


@pytest.mark.parametrize("name", [VIT, DINOV2])
@pytest.mark.parametrize(("level", "dtype"), [("O1", torch.float16), ("O2", torch.bfloat16)])
def test_mixed_precision(backend, name, level, dtype):
    model = tiny(name).to(dtype).to(backend.device, torch.float32)
    twin, batch = exact_twin(model), batch_for(name, backend.device)
    optimizer = FusedAdam(model.parameters())
    mp = MixedPrecision(fuse(model), optimizer, level, dtype=dtype, loss_scale=64.0)
    mp.backward(model(**batch).loss)
    assert_fused(model)
    twin(**on_cpu(batch)).loss.backward()
    assert_same_gradients(model, twin, 16 * torch.finfo(dtype).eps)
    backend.assert_ran("models/attention_backward")


@pytest.mark.parametrize("name", [VIT, DINOV2])
def test_with_dropout_double_backward_starts_from_the_same_gradients(backend, name):
    model = fuse(tiny(name, dropout=0.3, attn_implementation="eager").to(backend.device))
    loss, params = model(**batch_for(name, backend.device)).loss, [*model.parameters()]
    by_node = torch.autograd.grad(loss, params, retain_graph=True)
    by_parts = torch.autograd.grad(loss, params, create_graph=True)
    assert_near(
        *(
            nn.utils.parameters_to_vector([g.reshape(-1) for g in each])
            for each in (by_node, by_parts)
        )
    )
    backend.assert_ran("models/attention_backward")


def test_the_last_layer_runs_on_the_class_token_only():
    model = fuse(tiny(VIT))
    with FlopCounterMode(display=False) as counter:
        model(**batch_for(VIT))
    tokens, first, tail = 40, 4, WIDTH * WIDTH + 2 * WIDTH * 72
    products = 2 * tokens * 3 * WIDTH * WIDTH + (tokens + first) * tail + first * WIDTH * 2
    assert counter.get_flop_counts()["Global"][torch.ops.aten.addmm] == 2 * products


def test_a_call_of_the_librarys_layers_does_not_end_the_fusion():
    """To record outputs, transformers 4 patches each forward, and then puts the old one back."""
    model, _ = pair(VIT, attn_implementation="eager")
    assert model(**batch_for(VIT), output_attentions=True, output_hidden_states=True).attentions
    model(**batch_for(VIT))
    assert_fused(model)


def test_stochastic_depth_runs_the_librarys_layers_in_training():
    (model, twin), batch = pair(DINOV2, drop_path_rate=0.5), batch_for(DINOV2)
    assert "stochastic depth" in report(model).left["dinov2"]
    assert_same_outputs(model.eval()(**batch), twin.eval()(**batch))
    assert_fused(model)


@pytest.mark.parametrize("name", [VIT, "Dinov2Model"])
def test_a_hook_may_drop_patches(name):
    model, twin = pair(name)
    for each in (model, twin):
        each.base_model.embeddings.register_forward_hook(lambda _, __, tokens: tokens[:, ::2])
    assert_trains_alike(model, twin, batch_for(name))
    assert_fused(model)


@pytest.mark.parametrize("weights", [torch.float32, torch.float16])
@pytest.mark.parametrize("name", ["ViTModel", "Dinov2Model", "Dinov2Backbone"])
def test_under_autocast_outputs_have_the_librarys_dtypes(backend, name, weights):
    model = tiny(name, apply_layernorm=False).to(backend.device, weights)
    batch = batch_for(name, backend.device)

    def dtypes():
        with torch.autocast(backend.device.type, torch.float16):
            outputs = model(**batch, output_hidden_states=True), model(**batch)
            return [each.dtype for each in tree_leaves([each.to_tuple() for each in outputs])]

    expected = dtypes()
    fuse(model)
    assert dtypes() == expected
    backend.assert_ran("normalization/forward")


@pytest.mark.extended
@pytest.mark.parametrize("name", CLASSES)
def test_a_new_release_with_the_same_results_is_fused(name, monkeypatch):
    pretend_a_new_release(monkeypatch)
    model, _ = pair(name)
    assert_fused(model)
    assert "in a trial" in str(report(model))

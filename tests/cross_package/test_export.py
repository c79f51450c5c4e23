"""Exported programs hold standard ops only, and run where halfstep is not installed."""

import subprocess
import sys

import onnxruntime
import pytest
import torch
from torch import nn

from halfstep.amp.forward.policy import Policy
from halfstep.normalization import FusedLayerNorm, FusedRMSNorm, dropout_add_layer_norm
from halfstep.xentropy import cross_entropy, linear_cross_entropy

pytestmark = [
    pytest.mark.extended,
    pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
]

WIDTH = 8
DYNAMIC_BATCH = [{0: torch.export.Dim.DYNAMIC}] * 2
WITHOUT_HALFSTEP = """
import sys
sys.modules["halfstep"] = None  # importing it now fails
import torch
for path in sys.argv[2:]:
    torch.save(torch.export.load(path).module()(*torch.load(sys.argv[1])), path + ".out")
"""


class EveryOp(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.rms = nn.Linear(WIDTH, WIDTH), FusedRMSNorm(WIDTH)
        self.norm, self.plane = FusedLayerNorm(WIDTH), FusedLayerNorm((5, WIDTH), bias=False)
        self.class_weight = nn.Parameter(torch.rand(WIDTH), requires_grad=False)
        for norm in (self.rms, self.norm, self.plane):
            nn.init.uniform_(norm.weight)

    def forward(self, input, target):
        hidden, (weight, bias) = self.linear(input), self.linear.parameters()
        logits, affine = hidden.transpose(1, 2), self.norm.parameters()
        return (
            self.norm(hidden),
            self.plane(hidden),
            self.rms(hidden),
            dropout_add_layer_norm(hidden, input, WIDTH, *affine, p=0.5, training=self.training),
            cross_entropy(logits, target),
            cross_entropy(logits, target, self.class_weight, label_smoothing=0.2),
            cross_entropy(logits, target, reduction="none"),
            cross_entropy(logits, logits.softmax(1), self.class_weight, label_smoothing=0.2),
            linear_cross_entropy(hidden, weight, target, linear_bias=bias, reduction="sum"),
            linear_cross_entropy(hidden, weight, target, reduction="none"),
        )


def model_at(level):
    model = EveryOp().eval()
    Policy.of_level(level, torch.float16).apply(model)
    return model


def batch(rows):
    target = torch.randint(WIDTH, (rows, 5))
    target[0, 1] = -100
    return torch.randn(rows, 5, WIDTH), target


def assert_alike(actual, expected, level):
    tolerance = 1e-5 if level == "O0" else 4e-3  # four roundings to fp16
    torch.testing.assert_close(tuple(actual), expected, atol=tolerance, rtol=tolerance)


def onnx_outputs(model, path, dynamo, inputs, **options):
    if dynamo:
        options["dynamic_shapes"] = DYNAMIC_BATCH
    else:
        options["dynamic_axes"] = {"input": [0], "target": [0]}
    names = ["input", "target"]
    torch.onnx.export(model, batch(3), path, input_names=names, dynamo=dynamo, **options)
    feed = {name: tensor.numpy() for name, tensor in zip(names, inputs, strict=True)}
    session = onnxruntime.InferenceSession(path, disabled_optimizers=["EliminateDropout"])
    return list(map(torch.tensor, session.run(None, feed)))


def test_programs_run_in_a_process_without_halfstep(tmp_path):
    inputs, expected = batch(4), {}
    torch.save(inputs, tmp_path / "inputs.pt")
    # Strict export records the wrong dtypes under any autocast, so O1 is left to the default.
    for level, strict in [("O0", False), ("O0", True), ("O1", False), ("O2", False), ("O2", True)]:
        model, path = model_at(level), tmp_path / f"{level}_{strict}.pt2"
        program = torch.export.export(model, batch(3), dynamic_shapes=DYNAMIC_BATCH, strict=strict)
        torch.export.save(program, path)
        expected[path] = model(*inputs), level
    command = [sys.executable, "-c", WITHOUT_HALFSTEP, tmp_path / "inputs.pt", *expected]
    subprocess.run(command, check=True)
    for path, (outputs, level) in expected.items():
        assert_alike(torch.load(f"{path}.out"), outputs, level)


@pytest.mark.parametrize("level", ["O0", "O1", "O2"])
@pytest.mark.parametrize("dynamo", [True, False])
def test_onnxruntime_gives_the_same_results(tmp_path, dynamo, level):
    model, inputs = model_at(level), batch(4)
    assert_alike(
        onnx_outputs(model, tmp_path / "model.onnx", dynamo, inputs), model(*inputs), level
    )


@pytest.mark.parametrize("dynamo", [True, False])
def test_torch_s_own_norm_is_exported_with_one_dtype_at_o1(tmp_path, dynamo):
    class Unfused(nn.Sequential):
        def forward(self, input, target):
            return (super().forward(input + target[..., None].sign()),)

    model, inputs = Unfused(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)).eval(), batch(4)
    Policy.of_level("O1", torch.float16).apply(model)
    assert_alike(onnx_outputs(model, tmp_path / "model.onnx", dynamo, inputs), model(*inputs), "O1")


class Dropping(nn.Module):
    def forward(self, input, target):
        return dropout_add_layer_norm(input * 0 + 1, target[..., None] * input * 0, WIDTH, p=0.25)


@pytest.mark.parametrize("how", ["export", "onnx", "older onnx"])
def test_dropout_in_training_is_exported(tmp_path, how):
    inputs = batch(200)
    if how == "export":
        output = torch.export.export(Dropping(), inputs).module()(*inputs)
    else:
        options = {} if how == "onnx" else {"training": torch.onnx.TrainingMode.TRAINING}
        path = tmp_path / "model.onnx"
        (output,) = onnx_outputs(Dropping(), path, how == "onnx", inputs, **options)
    assert (output < -0.1).float().mean().item() == pytest.approx(0.25, abs=0.03)


def test_the_compiler_keeps_the_registered_ops():
    targets = []

    def record(graph, inputs):
        targets.extend(node.target for node in graph.graph.nodes)
        return graph

    torch.compile(EveryOp(), backend=record, fullgraph=True)(*batch(3))
    ops = torch.ops.halfstep
    assert {ops.norm, ops.cross_entropy, ops.linear_cross_entropy} <= set(targets)
    assert torch.nn.functional.dropout not in targets

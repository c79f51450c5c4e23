"""Options, changes and calls that the fused layers must notice, and what the log then says."""

import functools
import importlib.util
import inspect

import pytest
import torch
from fairseq import modules, utils
from fairseq.criterions import label_smoothed_cross_entropy
from fairseq.distributed import ModuleProxyWrapper
from fairseq.modules import transformer_layer
from torch import nn

from halfstep.integrations.fairseq import _model
from tests.cross_package.clients.fairseq_layers import (
    PRE_NORM,
    fused_twins,
    reports,
    watch_packings,  # noqa: F401
)
from tests.cross_package.clients.fairseq_models import (
    HEAD,
    PAD,
    WORDS,
    assert_same,
    build_criterion,
    build_model,
    sample_for,
    twins,
)


def test_a_model_is_read_once_and_again_after_a_change(monkeypatch):
    ours, plain = fused_twins()
    sample, reads, read = sample_for("transformer", "smoothed"), [], _model._read
    monkeypatch.setattr(_model, "_read", lambda model: reads.append(model) or read(model))
    ours(sample)
    assert not reads
    for run in (ours, plain):
        run.model.decoder.layers[1] = run.model.decoder.layers[0]
        run.model.encoder.embed_scale = 2.0
    for _ in range(2):
        assert_same(ours(sample), plain(sample))
    assert len(reads) == 1


@pytest.mark.parametrize(
    ("arch", "options", "reason"),
    [
        ("transformer", {"quant_noise_pq": 0.1}, "quantization noise"),
        ("transformer", {"cross_self_attention": True}, "--cross-self-attention"),
        ("transformer", {"activation_fn": "tanh"}, "the activation tanh"),
        ("transformer_lm", {"scale_fc": True}, "--scale-fc"),
        ("transformer_align", {}, "the model: halfstep does not know TransformerAlignModel"),
    ],
)
def test_an_option_that_the_layers_lack_is_named(arch, options, reason, packings, caplog):
    ours, plain, left = twins(build_model(arch, **options), build_criterion("smoothed"))
    assert left["layers"] == reason
    sample = sample_for(arch, "smoothed")
    assert_same(ours(sample), plain(sample))
    assert not packings
    assert not reports(caplog)  # the first line has said it


def doubling(function):
    """Doubles the positive outputs alone, which no norm can undo."""

    @functools.wraps(function)
    def doubled(*args, **kwargs):
        output = function(*args, **kwargs)
        if isinstance(output, tuple):
            return output[0] + output[0].relu(), *output[1:]
        return output + output.relu()

    return doubled


def patching(owner, name):
    return lambda run, patch: patch.setattr(
        owner, name, doubling(inspect.unwrap(getattr(owner, name)))
    )


def subclassing(path):
    def change(run, patch):
        kind = type(module := run.model.get_submodule(path))
        module.__class__ = type("Mine", (kind,), {"forward": doubling(kind.forward)})

    return change


def replacing(path, name="forward"):
    def change(run, patch):
        module = run.model.get_submodule(path)
        setattr(module, name, doubling(getattr(module, name)))

    return change


def hooking(path):
    hook = doubling(lambda module, inputs, output: output)
    return lambda run, patch: run.model.get_submodule(path).register_forward_hook(hook)


LAYER = transformer_layer.TransformerDecoderLayerBase

CHANGES = {
    "Base.residual_connection has been patched": patching(LAYER, "residual_connection"),
    "MultiheadAttention.forward has been patched": patching(modules.MultiheadAttention, "forward"),
    "Linear.forward has been patched": patching(nn.Linear, "forward"),
    "nll_loss has been patched": patching(label_smoothed_cross_entropy, "label_smoothed_nll_loss"),
    "utils.softmax has been patched": patching(utils, "softmax"),
    "utils.log_softmax has been patched": lambda run, patch: patch.setattr(
        utils, "log_softmax", lambda x, dim, onnx_trace: (x.float() / 2).log_softmax(dim)
    ),
    "encoder.layers.1: halfstep does not know Mine": subclassing("encoder.layers.1"),
    "final_layer_norm: halfstep does not know": subclassing("decoder.layers.0.final_layer_norm"),
    "the model: halfstep does not know Mine": subclassing(""),
    "decoder.layers.0: its forward has been replaced": replacing("decoder.layers.0"),
    "decoder: its output_layer has been replaced": replacing("decoder", "output_layer"),
    "the model: its forward has been replaced": replacing(""),
    "encoder.layers.0.fc1 has a hook": hooking("encoder.layers.0.fc1"),
    "decoder.output_projection has a hook": hooking("decoder.output_projection"),
    "the model has a hook": hooking(""),
}


@pytest.mark.parametrize("reason", CHANGES)
def test_a_change_during_a_run_takes_effect_and_is_logged_once(reason, monkeypatch, caplog):
    ours, plain = fused_twins(**PRE_NORM)
    sample = sample_for("transformer", "smoothed")
    before = ours(sample)[0]["loss"]
    for run in (ours, plain):
        CHANGES[reason](run, monkeypatch)
    for _ in range(2):
        assert_same(results := ours(sample), plain(sample))
    assert float(results[0]["loss"]) != pytest.approx(float(before))
    (line,) = reports(caplog)
    assert reason in line


def test_a_forward_under_no_grad_counts_as_a_patch(monkeypatch):
    ours, plain = fused_twins()
    kind, sample = type(ours.model.encoder), sample_for("transformer", "smoothed")
    monkeypatch.setattr(kind, "forward", torch.no_grad()(kind.forward))
    assert_same(results := ours(sample), plain(sample))
    assert results[1]["encoder.layers.0.fc1.weight"] is None


def test_an_edited_source_file_is_noticed(tmp_path, monkeypatch):
    """A comment changes nothing, and code does."""
    source = inspect.getsource(transformer_layer)
    for number, edit in enumerate(["residual + x  # mine", "residual - x"]):
        (file := tmp_path / f"edited{number}.py").write_text(source.replace("residual + x", edit))
        spec = importlib.util.spec_from_file_location(transformer_layer.__name__, file)
        spec.loader.exec_module(edited := importlib.util.module_from_spec(spec))
        function = edited.TransformerDecoderLayerBase.residual_connection
        monkeypatch.setattr(LAYER, "residual_connection", function)
        left = twins(build_model("transformer"), build_criterion("plain"))[2]
        assert ("residual_connection has been patched" in str(left)) == bool(number)


def test_a_hook_on_an_embedding_or_a_heads_layer_still_runs(packings):
    ours, plain = fused_twins("roberta", "classes")
    for run in (ours, plain):
        hooking("encoder.sentence_encoder.embed_tokens")(run, None)
        hooking(f"classification_heads.{HEAD}.dense")(run, None)
    sample = sample_for("roberta", "classes")
    assert_same(ours(sample), plain(sample))
    assert packings


def test_a_call_that_the_layers_lack_is_logged(packings, caplog):
    ours, plain = fused_twins()
    sample = sample_for("transformer", "smoothed")
    losses = (run.criterion(run.model, sample, reduce=False)[0].float() for run in (ours, plain))
    torch.testing.assert_close(*losses)

    def hooked(model):
        parallel = nn.ModuleDict({"module": model})
        parallel.forward = model.forward
        return ModuleProxyWrapper(parallel)

    assert_same(ours(sample, wrap=hooked), plain(sample))
    sample["net_input"]["return_all_hiddens"] = True
    assert_same(ours(sample), plain(sample))
    assert not packings
    assert [line.partition("layers ")[2] for line in reports(caplog)] == [
        "(the loss of each token is wanted)",
        "(the model: halfstep does not know ModuleDict)",
        "(the model is given return_all_hiddens)",
    ]


@pytest.mark.parametrize("name", ["src_tokens", "target"])
def test_a_token_out_of_range_is_an_error(name):
    sample = sample_for("transformer", "smoothed")
    {**sample, **sample["net_input"]}[name][0, 0] = len(WORDS)
    with pytest.raises(IndexError, match="out of range"):
        fused_twins()[0](sample)


def test_a_batch_that_cannot_be_packed_is_logged(packings, caplog):
    ours, plain = fused_twins("transformer_lm", "plain")
    sample = sample_for("transformer_lm", "plain")
    sample["net_input"]["src_tokens"][1] = sample["target"][1] = PAD
    assert_same(ours(sample), plain(sample))
    ours, _ = fused_twins("bart_base", "classes")
    sample = sample_for("bart_base", "classes")
    sample["net_input"]["src_tokens"][0, 0] = WORDS.eos()
    with pytest.raises(RuntimeError, match="shape"):  # fairseq's own error
        ours(sample)
    assert not packings
    first, second = reports(caplog)
    assert "a sequence has no real token" in first
    assert "different numbers of eos" in second


def test_a_model_that_was_compiled_in_place_runs_the_fused_layers(packings):
    ours, plain = fused_twins()
    sample, graphs = sample_for("transformer", "smoothed"), []
    ours.model.compile(backend=lambda graph, inputs: graphs.append(graph) or graph)
    assert_same(ours(sample), plain(sample))
    assert len(packings) == 2
    assert not graphs

"""fairseq's models on fused layers, against their own code."""

import copy
import functools
import importlib.util
import inspect
import logging
import pickle

import pytest
import torch
from fairseq import models, modules, utils
from fairseq.criterions import label_smoothed_cross_entropy
from fairseq.distributed import ModuleProxyWrapper
from fairseq.modules import transformer_layer
from fairseq.sequence_generator import SequenceGenerator
from torch import bfloat16, float16, float32, nn

from halfstep.integrations.fairseq import _forward, _model
from tests.cross_package.clients.fairseq_models import (
    HEAD,
    PAD,
    WORDS,
    Run,
    assert_same,
    build_criterion,
    build_model,
    sample_for,
    twins,
)

KINDS = [
    ("transformer", "smoothed"),
    ("transformer_lm", "plain"),
    ("roberta", "masked"),
    ("roberta", "classes"),
    ("bart_base", "plain"),
    ("bart_base", "classes"),
]
PRE_NORM = {"encoder_normalize_before": True, "decoder_normalize_before": True}
LAYERDROP = {"encoder_layerdrop": 0.5, "decoder_layerdrop": 0.5}
each_kind = pytest.mark.parametrize(("arch", "criterion"), KINDS)


@pytest.fixture(autouse=True)
def packings(monkeypatch, caplog):
    """The packing of each encoder and decoder that ran fused."""
    caplog.set_level(logging.INFO)
    seen, encode = [], _forward.encode

    def recording(embedded, stack, batch, **options):
        seen.append(batch.packing)
        return encode(embedded, stack, batch, **options)

    monkeypatch.setattr(_forward, "encode", recording)
    return seen


def fused_twins(arch="transformer", criterion="smoothed", *place, **options):
    ours, plain, left = twins(build_model(arch, **options), build_criterion(criterion), *place)
    assert not left
    return ours, plain


def reports(caplog):
    return [r.message for r in caplog.records if r.name == "halfstep.integrations.fairseq"]


@each_kind
@pytest.mark.parametrize("options", [{}, PRE_NORM], ids=["stock", "pre-norm"])
def test_each_model_is_fairseqs(arch, criterion, options, packings, caplog):
    ours, plain = fused_twins(arch, criterion, **options)
    sides = 2 if arch in ("transformer", "bart_base") else 1
    samples = [
        *(sample_for(arch, criterion, *left) for left in [(0, 0), (1, 0), (1, 1)]),
        sample_for(arch, criterion, lengths=(5, 5)),
        sample_for(arch, criterion, lengths=(1,)),
    ]
    for sample in samples:
        assert_same(ours(sample), plain(sample))
    for run in (ours, plain):
        run.model.eval()
    with torch.no_grad():
        assert_same(ours(samples[1]), plain(samples[1]))
    assert len(packings) == 6 * sides
    assert all(each.skips_padding for each in packings[:sides])
    assert not reports(caplog)


def test_every_stock_architecture_is_fused(packings):
    criteria = {"Transformer": "smoothed", "TransformerLanguage": "plain", "BART": "smoothed"}
    criteria["Roberta"], left = "masked", {}
    not_adaptive = dict.fromkeys(
        ["adaptive_input", "adaptive_softmax_cutoff", "tie_adaptive_weights"]
    )
    for arch, kind in models.ARCH_MODEL_REGISTRY.items():
        if criterion := criteria.get(kind.__name__.removesuffix("Model")):
            model = build_model(arch, encoder_layers=1, decoder_layers=1, **not_adaptive)
            ours, plain, left[arch] = twins(model, build_criterion(criterion))
            sample = sample_for(arch if criterion != "masked" else "roberta", criterion)
            assert_same(ours(sample), plain(sample))
    assert len(left) > 30
    assert not any(left.values())
    assert len(packings) > len(left)


@pytest.mark.parametrize(
    "options",
    [
        {"activation_fn": "gelu"},
        {"activation_fn": "gelu_accurate"},
        {"share_all_embeddings": True},
        {"share_decoder_input_output_embed": True, "no_scale_embedding": True},
        {"encoder_learned_pos": True, "decoder_learned_pos": True, "layernorm_embedding": True},
        {"no_token_positional_embeddings": True},
        {"encoder_embed_dim": 8, "encoder_attention_heads": 1},
        {"decoder_output_dim": 12},
        {"no_cross_attention": True},
        {"encoder_normalize_before": True},
        {"max_source_positions": 3, "max_target_positions": 3},
        {"checkpoint_activations": True},
        {"offload_activations": True, **PRE_NORM},
    ],
    ids=lambda options: next(iter(options)),
)
def test_options(options, packings):
    ours, plain = fused_twins(**options)
    sample = sample_for("transformer", "smoothed", left_source=True)
    for _ in range(2):
        assert_same(ours(sample), plain(sample))
    assert len(packings) == 4


@pytest.mark.parametrize(
    "options",
    [{"decoder_input_dim": 8}, {"adaptive_input": True, "adaptive_input_cutoff": "8,16"}],
    ids=lambda options: next(iter(options)),
)
def test_a_language_models_other_embeddings(options, packings):
    ours, plain = fused_twins("transformer_lm", "smoothed", adaptive_input_factor=2, **options)
    sample = sample_for("transformer_lm", "smoothed")
    assert_same(ours(sample), plain(sample))
    assert packings


@pytest.mark.parametrize("options", [{"smoothing": 0.0}, {"prefix": 2}, {"prefix": 99}], ids=str)
def test_the_criterions_options(options, packings):
    ours, plain, _ = twins(build_model("transformer"), build_criterion("smoothed", **options))
    for left in (False, True):
        sample = sample_for("transformer", "smoothed", left, left)
        with torch.no_grad():  # so that some are right
            best = plain.model(**sample["net_input"])[0].argmax(-1)
        sample["target"][::2] = best.where(sample["target"] != PAD, PAD)[::2]
        assert_same(results := ours(sample), plain(sample))
        assert results[0]["n_correct"] or not results[0]["total"]
    assert len(packings) == 4


def test_regression_with_pruned_heads_and_regularisers(packings):
    options = {"regression": True, "mha_reg_scale_factor": 0.1, "ffn_reg_scale_factor": 0.1}
    model = build_model("roberta", **options)
    attention = model.encoder.sentence_encoder.layers[0].self_attn
    attention._adaptive_prune_heads(attention._get_reserve_head_index(1))
    attention._set_skip_embed_dim_check()
    ours, plain, _ = twins(model, build_criterion("classes", regression=True))
    sample = sample_for("roberta", "classes")
    assert_same(ours(sample), plain(sample))
    assert packings


@pytest.mark.parametrize(("arch", "criterion"), [KINDS[0], KINDS[1], KINDS[2]])
@pytest.mark.parametrize("targets", ["on padding", "none"])
def test_unusual_targets(arch, criterion, targets, packings):
    ours, plain = fused_twins(arch, criterion)
    for left in (False, True):
        sample = sample_for(arch, criterion, left, left)
        sample["target"].fill_(PAD if targets == "none" else 7)
        assert_same(ours(sample), plain(sample))
    assert packings


@pytest.mark.parametrize(("arch", "criterion"), KINDS[2:4] + KINDS[5:])
def test_the_last_layer_runs_on_the_rows_that_are_read(arch, criterion, packings):
    sample = sample_for(arch, criterion)
    fused_twins(arch, criterion)[0](sample)
    read = (sample["target"] != PAD).sum() if criterion == "masked" else len(sample["target"])
    assert len(packings[-1].read_from_packed.taken) == read


@each_kind
def test_layerdrop_leaves_out_the_same_layers(arch, criterion, packings):
    ours, plain = fused_twins(arch, criterion, **LAYERDROP)
    sample, unused = sample_for(arch, criterion), set()
    for seed in range(8):
        assert_same(results := ours(sample, seed), plain(sample, seed))
        unused.add(sum(grad is None for grad in results[1].values()))
    assert len(unused) >= 3
    for run in (ours, plain):
        run.model.eval()
    assert_same(ours(sample), plain(sample))
    assert len(packings) >= 9


@pytest.mark.parametrize(("arch", "criterion"), [KINDS[0], KINDS[1], KINDS[2], KINDS[5]])
@pytest.mark.parametrize("dtype", [float32, float16, bfloat16], ids=str)
def test_each_precision_on_each_backend(backend, arch, criterion, dtype, packings):
    # ReLU's gradient jumps where rounding changes a sign.
    ours, plain = fused_twins(arch, criterion, backend.device, dtype, activation_fn="gelu")
    sample = sample_for(arch, criterion, left_source=arch == "transformer")
    results = ours(utils.move_to_cuda(sample, backend.device))
    assert_same(results, plain(sample), 1e-5 if dtype == float32 else 16 * torch.finfo(dtype).eps)
    assert all(each.dtype == dtype for each in results[1].values() if each is not None)
    assert packings
    backend.assert_ran("normalization/backward", "models/activation")


@each_kind
def test_autocast(backend, arch, criterion, packings):
    options = {"activation_fn": "gelu", "offload_activations": True}
    ours, plain = fused_twins(arch, criterion, backend.device, float32, **options)
    sample = sample_for(arch, criterion)

    def under_autocast(model, sample):
        with torch.autocast(backend.device.type, float16):
            return ours.criterion(model, sample)

    results = Run(ours.model, under_autocast)(utils.move_to_cuda(sample, backend.device))
    assert_same(results, plain(sample), 16 * torch.finfo(float16).eps)
    assert packings


def test_a_common_tokens_gradient_is_summed_in_fp32():
    ours, _ = fused_twins("roberta", "masked", "cpu", bfloat16)
    lookup = _model.recall(ours.model).encoder.embedding.tokens
    lookup(torch.tensor([[5, PAD]]).repeat(4096, 1)).sum().backward()
    assert lookup.module.weight.grad[[5, PAD], 0].tolist() == [4096, 0]


def test_each_dropout_is_applied_at_its_own_rate():
    """With one dropout on at a time, the loss moves as far as fairseq's does."""
    ours, plain = fused_twins(encoder_layers=1, decoder_layers=1)
    sample = sample_for("transformer", "smoothed", lengths=[6] * 200)

    def change(run, name):
        def losses(p):
            run.model.get_submodule(name).p = p
            return run(sample)[1]["decoder.output_projection.weight"].clone()

        return float((losses(0.4) - losses(0.0)).norm())

    names = [n for n, m in plain.model.named_modules() if isinstance(m, modules.FairseqDropout)]
    assert len(names) == 9
    for name in names:
        assert change(ours, name) == pytest.approx(change(plain, name), rel=0.25), name


def test_checkpoints_save_less_and_keep_dropouts_masks(backend):
    dropouts = {"dropout": 0.2, "attention_dropout": 0.2, "activation_dropout": 0.2}
    sample, results, saved = sample_for("transformer", "smoothed"), [], []

    def count(tensor):
        saved[-1] += tensor.numel() * (not isinstance(tensor, nn.Parameter))
        return tensor

    for option in ({}, {"checkpoint_activations": True}, {"offload_activations": True}):
        saved.append(0)
        place, options = (backend.device, float32), {**dropouts, **option}
        ours, _ = fused_twins("transformer", "smoothed", *place, **options)
        with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            results.append(ours(utils.move_to_cuda(sample, backend.device)))
        torch.testing.assert_close(results[-1], results[0])
    assert saved[0] / 2 > saved[1] > saved[2]


def test_frozen_parts_get_no_gradient():
    ours, plain = fused_twins()
    sample = sample_for("transformer", "smoothed")
    for part in ("", "encoder", "decoder.layers.0", "decoder.output_projection"):
        for run in (ours, plain) if part else ():
            run.model.get_submodule(part).requires_grad_(False)
        assert_same(ours(sample), plain(sample))


def test_other_callers_get_fairseqs_outputs(packings):
    ours, plain = fused_twins()
    sample = sample_for("transformer", "smoothed", left_source=True)
    expected = ours(sample)
    packings.clear()
    torch.testing.assert_close(*(run.model(**sample["net_input"]) for run in (ours, plain)))
    assert inspect.signature(ours.model.forward) == inspect.signature(plain.model.forward)
    assert [*ours.model.state_dict()] == [*plain.model.state_dict()]

    def translations(run):
        generator = SequenceGenerator([run.model], WORDS, beam_size=2, max_len_b=5)
        return [best["tokens"].tolist() for best, _ in generator.generate([run.model], sample)]

    assert translations(ours) == translations(plain)
    assert not packings
    ours.model.train()
    for each in (ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert_same(each(sample), expected)
    assert len(packings) == 6


def test_a_fused_encoder_layer_counts_as_trained():
    """PyPI's 0.12.2 has this flag. Until it is set, generating uses stale copies of the weights."""
    layers = (model := build_model("transformer")).encoder.layers
    for layer in layers:
        layer.ever_training = False
    twins(model, build_criterion("smoothed"))[0](sample_for("transformer", "smoothed"))
    assert all(layer.ever_training for layer in layers)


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


@pytest.mark.parametrize(("arch", "criterion"), KINDS[:3])
def test_two_long_batches_before_one_backward(arch, criterion, packings):
    limits = dict.fromkeys(("max_source_positions", "max_target_positions", "max_positions"), 300)
    samples = [sample_for(arch, criterion, True, lengths=each) for each in [(290, 70), (3, 140)]]

    def both(run):
        def summed(model, samples):
            return sum(run.criterion(model, sample)[0] for sample in samples), 1, {}

        return Run(run.model, summed)(samples)

    assert_same(*map(both, fused_twins(arch, criterion, **limits)))
    assert packings

"""fairseq's models on fused layers, against their own code."""

import copy
import inspect
import pickle

import pytest
import torch
from fairseq import models, modules, utils
from fairseq.sequence_generator import SequenceGenerator
from torch import bfloat16, float16, float32, nn

from halfstep.integrations.fairseq import _model
from tests.cross_package.clients.fairseq_layers import (
    PRE_NORM,
    fused_twins,
    reports,
    watch_packings,  # noqa: F401
)
from tests.cross_package.clients.fairseq_models import (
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

LAYERDROP = {"encoder_layerdrop": 0.5, "decoder_layerdrop": 0.5}

each_kind = pytest.mark.parametrize(("arch", "criterion"), KINDS)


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

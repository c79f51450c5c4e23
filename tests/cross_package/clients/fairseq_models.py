"""Tiny models and criteria of fairseq's, each with an unfused twin, and batches for them."""

import copy
from argparse import Namespace
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from fairseq import models
from fairseq.criterions import cross_entropy, label_smoothed_cross_entropy, masked_lm
from fairseq.criterions import sentence_prediction as prediction
from fairseq.data import Dictionary
from fairseq.models.transformer_lm import TransformerLanguageModelConfig

from halfstep.integrations.fairseq._criterion import fuse_criterion
from halfstep.normalization import fuse_norms

WORDS = Dictionary()
for word in range(33):
    WORDS.add_symbol(str(word))
PAD, EOS = WORDS.pad(), WORDS.eos()
TASK = SimpleNamespace(
    source_dictionary=WORDS,
    target_dictionary=WORDS,
    label_dictionary=WORDS,
)
HEAD = "sentence_classification_head"
SIZES = {"layers": 2, "embed_dim": 16, "ffn_embed_dim": 24, "attention_heads": 2}
DROPOUTS = ("dropout", "attention_dropout", "activation_dropout", "pooler_dropout")


class Run(NamedTuple):
    model: Any
    criterion: Any

    def __call__(self, sample, seed=0, wrap=lambda model: model):
        """The logged values and each gradient, by name."""
        torch.manual_seed(seed)
        self.model.zero_grad()
        loss, size, log = self.criterion(wrap(self.model), sample)
        if loss.requires_grad:
            loss.backward()
        grads = {name: each.grad for name, each in self.model.named_parameters()}
        return {"returned loss": loss.detach(), "returned size": size, **log}, grads


def build_model(arch, **options):
    sides = {f"{side}_{k}": v for side in ("encoder", "decoder") for k, v in SIZES.items()}
    lengths = dict.fromkeys(("max_source_positions", "max_target_positions", "max_positions"), 64)
    args = Namespace(**{**sides, **lengths, **dict.fromkeys(DROPOUTS, 0.0), **options})
    models.ARCH_CONFIG_REGISTRY[arch](args)
    if "_lm" in arch:
        args = Namespace(**{**vars(TransformerLanguageModelConfig()), **vars(args)})
        args.quant_noise_pq = options.get("quant_noise_pq", 0.0)
    torch.manual_seed(0)
    model = models.ARCH_MODEL_REGISTRY[arch].build_model(args, TASK)
    if hasattr(model, "classification_heads"):
        model.register_classification_head(HEAD, 1 if options.get("regression") else 3)
    with torch.no_grad():  # so that no bias is zero, and attention is far from uniform
        for each in model.parameters():
            each.add_(torch.randn_like(each), alpha=0.15)
    return model


def build_criterion(name, smoothing=0.1, prefix=0, regression=False):
    if name == "smoothed":
        kind = label_smoothed_cross_entropy.LabelSmoothedCrossEntropyCriterion
        return kind(TASK, False, smoothing, prefix, report_accuracy=True)
    if name == "plain":
        return cross_entropy.CrossEntropyCriterion(TASK, True)
    if name == "masked":
        return masked_lm.MaskedLmLoss(masked_lm.MaskedLmConfig(tpu=False), TASK)
    config = prediction.SentencePredictionConfig(regression_target=regression)
    return prediction.SentencePredictionCriterion(config, TASK)


def twins(model, criterion, device="cpu", dtype=torch.float64):
    """A fused run, its twin in float64 on the CPU, and the reasons for what was not fused."""
    ours = Run(model.to(device, dtype), criterion)
    plain = copy.deepcopy(ours)
    plain.model.to("cpu", torch.float64)
    outcomes = dict(fuse_criterion(criterion, fuse_norms(model)))
    return ours, plain, {part: reason for part, reason in outcomes.items() if reason}


def tokens(lengths, left=False):
    """Sentences that end with eos, padded on one side."""
    batch = torch.full((len(lengths), max(lengths)), PAD)
    for row, length in zip(batch, lengths, strict=True):
        words = torch.cat([torch.randint(4, len(WORDS), (length - 1,)), torch.tensor([EOS])])
        (row[-length:] if left else row[:length]).copy_(words)
    return batch


def sample_for(arch, criterion, left_source=False, left_target=False, lengths=(7, 1, 4, 9)):
    torch.manual_seed(1)
    source = tokens(lengths, left_source)
    net_input = {"src_tokens": source, "src_lengths": torch.tensor(lengths)}
    if criterion == "classes":
        net_input["prev_output_tokens"] = tokens(lengths, left_source)
        target = torch.randint(3, (len(lengths), 1))
    elif "_lm" in arch:
        target = tokens(lengths, left_source)
    elif "roberta" in arch:
        target = tokens(lengths, left_source).masked_fill(torch.rand(source.shape) < 0.6, PAD)
    else:
        shorter = [max(1, length - 2) for length in reversed(lengths)]
        net_input["prev_output_tokens"] = tokens(shorter, left_target)
        target = tokens(shorter, left_target)
    counts = {"ntokens": int((target != PAD).sum()), "nsentences": len(lengths)}
    return {"net_input": net_input, "target": target, **counts}


def assert_same(results, expected, tolerance=2e-6):
    """fairseq computes its softmaxes and its GELU in fp32, whatever the model's dtype."""
    (log, grads), (expected_log, expected_grads) = results, expected
    assert log.keys() == expected_log.keys()
    for key, value in expected_log.items():
        assert type(log[key]) is type(value), key
        if torch.is_tensor(value) and value.is_floating_point():
            assert abs(float(log[key]) - float(value)) <= tolerance * abs(float(value)), key
        else:
            assert torch.as_tensor(log[key]).tolist() == torch.as_tensor(value).tolist(), key
    present = {name: each for name, each in expected_grads.items() if each is not None}
    assert [name for name, each in grads.items() if each is not None] == [*present]
    largest = max((float(each.abs().max()) for each in present.values()), default=0)
    for name, grad in present.items():
        # A key's bias has no true gradient, only the rounding errors of larger terms.
        size = max(float(grad.abs().max()), largest / 10)
        assert (grads[name].cpu().double() - grad).abs().max() <= tolerance * size, name

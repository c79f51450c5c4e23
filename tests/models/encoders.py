"""Tiny encoders with random weights, their batches, and the comparison with an unfused twin."""

import copy

import pytest
import torch
from packaging.version import Version

from halfstep.core import subclass
from halfstep.models.huggingface import known_code

transformers = pytest.importorskip("transformers")

# Before 5.1, ModernBERT had code of another design, which halfstep does not fuse.
HAS_MODERNBERT = Version(transformers.__version__) >= Version("5.1")
PREFIXES = (
    "Bert",
    "Roberta",
    "XLMRoberta",
    "Electra",
    "DistilBert",
    "MPNet",
    "DebertaV2",
    *["ModernBert"] * HAS_MODERNBERT,
)
COMMON_HEADS = (
    "Model", "ForSequenceClassification", "ForMultipleChoice", "ForTokenClassification",
    "ForQuestionAnswering", "ForMaskedLM",
)  # fmt: skip
CLASSES = (
    *(prefix + head for prefix in PREFIXES for head in COMMON_HEADS),
    *("BertForPreTraining", "BertForNextSentencePrediction", "ElectraForPreTraining"),
)
WORDS, WIDTH = 37, 32

MASKS = {
    "right": [
        [1, 1, 1, 1, 1, 1, 1],
        [1, 1, 1, 0, 0, 0, 0],
        [1, 0, 0, 0, 0, 0, 0],
        [1] * 5 + [0, 0],
    ],
    "ragged": [[0, 0, 1, 1, 1, 1, 0], [1, 0, 1, 0, 0, 1, 0], [0] * 6 + [1], [1, 1, 0, 0, 0, 0, 0]],
    "full": [[1] * 7] * 4,
}


def tiny(name="BertForSequenceClassification", dropout=0.0, **options):
    kind = getattr(transformers, name)
    sizes = dict(num_hidden_layers=2, hidden_size=WIDTH, num_attention_heads=2, vocab_size=WORDS)
    if name.startswith("Distil"):
        rates = ("dropout", "attention_dropout", "qa_dropout", "seq_classif_dropout")
        sizes["hidden_dim"] = 72
    elif name.startswith("Modern"):
        rates = ("attention_dropout", "mlp_dropout", "embedding_dropout", "classifier_dropout")
        sizes |= dict(intermediate_size=36, local_attention=4, pad_token_id=0)
        sizes |= dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 1)
    else:
        rates = ("hidden_dropout_prob", "attention_probs_dropout_prob")
        sizes["intermediate_size"] = 72
    if name.startswith("Deberta"):  # as in v3, with so few buckets that distances share them
        sizes |= dict(relative_attention=True, pos_att_type=["p2c", "c2p"], share_att_key=True)
        sizes |= dict(position_buckets=4, max_relative_positions=5, norm_rel_ebd="layer_norm")
        sizes |= dict(position_biased_input=False, pooler_hidden_size=WIDTH)
    if name.startswith("Electra"):
        sizes |= dict(embedding_size=24, summary_last_dropout=dropout)
    settings = sizes | dict.fromkeys(rates, dropout) | dict(max_position_embeddings=80) | options
    model = kind(kind.config_class(**settings))
    with torch.no_grad():
        for key, param in model.named_parameters():  # biases of zero would hide a lost one
            param.normal_(float("norm.weight" in key.lower()), 0.2)
    return model.train()


def batch_for(name, mask="right", device="cpu"):
    """Token-level labels fall on padding too."""
    mask = torch.tensor(MASKS[mask]) if isinstance(mask, str) else mask
    ids = torch.randint(2, WORDS, mask.shape)
    is_labelled = torch.rand(mask.shape) < 0.3
    batch = {"input_ids": ids, "attention_mask": mask}
    if name.startswith(("Bert", "Electra")):
        batch["token_type_ids"] = ids % 2
    if "MultipleChoice" in name:
        batch = {key: value.view(2, 2, -1) for key, value in batch.items()}
        batch["labels"] = torch.tensor([1, 0])
    elif "Answering" in name:
        batch |= dict(start_positions=ids[:, 0] % 7, end_positions=ids[:, 1] % 7)
    elif "Token" in name:
        batch["labels"] = (ids % 2).where(is_labelled, -100)
    elif name == "ElectraForPreTraining":
        batch["labels"] = ids % 2
    elif "MaskedLM" in name or "PreTraining" in name:
        batch["labels"] = ids.flip(1).where(is_labelled, -100)
    elif not name.endswith("Model"):
        batch["labels"] = ids[:, 0] % 2
    if name == "BertForPreTraining":
        batch["next_sentence_label"] = ids[:, 1] % 2
    return {key: value.to(device) for key, value in batch.items()}


def pretend_a_new_release(monkeypatch):
    monkeypatch.setattr(known_code, "release", lambda: "6.0.0")
    monkeypatch.setattr(subclass, "_subclasses", {})  # a fused class remembers if its code was new


def exact_twin(model):
    twin = copy.deepcopy(model).to("cpu", torch.float64)
    for each in twin.modules():
        if isinstance(each, (torch.nn.Conv1d, torch.nn.Conv2d)):  # to take the same audio or images
            each.register_forward_pre_hook(_in_float64)
    return twin


def _in_float64(module, args):
    return args[0].double()


def on_cpu(batch):
    return {key: value.cpu() if torch.is_tensor(value) else value for key, value in batch.items()}


def loss_of(output, batch):
    """The model's own, or for one with no head a loss of its real tokens and pooled output."""
    if "loss" in output:
        return output.loss
    real = output[0] * batch["attention_mask"][..., None]
    pooled = output.get("pooler_output")
    return real.float().sin().mean() + (0 if pooled is None else pooled.float().sin().mean())


def assert_near(actual, expected, tolerance=1e-4, scale=None):
    """Every element, within a share of the largest."""
    scale = expected.abs().max().item() if scale is None else scale
    actual = actual.detach().cpu().double()
    torch.testing.assert_close(
        actual, expected.detach().cpu().double(), rtol=0, atol=tolerance * scale
    )


def assert_same_outputs(output, expected, mask=None, tolerance=1e-4):
    """Given a mask, outputs with a value for each token are compared at the real ones only."""
    assert type(output) is type(expected) and list(output) == list(expected)
    for key in expected:
        pairs = output[key], expected[key]
        for ours, theirs in zip(*pairs, strict=True) if type(pairs[1]) is tuple else [pairs]:
            assert ours.shape == theirs.shape
            if mask is not None and theirs.shape[:2] == mask.shape:
                ours, theirs = ours.cpu()[mask.cpu().bool()], theirs[mask.cpu().bool()]
            assert_near(ours, theirs, tolerance)


def assert_same_gradients(model, twin, tolerance=1e-4):
    pairs = list(zip(model.named_parameters(), twin.parameters(), strict=True))
    largest = max(theirs.grad.abs().max().item() for _, theirs in pairs if theirs.grad is not None)
    for (name, ours), theirs in pairs:
        assert (ours.grad is None) == (theirs.grad is None), name
        if theirs.grad is not None:  # some are zero but for rounding, such as the keys' bias
            scale = max(theirs.grad.abs().max().item(), largest / 10)
            assert_near(ours.grad, theirs.grad, tolerance, scale)


@torch.no_grad()
def assert_gradient_is_the_slope(loss, weight):
    """``loss`` must draw the same dropout masks in each call."""
    step = 0.01 * weight.grad / weight.grad.norm()
    weight += step
    above = loss()
    weight -= 2 * step
    assert_near((above - loss()) / 0.02, weight.grad.norm().cpu(), 1e-2)
    weight += step


def assert_trains_alike(model, twin, batch, tolerance=1e-4, **options):
    output, expected = model(**batch, **options), twin(**on_cpu(batch), **options)
    loss_of(output, batch).backward()
    loss_of(expected, on_cpu(batch)).backward()
    assert_same_outputs(output, expected, None, tolerance)
    assert_same_gradients(model, twin, tolerance)
    return output

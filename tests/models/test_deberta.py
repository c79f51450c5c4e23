"""What only DeBERTa has: disentangled attention, padding that sees all, and v2's convolution."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from halfstep.amp import MixedPrecision
from halfstep.models import fuse, report
from halfstep.optimizers import FusedAdam
from tests.models.encoders import (
    WIDTH,
    assert_gradient_is_the_slope,
    assert_near,
    assert_same_gradients,
    assert_trains_alike,
    batch_for,
    exact_twin,
    on_cpu,
    tiny,
)

TAGGER, MASKED_LM = "DebertaV2ForTokenClassification", "DebertaV2ForMaskedLM"
CLASSIFIER = "DebertaV2ForSequenceClassification"
LONG_KERNELS = "models/softmax", "models/bucket_sums"
V2 = {"conv_kernel_size": 3, "conv_act": "gelu"}


def pair(name, device="cpu", **options):
    model = tiny(name, **options)
    twin = exact_twin(model)
    return fuse(model.to(device)), twin


def assert_fused(model):
    result = report(model)
    assert not result.left and "own layers" not in str(result), result


def sized_batch(name, device, is_long):
    """A long one is past the CUDA kernel's limit, and has two groups of lengths."""
    mask = torch.ones(3, 70, dtype=torch.int64)
    mask[1, :30], mask[2, 9:] = 0, 0
    return batch_for(name, mask if is_long else "right", device)


@pytest.mark.parametrize("name", [CLASSIFIER, MASKED_LM])
@pytest.mark.parametrize(
    "options",
    [
        V2,
        {"share_att_key": False, "norm_rel_ebd": "none"},
        {"position_buckets": -1, "max_relative_positions": 3, "position_biased_input": True},
        {"position_buckets": 256, "max_relative_positions": 512},
        {"legacy": False, "type_vocab_size": 2, "tie_word_embeddings": False},
    ],
    ids=["v2", "own projections", "no buckets", "few rows used", "new head"],
)
def test_configurations(name, options):
    model, twin = pair(name, **options)
    for mask in ("right", "ragged"):
        assert_trains_alike(model, twin, batch_for(name, mask))
    assert_trains_alike(model, twin, batch_for(name), output_hidden_states=True)
    assert_fused(model)


@pytest.mark.parametrize("options", [{}, V2], ids=["v3", "v2"])
@pytest.mark.parametrize("name", [TAGGER, MASKED_LM])
@pytest.mark.parametrize("padding_has_labels", [[], [1], [0, 1, 2, 3]])
def test_logits_at_padding(name, options, padding_has_labels):
    (model, twin), batch = pair(name, **options), batch_for(name, "ragged")
    is_real = batch["attention_mask"].bool()
    batch["labels"] = (batch["input_ids"] % 2).where(is_real, -100)
    for row in padding_has_labels:
        batch["labels"][row, is_real[row].byte().argmin()] = 1
    assert_trains_alike(model, twin, batch)
    assert_near(fuse(model, keep_padding=False)(**batch).loss, twin(**batch).loss)
    assert_fused(model)


@pytest.mark.parametrize("norm", ["none", "layer_norm"])
def test_logits_that_are_read_after_a_step(norm):
    (model, twin), batch = pair(MASKED_LM, norm_rel_ebd=norm), batch_for(MASKED_LM)
    batch["labels"] = batch["input_ids"].where(batch["attention_mask"].bool(), -100)
    output = model(**batch)
    for param in model.parameters():
        param.data.add_(1)
    assert_near(output.logits, twin(**batch).logits)


@pytest.mark.parametrize("name", [CLASSIFIER, TAGGER])
def test_long_sequences(backend, name):
    model, twin = pair(name, backend.device, max_relative_positions=40, position_buckets=16)
    assert_trains_alike(model, twin, sized_batch(name, backend.device, is_long=True))
    backend.assert_ran(*["models/attention_backward"] if backend.name == "simd" else LONG_KERNELS)


@pytest.mark.parametrize("is_long", [False, True])
@pytest.mark.parametrize(("level", "dtype"), [("O1", torch.float16), ("O2", torch.bfloat16)])
def test_mixed_precision(backend, level, dtype, is_long):
    model = tiny(TAGGER, **V2).to(dtype).to(backend.device, torch.float32)
    batch = sized_batch(TAGGER, backend.device, is_long)
    twin, optimizer = exact_twin(model), FusedAdam(model.parameters())
    mp = MixedPrecision(fuse(model), optimizer, level, dtype=dtype, loss_scale=64.0)
    mp.backward(model(**batch).loss)
    assert_fused(model)
    twin(**on_cpu(batch)).loss.backward()
    assert_same_gradients(model, twin, 16 * torch.finfo(dtype).eps)
    backend.assert_ran("normalization/backward")


@pytest.mark.parametrize("is_long", [False, True])
def test_a_product_with_a_position_may_pass_the_range_of_fp16(backend, is_long):
    """transformers scales these products after it has rounded them."""
    model = tiny(CLASSIFIER, num_hidden_layers=1).to(backend.device)
    own = model.deberta.encoder.layer[0].attention.self
    for projection in (own.query_proj, own.key_proj):
        projection.bias.data.fill_(70.0)
    batch = sized_batch(CLASSIFIER, backend.device, is_long)
    with torch.autocast(backend.device.type, torch.float16):
        assert not model(**batch).loss.isfinite()
        assert fuse(model)(**batch).loss.isfinite()
    backend.assert_ran("normalization/forward")


@pytest.mark.parametrize("is_long", [False, True])
@pytest.mark.parametrize("rates", [(0.3, 0.3), (0.3, 0.0)], ids=["both", "positions"])
def test_with_dropout_the_gradient_is_the_slope_of_the_loss(backend, rates, is_long):
    options = dict(hidden_dropout_prob=rates[0], attention_probs_dropout_prob=rates[1])
    model = fuse(tiny(TAGGER, **options).to(backend.device))
    batch = sized_batch(TAGGER, backend.device, is_long)
    encoder = model.deberta.encoder

    def loss():
        torch.manual_seed(1)
        return model(**batch).loss

    loss().backward()
    for weight in (encoder.rel_embeddings.weight, encoder.layer[0].attention.self.key_proj.weight):
        assert_gradient_is_the_slope(loss, weight)
    backend.assert_ran("normalization/backward")


def test_the_positions_have_dropout():
    model = fuse(tiny(CLASSIFIER, num_hidden_layers=1))
    model.deberta.encoder.layer[0].attention.self.pos_dropout.p = 0.5
    model.deberta.encoder.norm_rel_ebd = []
    model(**batch_for(CLASSIFIER, "full")).loss.backward()
    assert 0.3 < (model.deberta.encoder.rel_embeddings.weight.grad == 0).float().mean() < 0.7


@pytest.mark.parametrize("is_long", [False, True])
def test_double_backward(backend, is_long):
    model, twin = pair(TAGGER, backend.device)
    batch = sized_batch(TAGGER, backend.device, is_long)
    for each, given in ((model, batch), (twin, on_cpu(batch))):
        grads = torch.autograd.grad(each(**given).loss, list(each.parameters()), create_graph=True)
        sum(grad.square().sum() for grad in grads).backward()
    assert_same_gradients(model, twin, 1e-3)
    backend.assert_ran("normalization/forward")


def test_only_the_positions_in_reach_are_projected_and_only_once():
    options = dict(num_hidden_layers=1, position_buckets=256, max_relative_positions=512)
    model = fuse(tiny("DebertaV2Model", **options))
    with FlopCounterMode(display=False) as counter:
        model(**batch_for("DebertaV2Model", "full"))
    tokens, distances = 28, 16  # 13, rounded up
    layer = tokens * (4 * WIDTH + 2 * 72) * WIDTH + distances * 2 * WIDTH * WIDTH
    assert counter.get_flop_counts()["Global"][torch.ops.aten.addmm] == 2 * layer


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"pos_att_type": ["c2p"]}, "lacks the c2p or the p2c term"),
        ({"relative_attention": False}, "lacks the c2p or the p2c term"),
        ({"position_buckets": 16, "max_relative_positions": 6}, "buckets are out of order"),
        (V2 | {"num_hidden_layers": 1}, "convolution follows its last layer"),
    ],
)
def test_what_the_fused_code_lacks_runs_the_librarys(options, reason):
    model, twin = pair(TAGGER, **options)
    assert_trains_alike(model, twin, batch_for(TAGGER))
    assert reason in report(model).left["deberta"]

"""A fused encoder gives the unfused one's loss, gradients and outputs, and does less work."""

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from halfstep.amp import MixedPrecision
from halfstep.models import fuse, report
from halfstep.optimizers import FusedAdam
from tests.models.encoders import (
    CLASSES,
    MASKS,
    PREFIXES,
    WIDTH,
    assert_gradient_is_the_slope,
    assert_near,
    assert_same_gradients,
    assert_same_outputs,
    assert_trains_alike,
    batch_for,
    exact_twin,
    loss_of,
    on_cpu,
    tiny,
)

KERNELS = ("models/take_rows", "models/column_sums", "normalization/backward")


@pytest.fixture
def library_layers(monkeypatch):
    """Lists the fp32 calls of nn.Linear that only the library's own layers make."""
    calls, forward = [], nn.Linear.forward

    def record(self, input):
        if self.out_features == 72 and input.dtype != torch.float64:
            calls.append(self)
        return forward(self, input)

    monkeypatch.setattr(nn.Linear, "forward", record)
    return calls


@pytest.mark.parametrize("name", CLASSES)
def test_every_head(name, library_layers):
    model = tiny(name)
    twin = exact_twin(model)
    assert fuse(model) is model and not report(model).left
    for mask in MASKS:
        assert_trains_alike(model, twin, batch_for(name, mask))
    batch = batch_for(name, "ragged")
    inputs = {key: value for key, value in batch.items() if key.endswith(("ids", "mask"))}
    with torch.no_grad():
        for given in (batch, inputs, {"input_ids": batch["input_ids"]}):
            output, expected = model.eval()(**given), twin.eval()(**given)
            assert_same_outputs(output, expected)
        as_tuple, expected = (m(**batch, return_dict=False) for m in (model, twin))
    assert [None if t is None else t.shape for t in as_tuple] == [
        None if t is None else t.shape for t in expected
    ]
    assert not library_layers


@pytest.mark.parametrize("name", ["BertForSequenceClassification", "BertForMaskedLM"])
def test_fp32_on_every_backend(backend, name):
    model = tiny(name).to(backend.device)
    twin = exact_twin(model)
    assert_trains_alike(fuse(model), twin, batch_for(name, "ragged", backend.device))
    backend.assert_ran(*KERNELS)


@pytest.mark.parametrize(
    ("name", "level", "dtype", "fuses_first"),
    [
        ("BertForSequenceClassification", "O2", torch.float16, True),
        ("RobertaForMaskedLM", "O2", torch.float16, False),
        ("DistilBertForMaskedLM", "O1", torch.float16, True),
        ("ElectraForTokenClassification", "O2", torch.bfloat16, False),
    ],
)
def test_mixed_precision(backend, name, level, dtype, fuses_first, library_layers):
    model = tiny(name).to(dtype).to(backend.device, torch.float32)
    twin, batch = exact_twin(model), batch_for(name, "right", backend.device)
    if fuses_first:
        fuse(model)
    mp = MixedPrecision(model, FusedAdam(model.parameters()), level, dtype=dtype, loss_scale=64.0)
    output, expected = fuse(model)(**batch), twin(**on_cpu(batch))
    mp.backward(output.loss)
    expected.loss.backward()
    tolerance = 16 * torch.finfo(dtype).eps
    assert_same_gradients(model, twin, tolerance)
    mp.step()
    assert output.logits.dtype == dtype
    assert_same_outputs(output, expected, None, tolerance)
    backend.assert_ran(*KERNELS)
    assert not library_layers


@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16, torch.float16])
def test_under_autocast_activations_have_16_bits_and_outputs_the_librarys_dtypes(backend, weights):
    model = tiny("BertModel").to(backend.device, weights)
    batch = batch_for("BertModel", device=backend.device) | {"output_hidden_states": True}
    dtype, saved = torch.bfloat16 if weights == torch.float32 else weights, []

    def dtypes(output):
        return [each.dtype for each in (*output[:2], *output.hidden_states)]

    with torch.autocast(backend.device.type, dtype):
        expected = dtypes(model(**batch))
        assert dtypes(fuse(model)(**batch)) == expected
        del batch["output_hidden_states"]
        model.embeddings.requires_grad_(False)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            assert model(**batch)[0].dtype == expected[0]
    assert {t.dtype for t in saved if t.shape[1:] == (WIDTH,) and len(t) in (16, 28)} == {dtype}
    backend.assert_ran("normalization/forward")


def test_sums_over_thousands_of_tokens_in_bf16_at_o2(backend):
    name = "BertForTokenClassification"
    model = tiny(name, num_hidden_layers=1).bfloat16().to(backend.device, torch.float32)
    batch = batch_for(name, torch.ones(128, 16, dtype=torch.int64), backend.device)
    batch["token_type_ids"].zero_()
    batch["labels"].zero_()  # so that the tokens' gradients do not cancel
    twin = exact_twin(model)
    mp = MixedPrecision(fuse(model), FusedAdam(model.parameters()), "O2", dtype=torch.bfloat16)
    mp.backward(model(**batch).loss)
    twin(**on_cpu(batch)).loss.backward()
    for (key, ours), theirs in zip(model.named_parameters(), twin.parameters(), strict=True):
        if any(word in key for word in ("token_type", "LayerNorm", "dense.bias", "value.bias")):
            assert (ours.grad.cpu() - theirs.grad).norm() < 0.02 * theirs.grad.norm(), key
    backend.assert_ran("models/column_sums", "normalization/backward")


def test_an_edit_of_the_weights_counts_under_autocast(backend):
    model = fuse(tiny().to(backend.device))
    batch = batch_for("BertFor", device=backend.device)
    with torch.autocast(backend.device.type, torch.float16):
        model(**batch)
        model.bert.encoder.layer[0].output.dense.weight.data.neg_()
        logits = model(**batch).logits
    assert_near(logits, exact_twin(model)(**on_cpu(batch)).logits, 1e-2)
    backend.assert_ran("normalization/forward")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_fp32_adapters_on_a_frozen_16_bit_base(backend, dtype, library_layers):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="SEQ_CLS", r=2, init_lora_weights=False)
    model = peft.get_peft_model(tiny().half().bfloat16(), config).to(backend.device)
    for param in model.parameters():
        param.data = param.data.float() if param.requires_grad else param.data
    twin, batch = exact_twin(model), batch_for("BertFor", device=backend.device)
    optimizer = FusedAdam(param for param in model.parameters() if param.requires_grad)
    mp = MixedPrecision(fuse(model), optimizer, dtype=dtype, loss_scale=64.0)
    mp.backward(model(**batch).loss)
    assert model.bert.encoder.layer[0].output.dense.weight.dtype == torch.bfloat16
    twin(**on_cpu(batch)).loss.backward()
    assert_same_gradients(model, twin, 16 * torch.finfo(torch.bfloat16).eps)
    assert not library_layers
    backend.assert_ran("normalization/backward")


@pytest.mark.parametrize("padding", [1, 30, 60])
def test_long_sequences(backend, padding):
    """On a GPU these take torch's attention, and stay padded if little would be saved."""
    name, mask = "BertForTokenClassification", torch.ones(2, 70, dtype=torch.int64)
    mask[1, :padding] = 0
    model = tiny(name, num_hidden_layers=1).to(backend.device)
    twin, batch = exact_twin(model), batch_for(name, mask, backend.device)
    assert_trains_alike(fuse(model), twin, batch)
    backend.assert_ran("normalization/backward")


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.float16, torch.float32])
def test_masks_of_any_dtype(dtype, library_layers):
    model, batch = tiny("BertForMaskedLM"), batch_for("BertForMaskedLM", "ragged")
    expected = exact_twin(model)(**batch).loss
    batch["attention_mask"] = batch["attention_mask"].to(dtype).t().contiguous().t()
    assert_near(fuse(model)(**batch).loss, expected)
    assert not library_layers


@pytest.mark.parametrize(
    "options",
    [
        {"hidden_act": "gelu_new"},
        {"hidden_act": "relu"},
        {"hidden_act": "quick_gelu"},
        {"attn_implementation": "eager", "chunk_size_feed_forward": 1},
        {"num_hidden_layers": 1, "num_attention_heads": 1},
    ],
)
def test_configurations(options, library_layers):
    model = tiny("BertForMaskedLM", **options)
    twin = exact_twin(model)
    assert_trains_alike(fuse(model), twin, batch_for("BertForMaskedLM"))
    assert not library_layers


@pytest.mark.parametrize("summary", ["first", "last", "mean"])
def test_a_summary_may_read_padding(summary):
    model = tiny("ElectraForMultipleChoice", summary_type=summary)
    twin = exact_twin(model)
    assert_trains_alike(fuse(model), twin, batch_for("ElectraForMultipleChoice"))


@pytest.mark.parametrize("name", ["BertForSequenceClassification", "BertForMaskedLM", "BertModel"])
def test_hidden_states_and_embeddings_as_inputs(name, library_layers):
    model, batch = tiny(name), batch_for(name, "ragged")
    twin, embeds = exact_twin(model), torch.randn(4, 7, WIDTH, requires_grad=True)
    assert_trains_alike(fuse(model), twin, batch, output_hidden_states=True)
    del batch["input_ids"]
    losses = [
        loss_of(each(inputs_embeds=embeds.to(each.dtype), **batch), batch) for each in (model, twin)
    ]
    assert_near(*(torch.autograd.grad(loss, embeds)[0] for loss in losses))
    assert not library_layers


@pytest.mark.parametrize("name", ["BertForSequenceClassification", "BertForMaskedLM"])
def test_the_loss_has_a_gradient_at_each_hidden_state(name):
    model, batch = tiny(name), batch_for(name)
    outputs = [
        each(**batch, output_hidden_states=True) for each in (exact_twin(model), fuse(model))
    ]
    expected, actual = (torch.autograd.grad(each.loss, each.hidden_states) for each in outputs)
    assert_near(torch.stack(actual), torch.stack(expected))


@pytest.mark.parametrize("prefix", PREFIXES)
def test_every_family_takes_embeddings_as_inputs(prefix, library_layers):
    model, batch = tiny(f"{prefix}Model"), batch_for(f"{prefix}Model")
    batch["inputs_embeds"] = torch.randn_like(model.get_input_embeddings()(batch.pop("input_ids")))
    twin = exact_twin(model)
    expected = twin(**batch | {"inputs_embeds": batch["inputs_embeds"].double()})
    assert_same_outputs(fuse(model)(**batch), expected)
    assert not library_layers


def test_frozen_parameters(backend):
    model = tiny().to(backend.device)
    for name, param in model.named_parameters():
        param.requires_grad_("key.weight" in name or "1.output.dense.bias" in name)
    twin = exact_twin(model)
    assert_trains_alike(fuse(model), twin, batch_for("BertFor", device=backend.device))
    backend.assert_ran(*KERNELS)


def test_no_label_gives_a_loss_and_gradients_of_zero():
    model, batch = fuse(tiny("BertForMaskedLM")), batch_for("BertForMaskedLM")
    loss = model(**batch | {"labels": torch.full((4, 7), -100)}).loss
    loss.backward()
    assert loss == 0 and not any(param.grad.any() for param in model.parameters())


def test_a_second_loss_on_the_logits():
    model, batch = tiny("BertForMaskedLM"), batch_for("BertForMaskedLM")
    twin = exact_twin(model)
    for each in (fuse(model), twin):
        output = each(**batch)
        (output.loss + output.logits[batch["attention_mask"].bool()].sin().mean()).backward()
    assert_same_gradients(model, twin)


def test_with_dropout_the_logits_are_those_that_the_loss_saw(backend):
    model = fuse(tiny("BertForMaskedLM", dropout=0.3).to(backend.device))
    batch = batch_for("BertForMaskedLM", device=backend.device)
    output = model(**batch)
    with torch.no_grad():
        for param in model.parameters():
            param.data.zero_()
    again = nn.functional.cross_entropy(output.logits.flatten(0, 1), batch["labels"].flatten())
    assert_near(output.loss, again.cpu())
    backend.assert_ran("xentropy/forward")


def test_with_dropout_the_gradient_is_the_slope_of_the_loss(backend):
    model = fuse(tiny(dropout=0.3).to(backend.device))
    batch = batch_for("BertFor", device=backend.device)
    weight = model.bert.encoder.layer[0].attention.self.value.weight

    def loss(seed=1):
        torch.manual_seed(seed)
        return model(**batch).loss

    loss().backward()
    assert loss() == loss() != loss(seed=2)
    assert_gradient_is_the_slope(loss, weight)
    backend.assert_ran(*KERNELS)


@pytest.mark.parametrize("mask", ["right", "ragged"])
@pytest.mark.parametrize("name", ["BertForTokenClassification", "BertForQuestionAnswering"])
def test_sequences_do_not_see_each_other_with_dropout(backend, name, mask):
    model = tiny(name, attention_probs_dropout_prob=1e-12)  # which drops nothing
    twin, batch = exact_twin(model), batch_for(name, mask, backend.device)
    assert_trains_alike(fuse(model.to(backend.device)), twin, batch)
    backend.assert_ran("models/attention_forward")


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("spoiled", [0, 2])
def test_a_nan_stays_in_its_sequence(backend, trains, spoiled):
    model = fuse(tiny(dropout=0.1).to(backend.device)).train(trains)
    mask = torch.tensor(MASKS["right"], device=backend.device)
    is_spoiled = torch.arange(4, device=backend.device) == spoiled
    poison = torch.where(is_spoiled, torch.nan, 1.0)
    embeds = backend.randn(4, 7, WIDTH).requires_grad_()
    logits = model(inputs_embeds=embeds * poison[:, None, None], attention_mask=mask).logits
    assert torch.equal(logits.isnan().any(1), is_spoiled)
    for outputs in (logits, model(inputs_embeds=embeds, attention_mask=mask).logits):
        (grad,) = torch.autograd.grad(outputs.sum(1), embeds, poison)
        assert torch.equal(grad.isnan().flatten(1).any(1), is_spoiled)
    backend.assert_ran("models/attention_backward")


def test_double_backward(backend):
    model = tiny(attn_implementation="eager").to(backend.device)
    twin, batch = exact_twin(model), batch_for("BertFor", device=backend.device)
    for each, given in ((fuse(model), batch), (twin, on_cpu(batch))):
        grads = torch.autograd.grad(each(**given).loss, list(each.parameters()), create_graph=True)
        sum(grad.square().sum() for grad in grads).backward()
    assert_same_gradients(model, twin, 1e-3)
    backend.assert_ran("normalization/forward")


def test_products_leave_out_padding_and_unread_rows():
    model, batch = fuse(tiny(attn_implementation="eager")), batch_for("BertFor")
    with FlopCounterMode(display=False) as counter:
        model(**batch)
    tokens, first, tail = 16, 4, WIDTH * WIDTH + 2 * WIDTH * 72
    layers = 2 * tokens * 3 * WIDTH * WIDTH + (tokens + first) * tail
    head = first * WIDTH * (WIDTH + 2)
    assert counter.get_flop_counts()["Global"][torch.ops.aten.addmm] == 2 * (layers + head)

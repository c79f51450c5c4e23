"""What only encoder-decoder models have. test_every_family.py has what they share with the rest."""

import copy
import functools
import pickle
import sys

import pytest
import torch

from halfstep.amp import MixedPrecision
from halfstep.models import fuse, report
from halfstep.models.layers import completion, stack
from halfstep.models.layers.deferred import DeferredTensor
from halfstep.optimizers import FusedAdam
from tests.models import seq2seqs
from tests.models.encoders import assert_near, assert_same_gradients, exact_twin, on_cpu
from tests.models.seq2seqs import CLASSES, batch_for, transformers

pytestmark = pytest.mark.extended
each_family = pytest.mark.parametrize("family", CLASSES)
each_kind = pytest.mark.parametrize("family", ["t5", "bart", "whisper"])


def pair(family, device="cpu", **options):
    model = seq2seqs.tiny(CLASSES.get(family, family), **options)
    return fuse(copy.deepcopy(model).to(device)), exact_twin(model)


def tensors_in(output):
    """Every tensor that a caller can reach, the cache's too."""
    if isinstance(output, torch.Tensor):
        return [output] * output.is_floating_point()
    parts = output.values() if isinstance(output, dict) else output or ()
    return [tensor for part in parts for tensor in tensors_in(part)]


def assert_alike(model, twin, batch, tolerance=1e-4, **options):
    """All outputs, and the gradients through all of them."""
    outputs, seed = [], int(torch.randint(2**31, ()))
    for each, own in ((model, batch), (twin, on_cpu(batch))):
        each.zero_grad()
        transformers.set_seed(seed)  # NumPy's too, for SpecAugment
        outputs.append(each(**copy.deepcopy(own), **options))
    assert type(outputs[0]) is type(outputs[1])
    assert not isinstance(outputs[0], dict) or [*outputs[0]] == [*outputs[1]]
    for ours, theirs in zip(*map(tensors_in, outputs), strict=True):
        assert_near(ours, theirs, tolerance)
    for output in outputs:
        sum(each.sin().mean() for each in tensors_in(output)).backward()
    assert_same_gradients(model, twin, tolerance)
    return outputs[0]


@pytest.fixture
def rows(monkeypatch):
    """The rows that each layer is given."""
    seen, run = [], stack.Runner.run

    def counting(self, layer, seeds, selection, stacked, stream, *shared):
        seen.append(len(stream))
        return run(self, layer, seeds, selection, stacked, stream, *shared)

    monkeypatch.setattr(stack.Runner, "run", counting)
    return seen


@each_family
def test_no_work_on_the_sources_padding_or_after_the_last_label(family, rows):
    fuse(seq2seqs.tiny(CLASSES[family]))(**batch_for(family)).loss.backward()
    assert rows == [28 if family == "whisper" else 16] * 2 + [5 + 2 + 3 + 1] * 2


@each_family
@pytest.mark.parametrize("mask", ["right", "ragged"])
def test_every_output_and_the_gradients_through_it(backend, family, mask):
    model, twin = pair(family, backend.device)
    output = assert_alike(model, twin, batch_for(family, mask, backend.device))
    assert isinstance(output.logits, DeferredTensor)
    backend.assert_ran("models/attention_backward")


@each_kind
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_mixed_precision(backend, family, level, dtype):
    plain = seq2seqs.tiny(CLASSES[family]).to(dtype).float()
    twin, batch = exact_twin(plain), batch_for(family, "ragged", backend.device)
    model, outputs = fuse(copy.deepcopy(plain.to(backend.device))), []
    for each in (plain, model):
        mp = MixedPrecision(each, FusedAdam(each.parameters()), level, dtype=dtype, loss_scale=1.0)
        outputs.append(each(**batch))
        mp.backward(outputs[-1].loss)
    assert isinstance(outputs[1].logits, DeferredTensor), report(model)
    (expected := twin(**on_cpu(batch))).loss.backward()
    tolerance = 16 * torch.finfo(dtype).eps
    assert_same_gradients(model, twin, tolerance)
    for unfused, ours, exact in zip(*map(tensors_in, (*outputs, expected)), strict=True):
        assert ours.dtype == unfused.dtype or not ours.dim()
        assert_near(ours, exact, tolerance)
    backend.assert_ran("models/attention_backward")


@each_family
def test_each_way_to_give_the_target(family):
    (model, twin), batch = pair(family), batch_for(family, "ragged")
    labels, ids = batch.pop("labels"), torch.randint(3, seq2seqs.WORDS, (4, 5))
    mask = torch.tensor([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0], [1, 0, 0, 1, 0], [1, 0, 0, 0, 0]])
    for options in (
        dict(labels=labels, decoder_attention_mask=mask),
        dict(labels=labels, decoder_input_ids=ids, output_hidden_states=True),
        dict(labels=labels, use_cache=False, return_dict=False),
        dict(decoder_input_ids=ids, decoder_attention_mask=mask, use_cache=True),
    ):
        assert_alike(model, twin, batch, **options)
        assert "own" not in report(model).fused[""].replace("its own loss", "")
    model.eval(), twin.eval()
    for use_cache in (False, True):
        assert_alike(model, twin, batch, decoder_input_ids=ids, use_cache=use_cache)
    assert "because a cache is wanted" in report(model).fused[""]


@each_family
def test_labels_are_shifted_as_the_forward_does_and_not_as_a_collator_does(family):
    model, twin = pair(family)
    model.prepare_decoder_input_ids_from_labels = torch.ones_like
    assert_alike(model, twin, batch_for(family))


@each_kind
def test_a_loss_that_is_patched_in_the_models_file_is_honoured(family, monkeypatch):
    (model, twin), batch = pair(family), batch_for(family)
    model(**batch)
    smoothed = functools.partial(torch.nn.CrossEntropyLoss, label_smoothing=0.3)
    monkeypatch.setattr(sys.modules[type(twin).__module__], "CrossEntropyLoss", smoothed)
    assert_alike(model, twin, batch)
    assert report(model).left[""] == "CrossEntropyLoss has been patched"


def test_a_mask_that_is_patched_in_the_models_file_is_honoured(monkeypatch):
    (model, twin), batch = pair("whisper"), batch_for("whisper")
    model(**batch)
    file = sys.modules[type(twin).__module__]
    monkeypatch.setattr(file, "create_causal_mask", lambda **_: torch.ones(4, 1, 5, 5).bool())
    assert_alike(model, twin, batch)


@each_kind
@pytest.mark.parametrize("mask", ["right", "full"])
def test_reentrant_checkpoints_train_the_layers_above_frozen_embeddings(family, mask):
    (model, twin), batch = pair(family), batch_for(family, mask)
    model.gradient_checkpointing_enable({"use_reentrant": True})
    if hasattr(model, "_require_grads_hook"):  # transformers 4 leaves this to the user
        model.disable_input_require_grads()
    for each in (model, twin):
        for name, param in each.named_parameters():
            param.requires_grad_(".layers." in name or ".block." in name)
        each(**batch).loss.backward()
    assert_same_gradients(model, twin)


def test_a_target_that_is_padded_on_the_left_runs_the_librarys_decoder():
    (model, twin), batch = pair("bart"), batch_for("bart")
    assert_alike(model, twin, batch, decoder_attention_mask=(batch["labels"] > 0).flip(1).long())
    assert "hides a sequence's first token" in report(model).fused[""]


@each_kind
def test_unread_outputs_keep_their_values_through_a_step_and_cost_nothing(family, monkeypatch):
    (model, twin), batch = pair(family), batch_for(family)
    optimizer, expected = FusedAdam(model.parameters(), lr=0.1), twin(**batch)
    (first := model(**batch)).loss.backward()
    optimizer.step()
    for ours, theirs in zip(*map(tensors_in, (first, expected)), strict=True):
        assert_near(ours, theirs)
    del first, ours
    monkeypatch.delattr(completion.Completion, "__init__")
    for _ in range(4):
        output = model(**batch)  # which is held into the next forward, as a loop's variable is
        output.loss.backward()


@each_kind
@pytest.mark.parametrize("mask", ["ragged", "full"])
def test_the_loss_reaches_the_encoder_through_its_output(family, mask):
    (model, twin), batch, seen = pair(family), batch_for(family, mask), []
    for each in (model, twin):
        output = each(**batch)
        seen += torch.autograd.grad(output.loss, output.encoder_last_hidden_state)
        output = each(**batch)
        output.encoder_last_hidden_state.register_hook(torch.neg)  # a gradient reversal
        output.loss.backward()
    assert_near(*seen)
    assert_same_gradients(model, twin)


@each_kind
@pytest.mark.parametrize("mask", ["ragged", "full"])
def test_an_edit_of_the_encoders_output_changes_no_other(family, mask):
    batch = batch_for(family, mask)
    with torch.no_grad():
        outputs = [each(**batch) for each in pair(family)]
    for output in outputs:
        output.encoder_last_hidden_state.mul_(2)
    for ours, theirs in zip(*map(tensors_in, outputs), strict=True):
        assert_near(ours, theirs)


@pytest.mark.parametrize("has_gradients", [True, False])
def test_checkpointing_turns_the_cache_off_as_the_library_does(has_gradients):
    fields = []
    for each in pair("t5"):
        each.gradient_checkpointing_enable()
        with torch.set_grad_enabled(has_gradients):
            fields.append([*each(**batch_for("t5"))])
    assert fields[0] == fields[1]


def test_a_cache_from_training_continues_and_can_be_copied():
    (model, twin), batch = pair("t5"), batch_for("t5")
    logits = []
    for each in (model, twin):
        with torch.no_grad():
            cache = each(**batch)[2]
        cache = pickle.loads(pickle.dumps(cache))
        assert type(cache) is transformers.EncoderDecoderCache
        name = [*each(**batch)][2]
        following = dict(batch, labels=None, decoder_input_ids=torch.full((4, 1), 5))
        logits.append(each(**following, **{name: cache}).logits)
    assert_near(*logits)


@each_kind
def test_deferred_logits_are_those_that_gave_the_loss_under_dropout(backend, family):
    model = fuse(seq2seqs.tiny(CLASSES[family], dropout=0.2).to(backend.device))
    output = model(**(batch := batch_for(family, device=backend.device)))
    loss = torch.nn.functional.cross_entropy(output.logits.flatten(0, 1), batch["labels"].flatten())
    assert_near(output.loss, loss)


@pytest.mark.parametrize("family", ["bart", "mbart", "whisper"])
@pytest.mark.parametrize("rate", [0.5, 1.0])
def test_layerdrop_leaves_out_the_same_layers(family, rate):
    model, twin = pair(family, encoder_layerdrop=rate, decoder_layerdrop=rate)
    for _ in range(4):
        assert_alike(model, twin, batch_for(family), use_cache=False)


@pytest.mark.parametrize(
    "name",
    ["T5Model", "T5EncoderModel", "BartModel", "MBartForQuestionAnswering", "WhisperModel"],
)
def test_other_heads_get_fused_layers_with_exact_outputs(name, rows):
    model, twin = pair(name)
    batch = batch_for("whisper" if "Whisper" in name else "t5", "ragged")
    ids = batch.pop("labels").clamp(min=0)
    assert_alike(model, twin, batch | ({} if "Encoder" in name else {"decoder_input_ids": ids}))
    assert rows[:4] == [28, 28] + [20, 20] * ("Encoder" not in name)


def test_a_decoder_with_no_encoder_runs_its_own_layers(rows):
    model, twin = pair("BartForCausalLM")
    assert_alike(model, twin, {"input_ids": batch_for("bart")["input_ids"]}, use_cache=False)
    assert not rows


def test_t5_with_relu_and_a_tied_head_and_a_long_source():
    model, twin = pair("t5", feed_forward_proj="relu", tie_word_embeddings=True)
    ids = torch.randint(3, seq2seqs.WORDS, (2, 70))
    assert_alike(model, twin, {"input_ids": ids, "labels": ids[:, :20].contiguous()})


def test_whisper_masks_its_audio_as_the_library_does():
    options = dict(mask_time_prob=0.4, mask_time_length=2, mask_time_min_masks=1)
    model, twin = pair("whisper", apply_spec_augment=True, **options)
    batch = batch_for("whisper")
    del batch["attention_mask"]
    assert assert_alike(model, twin, batch).loss != model.eval()(**batch).loss


def test_bad_input_gets_the_librarys_error():
    model, batch = fuse(seq2seqs.tiny(CLASSES["whisper"])), batch_for("whisper")
    with pytest.raises(ValueError, match="length"):
        model(**batch | {"input_features": batch["input_features"][..., :-2]})
    with pytest.raises(ValueError, match="maximum allowed length"):
        model(**batch | {"labels": torch.ones(4, 81, dtype=torch.long)})


@each_kind
def test_double_backward(family):
    (model, twin), batch = pair(family, attn_implementation="eager"), batch_for(family)
    for each in (model, twin):
        trained = [param for param in each.parameters() if param.requires_grad]
        grads = torch.autograd.grad(each(**batch).loss, trained, create_graph=True)
        sum(grad.square().sum() for grad in grads).backward()
    assert_same_gradients(model, twin)


@each_kind
def test_keep_padding_false_still_gives_every_real_token(family):
    (model, twin), batch = pair(family), batch_for(family)
    mask = torch.tensor([[1] * 5, [1, 1, 1, 1, 0], [1, 1, 1, 0, 0], [1, 1, 0, 0, 0]])
    fuse(model, keep_padding=False)
    ours, theirs = (each(**batch, decoder_attention_mask=mask) for each in (model, twin))
    assert_near(ours.logits[mask.bool()], theirs.logits[mask.bool()])
    assert type(ours.encoder_last_hidden_state) is torch.Tensor


@pytest.mark.parametrize("how", ["O1", "O2", "loaded"])
@pytest.mark.parametrize("has_lora", [False, True])
def test_t5_keeps_wo_in_fp32_for_fp16(backend, how, has_lora, tmp_path):
    """As in flan-T5, the sums after the first layer are far beyond fp16."""
    model = seq2seqs.tiny(CLASSES["t5"]).half().float()
    for name, param in model.named_parameters():
        param.data *= 2**17 if name.endswith("wo.weight") else 1
    twin, batch = exact_twin(model), batch_for("t5", device=backend.device)
    if how == "loaded":
        model.save_pretrained(tmp_path)
        model = type(model).from_pretrained(tmp_path, dtype=torch.float16).train()
    if has_lora:
        peft = pytest.importorskip("peft")
        config = peft.LoraConfig(r=2, target_modules=["wo", "q"])
        model = peft.get_peft_model(model, config)
    fuse(model.to(backend.device))
    if how != "loaded":
        MixedPrecision(model, FusedAdam(model.parameters()), how, dtype=torch.float16)
    output, expected = model(**batch), twin(**on_cpu(batch))
    assert not [name for name in report(model).left if name.endswith(("encoder", "decoder"))]
    assert isinstance(output.logits, DeferredTensor)
    assert_near(output.logits, expected.logits, 16 * torch.finfo(torch.float16).eps)
    output.loss.backward()
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.requires_grad)


def test_a_t5_that_is_all_fp16_runs_the_librarys_layers():
    model = fuse(seq2seqs.tiny(CLASSES["t5"]).half())
    assert "clamps" in report(model).left["encoder"]


def test_an_fp16_encoder_saturates_as_the_librarys_does():
    plain = seq2seqs.tiny("MBartModel").half().get_encoder()
    plain.layers[0].fc2.bias.data[0] = torch.inf
    model, ids = fuse(copy.deepcopy(plain)), batch_for("mbart")["input_ids"]
    assert_near(model(ids)[0], plain(ids)[0], 16 * torch.finfo(torch.float16).eps)


@each_family
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"use_cache": False}])
def test_generate(family, options):
    model = seq2seqs.tiny(CLASSES[family]).eval()
    batch = batch_for(family, "ragged")
    del batch["labels"]
    tokens = [
        each.generate(**batch, max_new_tokens=5, **options)
        for each in (fuse(copy.deepcopy(model)), model)
    ]
    assert torch.equal(*tokens)

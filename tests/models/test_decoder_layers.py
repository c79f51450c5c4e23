"""What only the decoders' layers have: causal plans, rotary scalings, classifiers and caches."""

import copy

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from halfstep.models import fuse, report
from halfstep.models.huggingface.labelled_rows import labelled_rows
from tests.models.decoders import DECODERS, IS_VERSION_5, WORDS, build
from tests.models.encoders import MASKS, assert_near, assert_same_gradients, exact_twin

transformers = pytest.importorskip("transformers")

LEFT = [[1] * 7, [0, 0, 0, 1, 1, 1, 1], [0] * 5 + [1, 1], [0, 1, 1, 1, 1, 1, 1]]
each_design = pytest.mark.parametrize("family", ["llama", "gemma3", "gpt2"])


def pair(family, head=None, device="cpu", **options):
    model = build(family, head, **options)
    twin = exact_twin(model).to(device)
    return fuse(model.to(device)), twin


def batch_for(mask, device="cpu", prompt=0):
    mask = torch.tensor(MASKS[mask] if isinstance(mask, str) else mask)
    ids = torch.randint(3, WORDS, mask.shape) * mask
    labels = ids.where((mask > 0) & (mask.cumsum(1) > prompt), -100)
    batch = {"input_ids": ids, "attention_mask": mask, "labels": labels}
    return {name: each.to(device) for name, each in batch.items()}


def assert_ran_fused(model):
    result = report(model)
    assert not result.left and "transformers' own" not in str(result), result


def assert_trains_alike(model, twin, batch):
    output, expected = model(**batch), twin(**batch)
    output.loss.backward()
    expected.loss.backward()
    assert_near(output.loss, expected.loss)
    assert_near(output.logits, expected.logits)
    assert_same_gradients(model, twin)
    return output, expected


def flops(run):
    with FlopCounterMode(display=False) as counter:
        run()
    return counter.get_flop_counts()["Global"][torch.ops.aten.mm]


@pytest.mark.parametrize("family", ["mistral", "qwen3", "gemma3", "gpt2"])
def test_padding_on_the_left_and_a_prompt(backend, family):
    model, twin = pair(family, device=backend.device)
    for prompt in (0, 2):
        assert_trains_alike(model, twin, batch_for(LEFT, backend.device, prompt))
    assert_ran_fused(model)
    backend.assert_ran("models/attention_backward", "models/activation", "xentropy/backward")


@pytest.mark.parametrize("mask", [MASKS["right"], LEFT])
def test_the_layers_products_are_only_those_that_a_label_needs(mask):
    model, batch = fuse(build("llama")), batch_for(mask, prompt=2)
    labelled = (batch["labels"] >= 0).sum(1)
    read, seen = labelled.sum(), (labelled + 1)[labelled > 0].sum() + (labelled == 0).sum()
    layer = model.model.layers[0]
    weights = sum(each.numel() for each in layer.parameters() if each.dim() == 2)
    before = sum(getattr(layer.self_attn, f"{name}_proj").weight.numel() for name in "qkv")
    needed = seen * (weights + before) + read * (weights - before)
    assert flops(lambda: model(**batch).loss.backward()) == 6 * needed


ROPES = {
    "linear": {"factor": 2.0},
    "dynamic": {"factor": 2.0},
    "yarn": {"factor": 4.0, "original_max_position_embeddings": 4},
    "longrope": {"factor": 2.0, "original_max_position_embeddings": 4}
    | {"short_factor": [1.0, 1.5, 2.0, 2.5], "long_factor": [3.0, 2.0, 4.0, 5.0]},
    "llama3": {"factor": 8.0, "original_max_position_embeddings": 4}
    | {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
}
if "proportional" in transformers.modeling_rope_utils.ROPE_INIT_FUNCTIONS:
    ROPES["proportional"] = {"partial_rotary_factor": 0.5}


def test_every_rotary_scaling_is_tested():
    assert {*transformers.modeling_rope_utils.ROPE_INIT_FUNCTIONS} - {"default"} == {*ROPES}


@pytest.mark.parametrize("kind", ROPES)
def test_rotary_scalings_below_and_above_the_trained_length(kind):
    rope = {"rope_type": kind, **ROPES[kind]}
    model, twin = pair("llama", rope_scaling=rope, max_position_embeddings=5)
    for length in (3, 7, 4):
        assert_trains_alike(model, twin, batch_for([row[:length] for row in MASKS["right"]]))
    assert_ran_fused(model)


@pytest.mark.parametrize("family", DECODERS)
def test_a_classifier_reads_the_last_token(family):
    model, twin = pair(family, "ForSequenceClassification", num_labels=3)
    for mask in (LEFT, "ragged"):
        batch = batch_for(mask) | {"labels": torch.tensor([0, 2, 1, 1])}
        batch["input_ids"][3, -1] = 5  # not padding to the classifier, whatever the mask says
        assert_trains_alike(model, twin, batch)
    assert_ran_fused(model)
    assert "last token only" in report(model).fused[""]


def test_a_reward_model_does_no_work_on_padding_and_takes_embeddings():
    (model, twin), batch = pair("qwen2", "ForSequenceClassification", num_labels=1), batch_for(LEFT)
    batch["labels"] = torch.randn(4)
    full = batch | {"output_hidden_states": True}
    assert flops(lambda: model(**batch)) < 0.6 * flops(lambda: model(**full))
    embeds = torch.randn(4, 7, model.config.hidden_size)
    logits = [
        each(inputs_embeds=embeds.to(each.dtype), attention_mask=batch["attention_mask"]).logits
        for each in (model, twin)
    ]
    assert_near(*logits)


@each_design
def test_a_model_with_no_head_has_every_position_unless_told(family):
    (model, twin), batch = pair(family, "Model"), batch_for("ragged")
    del batch["labels"]
    expected = twin(**batch)[0]
    assert_near(model(**batch)[0], expected)
    masked = fuse(model, keep_padding=False)(**batch)[0]
    is_real = batch["attention_mask"][..., None]
    assert_near(masked, expected * is_real)
    assert_ran_fused(model)


@pytest.mark.parametrize("mask", [LEFT, "right", "full"])
def test_keep_padding_false_leaves_every_real_token_its_logits(mask):
    (model, twin), batch = pair("llama", use_cache=False), batch_for(mask, prompt=2)
    batch["labels"][:, -2:] = -100
    logits = [each(**batch).logits for each in (fuse(model, keep_padding=False), twin)]
    assert_near(logits[0], logits[1] * batch["attention_mask"][..., None])


def test_the_lazy_logits_and_cache_share_one_copy_of_each_weight(monkeypatch):
    copied, multiply = [], torch._foreach_mul
    monkeypatch.setattr(
        torch, "_foreach_mul", lambda some, by: copied.extend(some) or multiply(some, by)
    )
    pair("qwen3_moe")[0](**batch_for("right"))
    assert copied and len({*map(id, copied)}) == len(copied)


@pytest.mark.parametrize("family", ["qwen3", "gpt2", *["gemma3"] * IS_VERSION_5])
@pytest.mark.parametrize("mask", [LEFT, "right", "full"])
def test_the_cache_of_a_training_forward_continues_the_sequence(family, mask):
    (model, twin), batch = pair(family), batch_for(mask, prompt=2)
    caches = [each(**batch).past_key_values for each in (model, twin)]
    mask = torch.cat([batch["attention_mask"], torch.ones(4, 1, dtype=torch.long)], 1)
    following = {"input_ids": torch.full((4, 1), 7), "attention_mask": mask}
    pairs = zip((model, twin), caches, strict=True)
    logits = [each(**following, past_key_values=cache).logits for each, cache in pairs]
    assert_near(*logits)
    for each in logits:
        each.sin().sum().backward()
    assert_same_gradients(model, twin)


@each_design
def test_generate_runs_the_librarys_layers_and_gives_its_tokens(family):
    plain, batch = build(family).eval(), batch_for(LEFT)
    del batch["labels"]
    model, options = fuse(copy.deepcopy(plain)), {"max_new_tokens": 5, "do_sample": False}
    expected = plain.generate(**batch, **options)
    assert torch.equal(model.generate(**batch, **options), expected)
    assert "the call has a cache" in str(report(model))
    assert torch.equal(model.generate(**batch, **options, use_cache=False), expected)


def test_eager_attention_is_left_only_where_a_row_sees_no_key():
    plain = build("gemma3", attn_implementation="eager", sliding_window=7)
    model = fuse(copy.deepcopy(plain))
    assert_trains_alike(model, plain, batch_for("right"))
    assert_ran_fused(model)
    assert_trains_alike(model, plain, batch_for(LEFT))
    assert "no real token in its window" in str(report(model))


@pytest.mark.parametrize(
    ("family", "options", "reason"),
    [
        ("gemma3", {"final_logit_softcapping": 2.0}, "capped"),
        ("gemma3", {"use_bidirectional_attention": True}, "not causal"),
        ("qwen3_moe", {"output_router_logits": True}, "routers' logits"),
        ("gpt2", {"add_cross_attention": True}, "cross-attention"),
    ],
)
def test_an_option_that_the_layers_lack_keeps_its_result(family, options, reason):
    model, twin = pair(family, **options)
    assert_trains_alike(model, twin, batch_for("right"))
    assert reason in str(report(model))


def test_options_that_the_layers_have():
    scaled = {"scale_attn_by_inverse_layer_idx": True, "attn_implementation": "eager"}
    for model, twin in (pair("llama", attention_bias=True, mlp_bias=True), pair("gpt2", **scaled)):
        batch = batch_for("right")
        assert_trains_alike(model, twin, batch | {"token_type_ids": batch["input_ids"] % 2})
    assert_ran_fused(pair("llama", attention_bias=True, mlp_bias=True)[0])


@pytest.mark.parametrize(
    "change", [lambda layers: layers.pop(0), lambda layers: layers.append(layers[0])]
)
def test_layers_that_were_removed_or_added_are_noticed(change):
    model, twin = pair("qwen3")
    for each in (model, twin):
        change(each.model.layers)
    assert_trains_alike(model, twin, batch_for("right") | {"use_cache": False})


@each_design
def test_a_second_derivative(family):
    (model, twin), batch = pair(family, attn_implementation="eager"), batch_for("full")
    for each in (model, twin):
        grads = torch.autograd.grad(each(**batch).loss, [*each.parameters()], create_graph=True)
        sum(grad.square().sum() for grad in grads).backward()
    assert_same_gradients(model, twin)


@pytest.mark.parametrize("is_fused", [True, False])
def test_labelled_rows(is_fused):
    (model, twin), batch = pair("llama", "Model"), batch_for(LEFT, prompt=2)
    targets = batch.pop("labels")
    _, hidden, places = labelled_rows(model if is_fused else twin, targets, **batch)
    assert torch.equal(places, (targets.flatten() >= 0).nonzero()[:, 0])
    assert_near(hidden, twin(**batch)[0].flatten(0, 1)[places])


@pytest.mark.parametrize("backend", ["torch", "cuda"], indirect=True)
@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_16_bit_weights_keep_their_dtype_in_every_output(backend, family):
    plain, batch = build(family).to(backend.device, torch.bfloat16), batch_for(LEFT, backend.device)
    with torch.autocast(backend.device.type, torch.bfloat16):
        outputs = [
            each(**batch, output_hidden_states=True) for each in (fuse(copy.deepcopy(plain)), plain)
        ]
    ours, theirs = ([each.logits, *each.hidden_states] for each in outputs)
    assert [each.dtype for each in ours] == [each.dtype for each in theirs]
    assert_near(ours[0], theirs[0], 16 * torch.finfo(torch.bfloat16).eps)

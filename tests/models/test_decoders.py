"""A language model's loss, logits and norms are the same once it is fused."""

import copy
import inspect
import pickle
import sys

import pytest
import torch
from torch import nn

from halfstep.amp import MixedPrecision
from halfstep.models import fuse, report
from halfstep.models.huggingface import lm_loss
from halfstep.models.layers.deferred import DeferredTensor
from tests.models.decoders import DECODERS, WIDTH, WORDS
from tests.models.decoders import one_layer as build
from tests.support.compare import assert_close

transformers = pytest.importorskip("transformers")

each_kind = pytest.mark.parametrize("family", ["llama", "gpt2", "t5"])
each_kind_of_norm = pytest.mark.parametrize("family", ["llama", "t5"])
each_device = pytest.mark.parametrize("backend", ["torch", "cuda"], indirect=True)


def pair(family, device="cpu", **options):
    """A fused model, and its unfused twin."""
    plain = build(family, **options).to(device)
    return fuse(copy.deepcopy(plain)), plain


def batch(device="cpu", **others):
    ids = torch.randint(3, WORDS, (3, 7), generator=torch.Generator().manual_seed(0))
    mask = torch.arange(7) < torch.tensor([[7], [4], [2]])
    inputs = {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.where(mask, -100)}
    return {name: tensor.to(device) for name, tensor in inputs.items()} | others


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: param.grad for name, param in model.named_parameters() if param.requires_grad}


def assert_alike(actual, expected, dtype=torch.float32):
    """Equal but for the roundings to `dtype` that a one-layer model makes."""
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        actual, expected = list(actual.values()), list(expected.values())
    if isinstance(expected, (tuple, list)):
        for each in zip(actual, expected, strict=True):
            assert_alike(*each, dtype)
    elif isinstance(expected, torch.Tensor):
        roundings = 64 if dtype == torch.float32 else 16
        bound = roundings * torch.finfo(dtype).eps * expected.abs().max().item()
        torch.testing.assert_close(
            actual.cpu().double(), expected.cpu().double(), rtol=0, atol=bound
        )
    else:
        if isinstance(expected, transformers.Cache):
            assert_alike([*actual], [*expected], dtype)
        assert type(actual) is type(expected)


def check_step(fused, plain, inputs, *, defers=True, dtype=torch.float32):
    actual, expected = fused(**inputs), plain(**inputs)
    assert isinstance(actual.logits, DeferredTensor) == defers
    assert type(actual) is type(expected)
    assert actual.logits.dtype == expected.logits.dtype
    assert_alike(gradients(fused, actual.loss), gradients(plain, expected.loss), dtype)
    assert_alike(actual, expected, dtype)


@pytest.mark.parametrize("family", [*DECODERS, "t5"])
def test_loss_logits_and_gradients_equal_float64(backend, family):
    plain = build(family)
    fused = fuse(copy.deepcopy(plain).to(backend.device))
    actual, expected = fused(**batch(backend.device)), plain.double()(**batch())
    assert isinstance(actual.logits, DeferredTensor)
    assert_alike(gradients(fused, actual.loss), gradients(plain, expected.loss))
    assert_alike(actual, expected)
    backend.assert_ran("normalization/forward", "normalization/backward")
    backend.assert_ran("xentropy/forward", "xentropy/backward")
    norms = [name for name, each in fused.named_modules() if type(each).__name__.endswith("Norm")]
    stacks = (
        ["encoder", "decoder"]
        if family == "t5"
        else ["transformer" if family == "gpt2" else "model"]
    )
    assert set(report(fused).fused) == {*norms, *stacks, ""}


@each_kind_of_norm
@pytest.mark.parametrize("weight_dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_norm_keeps_the_dtype_of_its_output(backend, family, weight_dtype):
    model = build(family)
    plain = model.encoder.final_layer_norm if family == "t5" else model.model.norm
    fused = fuse(copy.deepcopy(plain.to(backend.device, weight_dtype)))
    for dtype in (torch.float32, torch.float16):
        input = backend.randn(5, WIDTH, dtype=dtype)
        actual, wide = fused(input), input.cpu().double()
        assert actual.dtype == plain(input).dtype
        scale = (wide.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
        assert_close(actual, wide * scale * plain.weight.cpu().double())
    backend.assert_ran("normalization/forward")


OPTIONS = {
    "a count": {"num_items_in_batch": 29},
    "a count as a tensor": {"num_items_in_batch": torch.tensor([29])},
    "shifted labels": {"shift_labels": batch()["labels"].flip(0), "num_items_in_batch": 9},
    "another ignore_index": {"labels": batch()["labels"].clamp(min=9), "ignore_index": 9},
    "the last logits": {"labels": batch()["input_ids"][:, -3:], "logits_to_keep": 3},
    "chosen logits": {
        "labels": batch()["input_ids"][:, :2],
        "logits_to_keep": torch.tensor([2, 4]),
    },
    "labels on padding": {"labels": batch()["input_ids"]},
}


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("options", OPTIONS)
def test_options_of_the_causal_loss(family, options):
    check_step(*pair(family), batch(**OPTIONS[options]))


@pytest.mark.parametrize("tied", [True, False])
def test_t5_with_each_source_of_decoder_inputs(tied):
    fused, plain = pair("t5", tie_word_embeddings=tied)
    labels = batch()["labels"][:, :5].contiguous()
    check_step(fused, plain, batch(labels=labels))
    check_step(fused, plain, batch(labels=labels, decoder_input_ids=torch.randint(WORDS, (3, 5))))
    check_step(fused, plain, batch(labels=labels, decoder_inputs_embeds=torch.randn(3, 5, WIDTH)))
    if "kwargs" in inspect.signature(plain.forward).parameters:  # T5 takes a count, and ignores it
        check_step(fused, plain, batch(num_items_in_batch=29))


@pytest.mark.parametrize("count", [None, 0, torch.tensor(0)])
def test_a_batch_with_every_label_ignored_gives_zeros(count):
    model = fuse(build("llama"))
    loss = model(**batch(labels=torch.full((3, 7), -100), num_items_in_batch=count)).loss
    assert loss == 0
    assert not any(grad.any() for grad in gradients(model, loss).values())


def test_labels_of_the_wrong_length_are_refused():
    with pytest.raises(ValueError, match="18 labels for 21 rows"):
        fuse(build("llama"))(**batch(labels=batch()["labels"][:, 1:]))


@each_kind
@pytest.mark.parametrize("return_dict", [True, False])
def test_hidden_states_and_attentions(family, return_dict):
    fused, plain = pair(family, attn_implementation="eager")
    inputs = batch(output_hidden_states=True, output_attentions=True, return_dict=return_dict)
    actual = fused(**inputs)
    assert isinstance(actual[1], DeferredTensor)
    assert_alike(actual, plain(**inputs))
    check_step(fused, plain, batch())  # the hooks that transformers leaves behind do not matter


@each_kind
def test_keeps_its_signature_and_takes_labels_by_position(family):
    fused, plain = pair(family)
    signature = inspect.signature(plain.forward)
    assert inspect.signature(fused.forward) == signature
    call = signature.bind(**batch())
    call.apply_defaults()
    output = fused(*call.args)
    assert isinstance(output.logits, DeferredTensor)
    assert_alike(output, plain(**batch()))


@each_kind
def test_logits_can_join_the_loss_and_be_read_after_a_step(family):
    def step(model):
        output, unread = model(**batch()), model(**batch()).logits
        grads = gradients(model, output.loss + output.logits.square().mean())
        torch.optim.SGD(model.parameters(), lr=1.0).step()
        return grads, unread

    assert_alike(*map(step, pair(family)))


def with_only_the_loss_fused(models):
    for each in models:
        each.model.register_forward_hook(lambda *_: None)
    return models


@pytest.mark.parametrize("has_layers", [True, False])
def test_training_never_computes_the_logits(has_layers):
    model = (pair("llama") if has_layers else with_only_the_loss_fused(pair("llama")))[0]
    output = model(**batch())
    output.loss.backward()
    assert output.logits.shape == (3, 7, WORDS) and callable(output.logits.value.state)


def test_a_large_head_skips_its_logits_only_where_that_saves(monkeypatch):
    monkeypatch.setattr(lm_loss, "_SMALL_HEAD", 0)
    monkeypatch.setattr(lm_loss, "has_matrix_hardware", lambda dtype: True)
    fused, plain = with_only_the_loss_fused(pair("llama"))
    check_step(fused, plain, batch(num_items_in_batch=29), defers=False)  # 21 rows of 24 features
    doubled = {name: tensor.repeat(2, 1) for name, tensor in batch().items()}
    check_step(fused, plain, doubled)
    for dtype, defers in [(torch.bfloat16, True), (torch.float16, False)]:
        with torch.autocast("cpu", dtype):
            check_step(fused, plain, doubled, defers=defers, dtype=dtype)


@pytest.mark.parametrize("backend", ["cuda-torch"], indirect=True)
def test_nothing_is_put_off_while_a_graph_is_captured(backend, monkeypatch):
    monkeypatch.setattr(lm_loss, "is_capturing", lambda device: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    check_step(*pair("llama", backend.device), batch(backend.device), defers=False)


def test_a_head_with_a_bias():
    plain = build("llama")
    plain.lm_head = nn.Linear(WIDTH, WORDS)
    check_step(fuse(copy.deepcopy(plain)), plain, batch())


@each_kind
def test_evaluation_and_generate(family):
    fused, plain = pair(family)
    with torch.no_grad():  # it skips the same padding as with gradients, so as to drop the same
        assert isinstance(fused(**batch()).logits, DeferredTensor)
    check_step(fused.eval(), plain.eval(), batch(), defers=False)
    prompt = batch()["input_ids"]
    assert torch.equal(*(each.generate(prompt, max_new_tokens=4) for each in (fused, plain)))


@each_kind
def test_copies_stay_fused_and_saved_weights_load_unfused(family, tmp_path):
    fused, plain = pair(family)
    for duplicate in (copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))):
        check_step(duplicate, plain, batch())
    fused.save_pretrained(tmp_path)
    loaded = type(plain).from_pretrained(tmp_path)
    assert loaded.config.architectures == [type(plain).__name__]
    check_step(fused, loaded.train(), batch())


def test_hooks_run_and_one_on_the_head_brings_back_its_logits():
    fused, plain = pair("llama")
    for model in (fused, plain):
        model.model.norm.register_forward_hook(lambda module, args, output: output * 2)
    check_step(fused, plain, batch())
    for model in (fused, plain):
        model.lm_head.register_forward_hook(lambda module, args, output: output / 3)
    check_step(fused, plain, batch(), defers=False)
    assert "lm_head" in report(fused).left[""]


def test_the_model_is_whole_during_its_forward():
    model, heads = fuse(build("llama")), []
    model.model.register_forward_hook(lambda *_: heads.append(model.lm_head))
    model(**batch())
    assert [type(head) for head in heads] == [nn.Linear]


def test_a_loss_function_of_the_users_is_kept():
    fused, plain = pair("llama")
    fused.loss_function = plain.loss_function = lambda logits, **_: logits.square().mean()
    check_step(fused, plain, batch(), defers=False)
    assert "loss_function" in report(fused).left[""]


def test_code_that_is_patched_after_fusing_is_kept(monkeypatch):
    fused, plain = pair("llama")
    monkeypatch.setattr(type(plain.model.norm), "forward", lambda self, x: x * self.weight)
    check_step(fused, plain, batch())
    with monkeypatch.context() as patch:
        losses = sys.modules[plain.loss_function.__module__]
        patch.setattr(losses, "fixed_cross_entropy", lambda logits, *_, **__: logits.mean())
        check_step(fused, plain, batch(), defers=False)
    forward = type(plain).forward
    monkeypatch.setattr(type(plain), "forward", lambda self, **inputs: forward(self, **inputs))
    check_step(fused, plain, batch(), defers=False)


@each_kind
@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
def test_gradient_checkpointing(family, reentrant):
    fused, plain = pair(family)
    fused.gradient_checkpointing_enable({"use_reentrant": reentrant})
    check_step(fused, plain, batch(use_cache=False))


@each_kind
@pytest.mark.parametrize("fuses_first", [True, False])
@pytest.mark.parametrize("adapts_head", [True, False])
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_lora(family, fuses_first, adapts_head):
    peft = pytest.importorskip("peft")

    def adapted(model):
        layer = {"llama": "q_proj", "gpt2": "c_attn", "t5": "q"}[family]
        config = peft.LoraConfig(
            task_type="SEQ_2_SEQ_LM" if family == "t5" else "CAUSAL_LM",
            target_modules=[layer, "lm_head"] if adapts_head else [layer],
            init_lora_weights=False,
        )
        torch.manual_seed(0)
        return peft.get_peft_model(model, config).train()

    fused = copy.deepcopy(plain := build(family))
    fused = adapted(fuse(fused)) if fuses_first else fuse(adapted(fused))
    check_step(fused, adapted(plain), batch(), defers=not (adapts_head and family == "t5"))


@each_device
@pytest.mark.parametrize("family", ["qwen3", "gpt2", "t5"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast(backend, family, dtype):
    fused, plain = pair(family, backend.device)
    with torch.autocast(backend.device.type, dtype):
        actual, expected = fused(**batch(backend.device)), plain(**batch(backend.device))
    assert isinstance(actual.logits, DeferredTensor)
    assert (actual.loss.dtype, actual.logits.dtype) == (torch.float32, dtype)
    assert_alike(gradients(fused, actual.loss), gradients(plain, expected.loss), dtype)
    assert_alike(actual, expected, dtype)


@each_device
@each_kind
@pytest.mark.parametrize(
    ("level", "fuses_first", "kept"),
    [
        ("O1", True, ()),
        ("O1", False, ("*norm", "*ln_f")),
        ("O2", True, ("*norm", "*ln_f")),
        ("O2", False, ()),
        ("O2", True, ("lm_head",)),
    ],
)
def test_mixed_precision(backend, family, level, fuses_first, kept):
    patterns = [each for each in kept if each != ("*norm" if family == "gpt2" else "*ln_f")]

    def step(model, before, after):
        optimizer = torch.optim.SGD(before(model).parameters(), lr=1.0)
        start = [param.detach().clone() for param in model.parameters()]
        mp = MixedPrecision(model, optimizer, level, loss_scale=128.0, keep_fp32=patterns)
        output = after(model)(**batch(backend.device))
        mp.backward(output.loss)
        mp.step()
        mp.release()
        return output, [param - old for param, old in zip(model.parameters(), start, strict=True)]

    plain, same = build(family).to(backend.device), nn.Module.train
    fused, exact = copy.deepcopy(plain), copy.deepcopy(plain)
    actual = step(fused, *((fuse, same) if fuses_first else (same, fuse)))
    assert isinstance(actual[0].logits, DeferredTensor) == (kept != ("lm_head",))
    assert actual[0].logits.dtype == step(plain, same, same)[0].logits.dtype
    # fp32 is the reference, because the unfused fp16 model strays further from it than the fused.
    expected = exact(**batch(backend.device))
    steps = [-grad for grad in gradients(exact, expected.loss).values()]
    assert_alike(actual, (expected, steps), torch.float16)
    assert "" in report(fused).fused


@pytest.mark.extended
def test_compiles_as_one_graph():
    fused, plain = pair("llama", attn_implementation="eager")
    graphs = []

    def keep(graph, inputs):
        graphs.append(graph.code)
        return graph

    fused.compile(fullgraph=True, backend=keep)
    check_step(fused, plain, batch(use_cache=False), defers=False)
    assert len(graphs) == 1
    assert "torch.ops.halfstep." in graphs[0]


def test_exports_with_torchs_own_ops():
    fused, plain = pair("llama", attn_implementation="eager")
    inputs = batch(use_cache=False, return_dict=False)
    program = torch.export.export(fused, (), inputs)
    assert "halfstep" not in program.graph_module.code
    assert_alike(program.module()(**inputs), plain(**inputs))


def test_ddp_that_looks_for_unused_parameters(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    fused, plain = pair("llama")
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        ddp = nn.parallel.DistributedDataParallel(fused, find_unused_parameters=True)
        for _ in range(2):
            output = ddp(**batch())
            actual = gradients(fused, output.loss)
            assert_alike(actual, gradients(plain, plain(**batch()).loss))
            assert callable(output.logits.value.state)  # still not computed
    finally:
        torch.distributed.destroy_process_group()


def test_a_model_with_no_head_is_left():
    model = build("llama")
    del model.lm_head
    assert report(fuse(model)).left[""] == "its lm_head has been removed or replaced"

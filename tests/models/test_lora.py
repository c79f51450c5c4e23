"""LoRA adapters inside the fused blocks."""

import copy

import pytest
import torch
import torch.utils.checkpoint

from halfstep.amp import MixedPrecision
from halfstep.models import fuse, report
from halfstep.models.huggingface.decoder import Decoder
from halfstep.models.layers import frozen
from halfstep.models.ops import product
from halfstep.optimizers import FusedAdam
from tests.models import decoders, encoders, seq2seqs
from tests.models.encoders import (
    assert_gradient_is_the_slope,
    assert_near,
    assert_same_gradients,
    exact_twin,
)

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

MODELS = {
    "llama": lambda: decoders.build("llama"),
    "gemma3": lambda: decoders.build("gemma3"),
    "gpt2": lambda: decoders.build("gpt2"),
    "bert": lambda: encoders.tiny("BertForTokenClassification"),
    "deberta": lambda: encoders.tiny("DebertaV2ForTokenClassification"),
    "bart": lambda: seq2seqs.tiny("BartForConditionalGeneration"),
}


def config(**options):
    defaults = {"r": 3, "lora_alpha": 2, "target_modules": "all-linear", "init_lora_weights": False}
    return peft.LoraConfig(**defaults | options)


def adapted(family="llama", **options):
    return peft.get_peft_model(MODELS[family](), config(**options)).train()


def pair(family="llama", device="cpu", **options):
    model = adapted(family, **options)
    return fuse(model.to(device)), exact_twin(model).to(device)


def batch_for(device="cpu"):
    batch = encoders.batch_for("ForTokenClassification", "right", device)
    batch["labels"][:, 1] = 1
    return batch


def step(model, batch):
    model.zero_grad()
    (loss := model(**batch).loss).backward()
    return loss


def assert_alike(model, twin, batch):
    assert_near(step(model, batch), step(twin, batch))
    assert_same_gradients(model, twin)


def noted_copies(monkeypatch):
    copied, multiply = [], torch._foreach_mul
    monkeypatch.setattr(
        torch, "_foreach_mul", lambda some, by: copied.extend(some) or multiply(some, by)
    )
    return copied


def nodes_of(loss):
    nodes = [loss.grad_fn]
    for node in nodes:
        nodes += [each for each, _ in node.next_functions if each and each not in nodes]
    return [node for node in nodes if "LayerFunction" in node.name()]


def assert_one_node_a_layer(backend, model, batch, layers=2):
    """On a GPU's PyTorch path, attention goes through autograd, so a node may have only the MLP."""
    nodes, least = nodes_of(model(**batch).loss), 1 if backend.name == "cuda-torch" else 2
    assert len(nodes) == layers and all(len(node.this.blocks) >= least for node in nodes)


@pytest.mark.parametrize("family", MODELS)
def test_adapters_on_every_linear_are_in_the_layers_node(backend, family):
    (model, twin), batch = pair(family, backend.device), batch_for(backend.device)
    assert_alike(model, twin, batch)
    assert_one_node_a_layer(backend, model, batch, 4 if family == "bart" else 2)
    backend.assert_ran(
        "models/attention_backward", *["models/low_rank_add"] * (backend.name == "simd")
    )


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["q_proj", "v_proj"], "r": 1},
        {"target_modules": ["k_proj", "up_proj"], "layers_to_transform": [1]},
        {"rank_pattern": {"k_proj": 5, "down_proj": 17}, "alpha_pattern": {"v_proj": 7}},
        {"use_rslora": True},
        {"lora_alpha": 3},
        {"use_dora": True},
        {"lora_bias": True},
        {"modules_to_save": ["lm_head", "input_layernorm", "norm"]},
        {"target_modules": ["o_proj", "lm_head", "embed_tokens"]},
    ],
)
def test_other_configurations(options):
    model, twin = pair(**options)
    assert_alike(model, twin, batch_for())
    assert not report(model).left and "transformers' own" not in str(report(model))


def test_embeddings_that_train_and_stay_tied_to_the_head():
    options = config(modules_to_save=["embed_tokens"], ensure_weight_tying=True)
    model = peft.get_peft_model(decoders.build("qwen2"), options).train()
    twin = exact_twin(model)
    assert_alike(fuse(model), twin, batch_for())
    assert not report(model).left


@pytest.mark.parametrize("targets", ["all-linear", ["q_proj"]])
def test_frozen_experts_are_called_and_never_copied(targets, monkeypatch):
    monkeypatch.setattr(frozen, "_MOST_COPIED", 0)
    model = peft.get_peft_model(decoders.build("qwen3_moe"), config(target_modules=targets)).train()
    twin, batch, copied = exact_twin(model), batch_for(), noted_copies(monkeypatch)
    for _ in range(2):
        assert_alike(fuse(model), twin, batch)
    assert_near(model(**batch).logits, twin(**batch).logits)
    assert copied and all(each.requires_grad or each.dim() == 1 for each in copied)
    assert not report(model).left and "transformers' own" not in str(report(model))


def test_a_base_that_trains_beside_its_adapters():
    model, twin = pair("gpt2")
    assert_alike(model.requires_grad_(), twin.requires_grad_(), batch_for())


@pytest.mark.parametrize("family", ["llama", "bert", "bart"])
def test_dropout_is_the_same_in_backward_and_part_by_part(backend, family):
    model = fuse(adapted(family, lora_dropout=0.3, rank_pattern={"k_proj": 2}).to(backend.device))
    batch, params = batch_for(backend.device), [p for p in model.parameters() if p.requires_grad]

    def loss(seed=0):
        torch.manual_seed(seed)
        return model(**batch).loss

    assert loss() == loss() != loss(1)
    loss().backward()
    assert_gradient_is_the_slope(loss, params[0])
    if backend.device.type == "cpu":  # torch's attention on a GPU has no second derivative
        by_parts = torch.autograd.grad(loss(), params, create_graph=True, allow_unused=True)
        pairs = [
            (p.grad, grad) for p, grad in zip(params, by_parts, strict=True) if grad is not None
        ]
        assert_near(*(torch.cat([*map(torch.flatten, each)]) for each in zip(*pairs, strict=True)))


def test_each_adapter_drops_its_own_share_of_its_input():
    """A row of `down` gets no gradient at the features that were dropped from the only token."""
    base = decoders.one_layer("llama", hidden_size=512)
    model = fuse(peft.get_peft_model(base, config(lora_dropout=0.25)).train())
    step(model, {"input_ids": torch.tensor([[3, 4]]), "labels": torch.tensor([[-100, 4]])})
    mlp = base.model.layers[0].mlp
    gate, up = (each.lora_A.default.weight.grad[0] == 0 for each in (mlp.gate_proj, mlp.up_proj))
    shares = torch.stack([gate, up, gate & up]).float().mean(1)
    torch.testing.assert_close(shares, torch.tensor([0.25, 0.25, 0.0625]), rtol=0, atol=0.06)


def test_each_change_of_adapters_holds_at_the_next_forward():
    (model, twin), batch = pair(), batch_for()
    model.add_adapter("other", config(r=2, target_modules=["q_proj", "down_proj"]))
    twin.add_adapter("other", config(r=2, target_modules=["q_proj", "down_proj"]))
    twin.double().load_state_dict(model.state_dict())
    changes = [
        lambda m: m.set_adapter("other"),
        lambda m: m.base_model.set_adapter(["default", "other"]),
        lambda m: m.base_model.disable_adapter_layers(),
        lambda m: m.base_model.enable_adapter_layers(),
        lambda m: m.get_base_model().model.layers[1].mlp.down_proj.scale_layer(3),
        lambda m: m.merge_adapter(["other"]),
        lambda m: m.base_model.disable_adapter_layers(),  # the next forward unmerges
        lambda m: (m.base_model.enable_adapter_layers(), m.delete_adapter("other")),
    ]
    last = model(**batch).loss
    for change in changes:
        change(model), change(twin)
        assert_near(loss := model(**batch).loss, twin(**batch).loss)
        assert not torch.isclose(loss, last, rtol=1e-4)
        last = loss
    assert_alike(model, twin, batch)


def test_turning_adapters_and_checkpointing_off_and_on_reads_no_layer_again(
    monkeypatch,
):
    (model, twin), batch = pair(), batch_for()
    with twin.disable_adapter():
        reference = twin(**batch).loss
    for index in range(3):
        if index == 2:
            monkeypatch.setattr(Decoder, "read", lambda *_: pytest.fail("it was read anew"))
        model.gradient_checkpointing_enable({"use_reentrant": False})
        assert_alike(model, twin, batch)
        model.gradient_checkpointing_disable()
        with torch.no_grad(), model.disable_adapter():
            assert_near(model(**batch).loss, reference)


def saved_bytes(model, batch):
    """Of what backward needs, without the parameters."""
    own, saved = {each.data_ptr() for each in model.parameters()}, {}

    def note(tensor):
        if tensor.data_ptr() not in own:
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(**batch, use_cache=False).loss.backward()
    return sum(saved.values())


def test_a_frozen_linear_saves_no_input(backend):
    """An adapter on a linear adds what it saves: the input, and its own low-rank row."""
    batch = {"input_ids": torch.tensor([[3, 4]]), "labels": torch.tensor([[-100, 4]])}
    batch = {name: each.to(backend.device) for name, each in batch.items()}
    sizes = []
    for targets in ("0.self_attn.q_proj", "0.self_attn.q_proj|.*1.mlp.up_proj"):
        model = fuse(adapted(target_modules=f".*{targets}").to(backend.device), keep_padding=False)
        sizes.append(saved_bytes(model, batch))
        assert all((p.grad is None) == ("lora" not in n) for n, p in model.named_parameters())
    assert sizes[1] - sizes[0] == 4 * (decoders.WIDTH + 3)


@pytest.mark.parametrize("level", [None, "O1", "O2"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_base_stays_as_it_came_under_fp32_adapters(backend, level, dtype):
    model = peft.get_peft_model(MODELS["llama"]().to(backend.device, dtype), config()).train()
    twin, batch = exact_twin(model).to(backend.device), batch_for(backend.device)
    base = [(p, p.data_ptr()) for p in fuse(model).parameters() if not p.requires_grad]
    if level:
        optimizer = FusedAdam([p for p in model.parameters() if p.requires_grad])
        mp = MixedPrecision(model, optimizer, level, dtype=dtype, loss_scale=1.0)
        mp.backward(model(**batch).loss)
    else:
        step(model, batch)
    step(twin, batch)
    assert_same_gradients(model, twin, 16 * torch.finfo(dtype).eps)
    assert all(p.dtype == dtype and p.data_ptr() == address for p, address in base)
    assert_one_node_a_layer(backend, model, batch)


@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
@pytest.mark.parametrize("family", ["qwen2", "llama"])
def test_large_weights_are_not_stacked_on_a_gpu(backend, family, monkeypatch):
    monkeypatch.setattr(product, "_MOST_STACKED", 0)
    monkeypatch.setattr(torch, "_foreach_copy_", lambda *_: pytest.fail("they were copied"))
    model = decoders.build(family, use_cache=False)
    twin, model = exact_twin(model).to(backend.device), model.to(backend.device)
    batch = batch_for(backend.device)
    del batch["labels"]
    for each in (fuse(model), twin):
        each(**batch).logits.sin().mean().backward()
    assert_same_gradients(model, twin)


def test_lazy_logits_share_a_large_frozen_base_and_notice_a_merge(monkeypatch):
    monkeypatch.setattr(frozen, "_MOST_COPIED", 0)
    (model, twin), batch, copied = pair(), batch_for(), noted_copies(monkeypatch)
    stepped, merged, edited = (model(**batch) for _ in range(3))
    assert copied and all(each.requires_grad or each.dim() == 1 for each in copied)
    stepped.loss.backward()
    torch.optim.SGD(model.parameters(), lr=1.0).step()
    assert_near(stepped.logits, twin(**batch).logits)
    model.merge_adapter()
    for _ in range(3):  # which would compute the old logits if it could
        model(**batch)
    for output in (merged, edited):
        with pytest.raises(RuntimeError, match="a frozen weight has changed"):
            output.logits.sum()


def test_selective_checkpointing_that_keeps_the_products():
    (model, twin), batch = pair(), batch_for()
    kept = [torch.ops.aten.mm.default, torch.ops.aten.addmm.default]
    contexts = lambda: torch.utils.checkpoint.create_selective_checkpoint_contexts(kept)  # noqa: E731
    model.gradient_checkpointing_enable({"use_reentrant": False, "context_fn": contexts})
    assert_alike(model, twin, batch)


def test_a_copy_is_fused_with_its_own_adapters():
    (model, twin), batch = pair(), batch_for()
    step(model, batch)
    assert_alike(copy.deepcopy(model), twin, batch)

"""SFTTrainer beside the stock one."""

import inspect

import peft
import pytest
import torch
import trl as stock
from torch import bfloat16, float16, float32

from halfstep.integrations import trl as halfstep
from halfstep.xentropy import token_scores
from tests.integrations.compare import assert_moved_alike, weights
from tests.integrations.trainer_runs import logged
from tests.support.backends import ON_CUDA_DEVICE
from tests.support.products import Products
from tests.trl.runs import (
    COMPLETIONS,
    TEXTS,
    WIDTH,
    against_stock,
    build,
    decoder,
    lora,
    saved,
)

ADAPTERS = {"peft_config": lora(init_lora_weights=False, lora_alpha=1)}
EVALUATES = {"eval_strategy": "steps", "eval_steps": 1}


@pytest.mark.parametrize("name", halfstep.__all__)
def test_the_signature_is_the_stock_one_and_our_keywords(name):
    ours, theirs = (inspect.signature(getattr(each, name)).parameters for each in (halfstep, stock))
    assert [*ours.values()][: len(theirs)] == [*theirs.values()]
    assert {"opt_level", "loss_scale", "fuse", "compact"} < ours.keys() - theirs.keys()


@pytest.mark.parametrize("keywords", [{}, ADAPTERS], ids=["full", "lora"])
def test_completions_on_each_backend(backend, keywords, tmp_path):
    """Each step accumulates two batches with unequal numbers of labels."""
    ours = against_stock("SFT", lambda: decoder().to(backend.device), tmp_path, None, keywords)
    assert any(logged(ours, "mean_token_accuracy")) or keywords
    backend.assert_ran("models/activation", "xentropy/scores", "xentropy/backward")


@pytest.mark.parametrize(
    "arguments",
    [
        {"loss_type": "dft", **EVALUATES},
        {"completion_only_loss": False, "activation_checkpointing": False},
        {"packing": True, "packing_strategy": "bfd"},
        {"packing": True, "packing_strategy": "bfd_split", "max_length": 10},
        {"packing": True, "packing_strategy": "wrapped", "max_length": 10},
        {"packing": True, "padding_free": True},
        {"padding_free": True, "max_length": None},
        {"activation_checkpointing_kwargs": {"use_reentrant": True}},
        {"activation_checkpointing_kwargs": {"selective": True}},
    ],
    ids=lambda arguments: "-".join(f"{key}={value}" for key, value in arguments.items()),
)
def test_each_option(arguments, tmp_path):
    against_stock("SFT", decoder, tmp_path, **arguments)


@pytest.mark.parametrize("family", ["mistral", "qwen2", "qwen3", "gemma3_text", "gpt2", "phi"])
def test_each_family_on_packed_texts(family, tmp_path):
    """halfstep has no fused layers for Phi, whose head has a bias."""
    options = {"packing": True, "pad_to_multiple_of": 8, "fused": family != "phi"}
    against_stock("SFT", lambda: decoder(family), tmp_path, TEXTS, **options)


def test_a_mixture_of_experts_has_its_auxiliary_loss(tmp_path):
    """The routers' logits come only from transformers' own layers."""
    options = {"router_aux_loss_coef": 0.5, "fused": False}
    ours = against_stock("SFT", lambda: decoder("qwen3_moe"), tmp_path, **options)
    assert all(logged(ours, "aux_loss"))


@pytest.mark.parametrize(
    ("dtype", "level", "keywords"),
    [
        (bfloat16, None, {}),
        (float16, None, ADAPTERS),
        (float16, "O2", {}),
        (bfloat16, "O2", ADAPTERS),
    ],
)
def test_in_16_bits(backend, dtype, level, keywords, tmp_path):
    def make():
        return decoder().to(backend.device)

    against_stock("SFT", make, tmp_path, None, keywords, dtype, {"opt_level": level})


def test_a_model_by_name_with_trls_defaults(tmp_path):
    name = saved(tmp_path / "model")
    ours = against_stock("SFT", lambda: name, tmp_path, TEXTS, ADAPTERS, bfloat16)
    assert stock.SFTConfig(str(tmp_path), use_cpu=True).bf16
    assert ours.model.is_activation_checkpointing
    assert {param.dtype for param in ours.model.parameters()} == {float32}


def test_a_16_bit_base_keeps_its_dtype(tmp_path):
    ours = build(halfstep, "SFT", decoder().bfloat16(), tmp_path, None, ADAPTERS, bf16=True)
    ours.train()
    kinds = {(param.requires_grad, param.dtype) for param in ours.model.parameters()}
    assert kinds == {(True, float32), (False, bfloat16)}


@pytest.mark.parametrize(
    "config",
    [
        lora(modules_to_save=["lm_head"]),
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    ],
    ids=["a trained head", "prompt tuning"],
)
def test_other_adapters(config, tmp_path):
    against_stock("SFT", decoder, tmp_path, None, {"peft_config": config})


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_losses_and_metrics_that_read_the_logits(tmp_path):
    keywords = {"compute_metrics": lambda p: {"logit": float(p.predictions[:, 0].mean())}}
    options = {"label_smoothing_factor": 0.1, **EVALUATES}
    ours = against_stock("SFT", decoder, tmp_path, None, keywords, **options)
    assert logged(ours, "eval_logit")


def test_a_subclass_may_weigh_tokens_and_reward_entropy(tmp_path):
    trained = []
    for library in (stock, halfstep):

        class Own(library.SFTTrainer):
            def compute_loss(self, model, inputs, **_):
                output = model(**inputs, fused_lm_head=True)
                return output.loss + output.log_probs.square().mean() - output.entropy.mean()

        trainer = build(type("", (), {"SFTTrainer": Own}), "SFT", decoder(), tmp_path)
        trainer.train()
        trained.append(weights(trainer.model))
    assert_moved_alike(trained[1], trained[0], weights(decoder()), float32)


def test_a_batch_with_no_labels(tmp_path):
    ids = [[2, 3, 4], [5, 6], [7, 8, 9, 2], [3, 3]]
    data = {"input_ids": ids, "labels": [[-100] * 3, [-100] * 2, *ids[2:]]}
    against_stock("SFT", decoder, tmp_path, data, per_device_train_batch_size=1)


@pytest.mark.parametrize(
    ("loss_type", "keywords", "count"), [("nll", {}, 3), ("dft", {}, 3), ("nll", ADAPTERS, 2)]
)
def test_the_head_multiplies_only_labelled_rows_and_in_chunks(
    loss_type, keywords, count, tmp_path, monkeypatch
):
    words, chunk = 1000, 8
    monkeypatch.setattr(token_scores, "_chunk_rows", lambda *_: chunk)
    options = {"max_steps": 1, "gradient_accumulation_steps": 1, "per_device_train_batch_size": 12}
    model = decoder(vocab_size=words)
    ours = build(halfstep, "SFT", model, tmp_path, None, keywords, loss_type=loss_type, **options)
    with Products(words) as products:
        ours.train()
    labels = sum(len(text.split()) + 1 for text in COMPLETIONS["completion"])
    sizes = [a.shape[0] * a.shape[1] * b.shape[1] for a, b, _ in products.seen]
    assert sum(sizes) == count * labels * WIDTH * words and max(sizes) == chunk * WIDTH * words


def test_small_gradients_survive_in_fp16(backend, tmp_path):
    """This loss's gradients are far below fp16's range, until the loss scale lifts them."""

    class Faint(halfstep.SFTTrainer):
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs) * 2.0**-24

    faint = type("", (), {"SFTTrainer": Faint})
    options = {"max_steps": 1, "max_grad_norm": 1e9}
    model, keywords = decoder().to(backend.device), {"loss_scale": 2.0**30}
    ours = build(faint, "SFT", model, tmp_path, None, keywords, fp16=True, **options)
    ours.train()
    theirs = build(stock, "SFT", decoder().to(backend.device), tmp_path, **options)
    theirs.train()
    (actual,), (expected,) = logged(ours, "grad_norm"), logged(theirs, "grad_norm")
    assert actual * 2.0**24 == pytest.approx(expected, rel=4 * torch.finfo(float16).eps)


@pytest.mark.parametrize("backend", ON_CUDA_DEVICE, indirect=True)
def test_activations_that_trl_offloads(backend, tmp_path):
    against_stock("SFT", lambda: decoder().to(backend.device), tmp_path, activation_offloading=True)


@pytest.mark.parametrize("task", ["SFT", "DPO"])
def test_no_product_of_the_layers_has_a_row_of_padding(task, tmp_path):
    """Each row is padded to more tokens than a whole batch has, as TRL does on an H100."""
    options = {"max_steps": 1, "gradient_accumulation_steps": 1, "pad_to_multiple_of": 128}
    ours = build(halfstep, task, decoder(intermediate_size=1000), tmp_path, **options)
    with Products(1000) as products:
        ours.train()
    rows = {size for each in products.seen for size in each[0].shape if size < 1000} - {WIDTH}
    assert rows and max(rows) <= logged(ours, "num_tokens")[0] < 128

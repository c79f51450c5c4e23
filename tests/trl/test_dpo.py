"""DPOTrainer beside the stock one, and its reference's agreement with the policy."""

import math

import peft
import pytest
import torch
from datasets import Dataset
from torch import bfloat16, float16, float32

from halfstep.integrations import trl as halfstep
from tests.integrations.compare import weights
from tests.integrations.trainer_runs import logged
from tests.trl.runs import (
    NO_SKIPS,
    PREFERENCES,
    ROWS,
    against_stock,
    build,
    decoder,
    in_dtype,
    lora,
    on_fused_layers,
    saved,
    tokenizer,
)

LOSSES = [
    "sigmoid", "hinge", "ipo", "exo_pair", "nca_pair", "robust", "bco_pair", "sppo_hard", "aot",
    "aot_unpaired", "apo_zero", "apo_down", "discopop", "sft", "sigmoid_norm", "udpo",
]  # fmt: skip
REFERENCES = {
    "a model": ({}, {}),
    "no adapters": ({"peft_config": lora()}, {}),
    "precomputed": ({}, {"precompute_ref_log_probs": True}),
    "precomputed with no adapters": ({"peft_config": lora()}, {"precompute_ref_log_probs": True}),
}
# A row's rounding may depend on the others in its batch, so this keeps the batches as precomputed.
ONE_STEP = {
    "max_steps": 1,
    "gradient_accumulation_steps": 1,
    "train_sampling_strategy": "sequential",
}


def assert_starts_even(trainer, fused=True):
    with on_fused_layers(fused):
        trainer.train()
    for key in ("rewards/chosen", "rewards/rejected", "rewards/margins"):
        assert logged(trainer, key) == [0], key
    assert logged(trainer, "loss") == [pytest.approx(math.log(2), abs=1e-6)]
    assert logged(trainer, "grad_norm")[0] > 0


@pytest.mark.parametrize("reference", REFERENCES)
@pytest.mark.parametrize(
    ("dtype", "level"),
    [(float32, "O0"), (bfloat16, "O1"), (float16, "O1"), (bfloat16, "O2"), (float16, "O3")],
)
def test_policy_and_reference_start_equal(reference, dtype, level, tmp_path):
    keywords, arguments = REFERENCES[reference]
    keywords = keywords | {"opt_level": level} | (NO_SKIPS if dtype is float16 else {})
    arguments = arguments | ONE_STEP | in_dtype(dtype)
    assert_starts_even(build(halfstep, "DPO", decoder(), tmp_path, None, keywords, **arguments))


@pytest.mark.parametrize("reference", list(REFERENCES)[:3])
def test_they_start_equal_on_each_backend(backend, reference, tmp_path):
    keywords, arguments = REFERENCES[reference]
    model, arguments = decoder().to(backend.device), arguments | ONE_STEP | {"bf16": True}
    assert_starts_even(build(halfstep, "DPO", model, tmp_path, None, keywords, **arguments))
    backend.assert_ran("xentropy/scores", "xentropy/backward")


@pytest.mark.parametrize(
    ("make", "keywords", "arguments"),
    [
        pytest.param(decoder, {}, {"activation_checkpointing": False}, id="no checkpointing"),
        pytest.param(decoder, {"fuse": False}, {}, id="unfused"),
        pytest.param(decoder, {"compact": True}, {}, id="compact"),
        pytest.param(decoder, {"keep_fp32": "model.layers.0.mlp"}, {}, id="keep_fp32"),
        pytest.param(lambda: decoder("gpt2"), {}, {}, id="gpt2"),
        pytest.param(lambda: decoder().bfloat16(), {}, {"bf16": False}, id="in bf16"),
        pytest.param(
            lambda: decoder().bfloat16(),
            {},
            {"bf16": False, "precompute_ref_log_probs": True},
            id="precomputed in bf16",
        ),
        pytest.param(
            lambda: decoder().bfloat16(),
            {"opt_level": "O1", "ref_model": decoder().bfloat16().requires_grad_(False)},
            {},
            id="widened, beside a frozen reference",
        ),
        pytest.param(
            lambda: decoder().bfloat16(),
            {"peft_config": lora(), "ref_model": decoder().bfloat16()},
            {},
            id="adapters on a bf16 base, beside a reference",
        ),
        pytest.param(
            lambda: peft.get_peft_model(decoder(), lora(init_lora_weights=False)),
            {},
            {},
            id="trained adapters",
        ),
    ],
)
def test_they_start_equal_in_other_setups(make, keywords, arguments, tmp_path):
    arguments = ONE_STEP | {"bf16": True} | arguments
    trainer = build(halfstep, "DPO", make(), tmp_path, None, keywords, **arguments)
    assert_starts_even(trainer, fused=not keywords.keys() & {"fuse", "keep_fp32"})


@pytest.mark.parametrize("reference", REFERENCES)
def test_a_mixture_of_experts_starts_equal(reference, tmp_path):
    """TRL asks only the policy for its routers' logits, which take transformers' layers."""
    keywords, arguments = REFERENCES[reference]
    keywords = keywords and {"peft_config": lora(target_modules=["q_proj"])}
    arguments = arguments | ONE_STEP | {"bf16": True}
    trainer = build(halfstep, "DPO", decoder("qwen3_moe"), tmp_path, None, keywords, **arguments)
    trainer.train()
    assert logged(trainer, "aux_loss")[0] > 0
    assert logged(trainer, "rewards/chosen") == logged(trainer, "rewards/rejected") == [0]


def test_the_reference_runs_the_layers_that_the_policy_must(tmp_path):
    keywords = {"peft_config": peft.IA3Config(), "ref_model": decoder()}
    trainer = build(halfstep, "DPO", decoder(), tmp_path, None, keywords, bf16=True, **ONE_STEP)
    assert_starts_even(trainer, fused=False)


@pytest.mark.parametrize(
    "keywords",
    [
        pytest.param({}, id="a reference"),
        pytest.param({"peft_config": lora(modules_to_save=["embed_tokens"])}, id="an original"),
    ],
)
def test_what_o1_widens_beside_the_policy_gets_its_dtype_back(keywords, tmp_path):
    keywords, arguments = keywords | {"opt_level": "O1"}, ONE_STEP | {"bf16": True}
    trainer = build(halfstep, "DPO", decoder().bfloat16(), tmp_path, None, keywords, **arguments)
    assert_starts_even(trainer)
    frozen = trainer.ref_model or trainer.model.get_input_embeddings().original_module
    assert {param.dtype for param in frozen.parameters()} == {bfloat16}


def test_a_reference_that_trl_loads_by_name(tmp_path):
    name = saved(tmp_path / "model")
    assert_starts_even(build(halfstep, "DPO", name, tmp_path, bf16=True, **ONE_STEP))


@pytest.mark.parametrize("reference", ["a model", "precomputed"])
def test_evaluation_before_training_leaves_the_models_as_they_came(reference, tmp_path):
    arguments = REFERENCES[reference][1] | {"bf16": True}
    trainer = build(halfstep, "DPO", decoder(), tmp_path, None, {"opt_level": "O2"}, **arguments)
    metrics = trainer.evaluate(Dataset.from_dict(PREFERENCES))
    assert metrics["eval_loss"] == pytest.approx(math.log(2), abs=1e-6)
    for model in filter(None, (trainer.model, trainer.ref_model)):
        torch.testing.assert_close(weights(model), weights(decoder()), rtol=0, atol=0)
        assert all(param.requires_grad for param in model.parameters())


def test_values_that_were_cached_in_another_precision_are_not_used(tmp_path):
    Dataset.from_dict(PREFERENCES).save_to_disk(tmp_path / "data")

    def precomputed(dtype):
        args = build(halfstep, "DPO", decoder(), tmp_path, **in_dtype(dtype)).args
        args.precompute_ref_log_probs = True
        data = Dataset.load_from_disk(tmp_path / "data")
        options = {"train_dataset": data, "processing_class": tokenizer()}
        values = halfstep.DPOTrainer(decoder(), None, args, **options).train_dataset
        return list(values["ref_chosen_logps"]), values.cache_files[-1]

    first, other, again = map(precomputed, (float32, bfloat16, float32))
    assert first == again and len(first[0]) == ROWS and first[0] != other[0]


@pytest.mark.parametrize("reference", REFERENCES)
def test_it_follows_the_stock_trainer(reference, tmp_path):
    keywords, arguments = REFERENCES[reference]
    evaluates = {"eval_strategy": "steps", "eval_steps": 2}
    against_stock("DPO", decoder, tmp_path, None, keywords, **arguments, **evaluates)


def test_on_each_backend(backend, tmp_path):
    options = {"use_weighting": True, "ld_alpha": 0.5}
    against_stock("DPO", lambda: decoder().to(backend.device), tmp_path, **options)


@pytest.mark.parametrize("losses", [LOSSES[start::4] for start in range(4)], ids="+".join)
def test_each_loss_type(losses, tmp_path):
    """Beside another reference, so that no loss starts at a tie or at a kink."""
    options = {"loss_type": losses, "label_smoothing": 0.1}
    options["loss_weights"] = [0.05 if each in ("ipo", "sppo_hard") else 1.0 for each in losses]
    against_stock("DPO", decoder, tmp_path, None, {"ref_model": decoder(seed=1)}, **options)


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_reference_that_follows_the_policy_is_averaged_in_fp32(level, tmp_path):
    options = {"sync_ref_model": True, "ref_model_sync_steps": 1, "ref_model_mixup_alpha": 0.25}
    options |= {"max_steps": 1, "bf16": True}
    trainer = build(halfstep, "DPO", decoder(), tmp_path, None, {"opt_level": level}, **options)
    trainer.train()
    start, trained = weights(decoder()), weights(trainer.model)
    expected = {key: start[key].lerp(trained[key], 0.25) for key in start}
    torch.testing.assert_close(weights(trainer.ref_model), expected, rtol=1e-6, atol=1e-7)

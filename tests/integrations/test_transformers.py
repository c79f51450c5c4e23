"""Our Trainer against transformers' own in fp32. tools/clients.py runs this on 4.57 too."""

import copy
import functools
import inspect
import math
import os

import pytest
import torch
from torch import bfloat16, float16, float32

from halfstep.amp import DivergenceError, LossScaler
from halfstep.models import fuse, report
from halfstep.optimizers import FusedAdam
from tests.integrations.compare import assert_moved_alike, weights
from tests.integrations.trainer_runs import (
    DATA,
    STEPS,
    TEXT,
    bert,
    build,
    llama,
    logged,
    t5,
    train,
    transformers,
    with_lora,
)
from tests.optimizers.reference import assert_identical
from tests.support.ranks import run_ranks

from halfstep.integrations.transformers import Seq2SeqTrainer, Trainer, TrainerMixin  # isort: skip

STOCK = transformers.Trainer
NO_SKIPS = {"loss_scale": 256.0}
O2 = {"opt_level": "O2"}


@pytest.fixture(params=[{}, O2], ids=["default", "O2"])
def level(request):
    """The keywords that choose it."""
    return request.param


class Watch(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, model, optimizer, **kwargs):
        self.dtypes = {param.dtype for param in model.parameters()}
        self.optimizer = type(optimizer.optimizer)


def against_stock(make, folder, device, dtype, keywords=(), kinds=(Trainer, STOCK), **arguments):
    """Train both, and compare. Returns our trainer, the stock one, and what a callback saw."""
    stock = train(make(), folder / "stock", device, kinds[1], **arguments)
    flags, watch = {"fp16": dtype == float16, "bf16": dtype == bfloat16}, Watch()
    keywords = {**NO_SKIPS, "callbacks": [watch], **dict(keywords)}
    ours = train(make(), folder / "ours", device, kinds[0], keywords, **arguments | flags)
    assert_moved_alike(weights(ours.model), weights(stock.model), weights(make()), dtype)
    assert logged(ours, "learning_rate") == logged(stock, "learning_rate")
    close = max(8 * torch.finfo(dtype).eps, 2e-4)  # 4.57 rounds what it logs
    for key in ("loss", "grad_norm", "eval_loss"):
        if logged(stock, key):
            assert logged(ours, key) == pytest.approx(logged(stock, key), rel=close)
    return ours, stock, watch


@pytest.mark.parametrize("dtype", [float16, bfloat16, float32])
def test_one_import_gives_the_stock_run_with_fp32_weights_and_fused_adam(backend, dtype, tmp_path):
    evaluates = {"eval_strategy": "steps", "eval_steps": 3}
    ours, _, watch = against_stock(bert, tmp_path, backend.device, dtype, **evaluates)
    assert (watch.dtypes, watch.optimizer) == ({float32}, FusedAdam)
    assert logged(ours, "loss_scale") == [256] * STEPS
    assert type(ours.model) is type(fuse(bert()))
    backend.assert_ran("amp/scaled_norms", "optimizers/adam")


@pytest.mark.parametrize("dtype", [float16, bfloat16])
def test_o2_gives_the_stock_run_with_16_bit_weights(backend, dtype, tmp_path):
    evaluates = {"eval_strategy": "steps", "eval_steps": 3}
    *_, watch = against_stock(bert, tmp_path, backend.device, dtype, O2, **evaluates)
    assert (watch.dtypes, watch.optimizer) == ({dtype}, FusedAdam)
    backend.assert_ran("amp/scaled_norms", "optimizers/adam")


def test_weights_that_train_and_arrive_in_16_bits_choose_o2_for_each_call_of_train(tmp_path):
    trainer = build(bert().bfloat16(), tmp_path, "cpu", Trainer, {"callbacks": [watch := Watch()]})
    for _ in range(2):
        trainer.train()
        assert (watch.dtypes, trainer.model.dtype) == ({bfloat16}, float32)


CHOICES = {
    "keep_fp32": ({"keep_fp32": ["classifier"]}, {}),
    "sgd": ({}, {"optim": "sgd"}),
    "no clipping": ({}, {"max_grad_norm": 0}),
    "checkpointing": ({}, {"gradient_checkpointing": True}),
    "label smoothing": ({}, {"label_smoothing_factor": 0.2}),
}


@pytest.mark.extended
@pytest.mark.parametrize("choice", CHOICES)
def test_other_choices_follow_the_stock_run(backend, level, choice, tmp_path):
    keywords, arguments = CHOICES[choice]
    *_, watch = against_stock(
        bert, tmp_path, backend.device, float16, level | keywords, **arguments
    )
    assert watch.dtypes == {float16 if level else float32, *[float32] * bool(keywords)}


@pytest.mark.extended
@pytest.mark.parametrize("dtype", [float16, bfloat16])
def test_compact_follows_the_stock_run_and_resumes_exactly(backend, dtype, tmp_path):
    def make():
        return bert(intermediate_size=256)

    keywords, saves = {**NO_SKIPS, "compact": True}, {"save_strategy": "steps", "save_steps": 3}
    ours, _, watch = against_stock(make, tmp_path, backend.device, dtype, keywords, **saves)
    assert watch.dtypes == {dtype}
    backend.assert_ran("optimizers/compact_adam")
    middle = tmp_path / "ours/checkpoint-3"
    states = torch.load(middle / "optimizer.pt")["state"].values()
    assert [len(state) for state in states if "moments" in state] == [3, 3]
    flags = {"fp16": dtype == float16, "bf16": dtype == bfloat16}
    resumed = train(make(), tmp_path, backend.device, Trainer, keywords, **flags, resume=middle)
    assert_identical(weights(resumed.model), weights(ours.model))
    full = train(make(), tmp_path, backend.device, Trainer, NO_SKIPS, **flags, resume=middle)
    assert_moved_alike(weights(full.model), weights(ours.model), weights(make()), dtype)


def test_compact_never_makes_full_state_and_needs_fused_adam(tmp_path):
    trainer = build(bert(intermediate_size=256), tmp_path, "cpu", keywords={"compact": True})
    trainer.create_optimizer()
    assert trainer.optimizer.compact
    with pytest.raises(ValueError, match=r"compact=True needs .*FusedAdam, not SGD"):
        train(bert(), tmp_path, "cpu", keywords={"compact": True}, optim="sgd")


@pytest.mark.extended
def test_lora_trains_and_leaves_the_base_exactly_as_it_was(backend, level, tmp_path):
    def make():
        return with_lora(llama())

    arguments = {"data": TEXT, "gradient_checkpointing": True, "save_strategy": "steps"}
    arguments["gradient_checkpointing_kwargs"] = {"use_reentrant": False}
    ours, _, watch = against_stock(
        make, tmp_path, backend.device, float16, level, **arguments, save_steps=3
    )
    assert watch.dtypes == {float16 if level else float32}
    frozen = {key: value for key, value in weights(make()).items() if "lora" not in key}
    assert_identical({key: weights(ours.model)[key] for key in frozen}, frozen)

    keywords, middle = NO_SKIPS | level, tmp_path / "ours/checkpoint-3"
    resumed = train(
        make(), tmp_path, backend.device, Trainer, keywords, **arguments, fp16=True, resume=middle
    )
    assert_identical(weights(resumed.model), weights(ours.model))


def test_a_16_bit_base_model_stays_so(level, tmp_path):
    model = with_lora(llama().bfloat16())
    before = weights(model)
    after = weights(train(model, tmp_path, "cpu", Trainer, level, TEXT).model)
    for key, value in before.items():
        assert after[key].dtype == value.dtype == (float32 if "lora" in key else bfloat16)
        assert torch.equal(after[key], value) != ("lora" in key)


@pytest.mark.parametrize("adapts", [False, True])
def test_a_16_bit_base_with_a_trained_head_stays_so_and_resumes(adapts, tmp_path):
    def run(**options):
        model = bert().bfloat16()
        model.bert.requires_grad_(False)
        model = with_lora(model, task_type="SEQ_CLS") if adapts else model
        train(model, tmp_path, "cpu", save_strategy="steps", save_steps=3, **options)
        (file,) = (tmp_path / f"checkpoint-{STEPS}").glob("*.safetensors")
        return weights(model), copy.deepcopy(
            pytest.importorskip("safetensors.torch").load_file(file)
        )

    left, saved = whole = run()
    assert {value.dtype for key, value in left.items() if "lora" not in key} == {bfloat16}
    (head,) = (value for key, value in saved.items() if key.endswith("classifier.weight"))
    assert head.ne(head.bfloat16()).any()
    assert_identical(run(resume=tmp_path / "checkpoint-3"), whole)


AFTER_BACKWARD = {
    "unscale": lambda accelerator, model: accelerator.unscale_gradients(),
    "value": lambda accelerator, model: accelerator.clip_grad_value_(model.parameters(), 0.01),
    "norm": lambda accelerator, model: accelerator.clip_grad_norm_(model.parameters(), 0.05),
    "head": lambda accelerator, model: accelerator.clip_grad_norm_(model.classifier.weight, 0.01),
}


@pytest.mark.parametrize("name", AFTER_BACKWARD)
@pytest.mark.parametrize("optim", ["adamw_torch", "sgd"])
def test_a_subclass_may_clip_by_itself(level, name, optim, tmp_path):
    class Clipping(STOCK):
        def training_step(self, model, *args):
            loss = super().training_step(model, *args)
            if name == "head" and type(self) is Clipping:  # Accelerate takes no single tensor
                torch.nn.utils.clip_grad_norm_(model.classifier.weight, 0.01)
            else:
                AFTER_BACKWARD[name](self.accelerator, model)
            return loss

    kinds = type("Ours", (TrainerMixin, Clipping), {}), Clipping
    against_stock(
        bert, tmp_path, "cpu", float16, level, kinds, optim=optim, gradient_accumulation_steps=1
    )


def test_a_subclass_that_goes_around_the_trainer_is_told_the_cure(tmp_path):
    class OwnBackward(Trainer):
        def training_step(self, model, inputs, *args):
            (loss := model(**inputs).loss).backward()
            return loss.detach()

    class OwnHead(Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            return model.classifier(torch.ones(16)).sum()

    for kind, cure in ((OwnBackward, r"self\.accelerator\.backward"), (OwnHead, "O1")):
        with pytest.raises(RuntimeError, match=cure):
            train(bert(), tmp_path, "cpu", kind, O2, fp16=True)


def test_a_callback_can_have_the_exact_weights(level, tmp_path):
    class Snapshot(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            with trainer.fp32_model():
                self.weights = weights(model)

    snapshot = Snapshot()
    trainer = build(bert(), tmp_path, "cpu", Trainer, {"callbacks": [snapshot], **level}, fp16=True)
    trainer.train()
    assert_identical(snapshot.weights, weights(trainer.model))


@pytest.mark.extended
def test_seq2seq_trains_and_generates(backend, level, tmp_path):
    class Mixed(TrainerMixin, transformers.Seq2SeqTrainer):
        pass

    arguments = {"data": TEXT, "predict_with_generate": True, "generation_max_length": 4}
    kinds = Mixed, transformers.Seq2SeqTrainer
    ours, stock, watch = against_stock(
        t5, tmp_path, backend.device, float16, level, kinds, **arguments
    )
    assert watch.dtypes == {float16 if level else float32, float32}  # T5 asks for some in fp32
    assert (ours.predict(TEXT[:4]).predictions == stock.predict(TEXT[:4]).predictions).all()
    assert Seq2SeqTrainer.__mro__[1:] == Mixed.__mro__[1:]


@pytest.mark.parametrize(
    ("given", "optim"), [(float32, "adamw_torch"), (float32, "adagrad"), (bfloat16, "adamw_torch")]
)
def test_resuming_is_exact_and_skips_are_logged(backend, level, given, optim, tmp_path):
    def run(folder, seed, resume=None):
        keywords = {"loss_scale": LossScaler(2.0**20, growth_interval=3, backoff_factor=2**-10)}
        keywords |= level
        arguments = {"fp16": True, "optim": optim, "save_strategy": "steps", "save_steps": 3}
        model = bert(0.1, seed).to(given)
        return train(model, folder, backend.device, Trainer, keywords, **arguments, resume=resume)

    whole = run(tmp_path / "whole", 0)
    assert logged(whole, "loss_scale") == [1024, 1024, 1024, 2048, 2048, 2048]
    assert logged(whole, "skipped_steps") == [1] * STEPS
    assert logged(whole, "learning_rate")[:3] == [0, 0, 0.02]  # a skip costs the schedule nothing
    resumed = run(tmp_path / "resumed", 1, tmp_path / "whole/checkpoint-3")
    assert_identical(weights(resumed.model), weights(whole.model))
    for key in ("loss", "loss_scale", "skipped_steps"):
        assert logged(resumed, key) == logged(whole, key)
    saved = type(whole.model).from_pretrained(tmp_path / f"whole/checkpoint-{STEPS}", dtype="auto")
    assert_identical(weights(saved), weights(whole.model))
    assert any(value.ne(value.half()).any() for value in weights(saved).values())


@pytest.mark.parametrize("kinds", [(Trainer, STOCK), (STOCK, Trainer)])
def test_each_trainer_resumes_the_other_s_checkpoint(kinds, tmp_path):
    saves = {"save_strategy": "steps", "save_steps": 3}
    whole = train(bert(), tmp_path, "cpu", kinds[0], **saves)
    resumed = train(bert(seed=1), tmp_path, "cpu", kinds[1], resume=tmp_path / "checkpoint-3")
    assert_moved_alike(weights(resumed.model), weights(whole.model), weights(bert()), float32)


@pytest.mark.extended
@pytest.mark.parametrize("optim", ["adamw_torch", "sgd"])
@pytest.mark.parametrize("levels", [(O2, {}), ({}, O2)], ids=["from O2", "to O2"])
def test_a_checkpoint_resumes_at_the_other_level(levels, optim, tmp_path):
    first, second = NO_SKIPS | levels[0], NO_SKIPS | levels[1]
    arguments = {"fp16": True, "optim": optim, "save_strategy": "steps", "save_steps": 3}
    whole, middle = train(bert(), tmp_path, "cpu", Trainer, first, **arguments), "checkpoint-3"
    resumed = train(
        bert(seed=1), tmp_path, "cpu", Trainer, second, **arguments, resume=tmp_path / middle
    )
    start = weights(type(whole.model).from_pretrained(tmp_path / middle))
    assert_moved_alike(weights(resumed.model), weights(whole.model), start, float16)


def test_the_checkpoint_of_another_optimizer_is_refused(level, tmp_path):
    run = functools.partial(train, bert(), tmp_path, "cpu", Trainer, level, fp16=True)
    run(save_strategy="steps", save_steps=3)
    with pytest.raises(ValueError, match="SGD"):
        run(optim="sgd", resume=tmp_path / "checkpoint-3")


def test_the_best_model_is_loaded_with_every_digit(backend, level, tmp_path):
    def metrics(prediction):
        assert prediction.predictions.dtype == "float32"
        scores.append(1 if len(scores) == 1 else 0)
        return {"score": scores[-1]}

    scores, every = [], {"eval_steps": 2, "save_steps": 2, "metric_for_best_model": "score"}
    every |= {"eval_strategy": "steps", "save_strategy": "steps", "load_best_model_at_end": True}
    keywords = {**NO_SKIPS, **level, "compute_metrics": metrics}
    trainer = train(bert(), tmp_path, backend.device, Trainer, keywords, **every, fp16=True)
    best = weights(type(trainer.model).from_pretrained(tmp_path / "checkpoint-4"))
    assert_identical(weights(trainer.model), best)
    during = logged(trainer, "eval_loss")[1]
    assert trainer.evaluate()["eval_loss"] == during
    trainer.save_model(tmp_path / "final")
    assert_identical(weights(type(trainer.model).from_pretrained(tmp_path / "final")), best)


def test_callbacks_see_true_clipped_gradients(backend, level, tmp_path):
    class Norms(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
            norms.append(torch.nn.utils.get_total_norm([p.grad for p in model.parameters()]).item())

        on_optimizer_step = on_pre_optimizer_step

    norms = []
    ours, *_ = against_stock(
        bert, tmp_path, backend.device, float16, {"callbacks": [Norms()], **level}
    )
    expected = [min(norm, 0.5) for norm in logged(ours, "grad_norm") for _ in range(2)]
    assert norms == pytest.approx(expected, rel=1e-4)


def test_the_step_is_fused(backend, tmp_path, monkeypatch):
    handovers, step = [], FusedAdam.plan_step

    def plan_step(optimizer, group, handover):
        handovers.append(handover)
        return step(optimizer, group, handover)

    monkeypatch.setattr(FusedAdam, "plan_step", plan_step)
    train(bert(), tmp_path, backend.device, Trainer, NO_SKIPS | O2, fp16=True, max_steps=1)
    assert [(each.grad_scale > 256, each.gradients) for each in handovers] == [(True, {})] * 2


@pytest.mark.extended
def test_a_user_s_optimizer_and_loss_and_a_second_call_of_train(level, tmp_path):
    def loss(outputs, labels, num_items_in_batch):
        assert outputs.logits.dtype == float32
        return torch.nn.functional.cross_entropy(outputs.logits, labels)

    def twice(kind, keywords, **flags):
        model = bert()
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=0.03)
        keywords = {**keywords, "optimizers": (optimizer, None), "compute_loss_func": loss}
        trainer = train(model, tmp_path, "cpu", kind, keywords, **flags)
        trainer.train()
        return weights(model)

    stock = twice(STOCK, {})
    assert_moved_alike(twice(Trainer, NO_SKIPS | level, fp16=True), stock, weights(bert()), float16)


def test_clipping_counts_the_weights_that_the_optimizer_lacks(level, tmp_path):
    def run(kind, keywords, **flags):
        model = bert()
        optimizer = FusedAdam(model.classifier.parameters(), 0.01, eps=0.03)
        keywords = {**keywords, "optimizers": (optimizer, None)}
        return weights(train(model, tmp_path, "cpu", kind, keywords, **flags).model)

    ours = run(Trainer, NO_SKIPS | level, fp16=True)
    assert_moved_alike(ours, run(STOCK, {}), weights(bert()), float16)


def test_a_run_that_diverges_leaves_its_last_good_weights_in_fp32(level, tmp_path):
    model = bert()
    model.classifier.register_forward_hook(lambda *call: call[2] * math.nan)
    keywords = {"loss_scale": LossScaler(1.0, max_skipped_steps=2), **level}
    with pytest.raises(DivergenceError):
        train(model, tmp_path, "cpu", Trainer, keywords, fp16=True)
    assert_identical(weights(model), weights(bert()))


def test_the_signature_is_the_stock_one_with_keywords():
    ours, stock = (list(inspect.signature(kind.__init__).parameters) for kind in (Trainer, STOCK))
    assert ours[: len(stock)] == stock and "opt_level" in ours


@pytest.mark.parametrize(
    ("argument", "value", "named"),
    [
        ("deepspeed", {"zero_optimization": {"stage": 2}}, "DeepSpeed"),
        ("fsdp", ["full_shard"], "FSDP"),
        ("optim", "lomo", "lomo"),
        ("optim", "galore_adamw_layerwise", "layerwise"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(argument, value, named, tmp_path):
    args = build(bert(), tmp_path, "cpu").args
    setattr(args, argument, value)  # the constructor would ask for packages that are not here
    with pytest.raises(ValueError, match=f"does not support .*{named}"):
        Trainer(bert(), args)


def test_a_bad_keyword_is_refused_at_once(tmp_path):
    with pytest.raises(ValueError, match="opt_level"):
        build(bert(), tmp_path, "cpu", Trainer, {"opt_level": "02"})


def follow_and_resume(folder, level):
    saves = {"save_strategy": "steps", "save_steps": 3, "ddp_backend": "gloo"}
    ours, _, _ = against_stock(bert, folder, "cpu", float16, level, **saves)
    torch.distributed.barrier()
    middle, keywords = folder / "ours/checkpoint-3", NO_SKIPS | level
    resumed = train(
        bert(seed=1), folder, "cpu", Trainer, keywords, DATA, **saves, fp16=True, resume=middle
    )
    assert_identical(weights(resumed.model), weights(ours.model))
    assert ours.args.world_size == 2
    ours.train()  # it needs a new DDP
    return weights(ours.model)


def evaluate_and_train(folder, level):
    results, arguments = [], {"fp16": True, "ddp_backend": "gloo"}
    for evaluates in (True, False):
        trainer = build(bert(), folder, "cpu", Trainer, NO_SKIPS | level, **arguments)
        if evaluates:
            trainer.evaluate()
        trainer.train()
        results.append(weights(trainer.model))
    assert_identical(*results)
    return results


def on_a_rank(backend, folder):
    rank = str(torch.distributed.get_rank())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    runs, levels = (follow_and_resume, evaluate_and_train), {"default": {}, "O2": O2}
    return [run(folder / name, level) for run in runs for name, level in levels.items()]


@pytest.mark.extended
def test_ddp_follows_the_stock_run_resumes_and_may_evaluate_first(tmp_path):
    assert_identical(*run_ranks(2, "torch", on_a_rank, tmp_path))


@pytest.mark.parametrize("fuses", [True, False])
def test_the_model_is_fused_unless_that_is_turned_off(backend, level, tmp_path, fuses):
    masks = (torch.arange(6) <= index % 6 for index in range(len(DATA)))
    data = [row | {"attention_mask": mask.long()} for row, mask in zip(DATA, masks, strict=True)]
    keywords = NO_SKIPS | level | ({} if fuses else {"fuse": False})
    ours, _, _ = against_stock(bert, tmp_path, backend.device, float16, keywords, data=data)
    assert ("bert" in report(ours.model).fused) == fuses
    backend.assert_ran(*["models/take_rows"] * fuses)


def test_a_loss_that_is_not_the_models_own_may_read_padding(backend, tmp_path):
    def tagger():
        return transformers.BertForTokenClassification(bert().config)

    masks = (torch.arange(6) <= index % 6 for index in range(len(TEXT)))
    data = [
        {"input_ids": row["input_ids"], "attention_mask": mask.long(), "labels": row["labels"] % 3}
        for row, mask in zip(TEXT, masks, strict=True)
    ]
    arguments = {"label_smoothing_factor": 0.1, "eval_on_start": True}
    ours, _, _ = against_stock(tagger, tmp_path, backend.device, float32, data=data, **arguments)
    assert "bert" in report(ours.model).fused

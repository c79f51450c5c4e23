"""What a release saves, and how a later one continues from it. Only public names are used.

Recorded results depend on these, so add a case rather than change one.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from unittest import mock

import torch
from torch.export.passes import move_to_device_pass

import apex.contrib.optimizers
from apex.contrib.layer_norm import FastLayerNorm
from apex.contrib.multihead_attn import EncdecMultiheadAttn, SelfMultiheadAttn
from apex.mlp import MLP
from halfstep.optimizers import FusedAdam, FusedLAMB, FusedSGD
from halfstep.xentropy import FusedCrossEntropyLoss
from tests.compatibility import compact, fused_models, loops, models, trainers
from tests.compatibility.loops import AFTER, BEFORE
from tests.compatibility.models import WIDTH, at_level, randomized

# Kernels go by their package, since their own names are not public.
ADAM, UNSCALE, NORM, XENTROPY = "optimizers", "amp", "normalization", "xentropy"


@dataclasses.dataclass
class Case:
    make: Callable  # returns what is saved
    resume: Callable  # from that and a device to tensors, by name
    kernels: tuple[str, ...] = ()
    computes_in: torch.dtype | None = None  # for results that are not just rounded once
    layers: int = 4  # how many times such a result may have been rounded


def state_dicts(loop, kernels, before=BEFORE):
    def make():
        parts = loop.start()
        loop.train(parts, before)
        if "mp" in parts:
            del parts["optimizer"]
        return {name: part.state_dict() for name, part in parts.items()}

    def resume(saved, device):
        parts = loop.start(device, lr=0.5)
        for name, state in saved.items():
            parts[name].load_state_dict(state)
        return loop.train(parts, AFTER)

    return Case(make, resume, kernels)


def whole(loop, kernels, *, idles=False):
    def make():
        parts = loop.start()
        loop.train(parts, BEFORE)
        return parts

    def resume(parts, device):
        if idles:  # a step with no backward looks for the scale of one that shares its scaler
            parts["mp"].step()
        results = loop.train(parts, AFTER)
        for part in [parts["mp"]] if "mp" in parts else parts.values():
            part.load_state_dict(part.state_dict())  # it reads attributes that steps do not
        if "mp" in parts and loop.has_masters:
            results["exported"] = parts["mp"].fp32_state_dict()["weight"]
        return results | {f"reloaded_{key}": value for key, value in loop.train(parts, ()).items()}

    return Case(make, resume, kernels)


def within_a_step(loop, kernels, *, unscaled):
    """torch pickles no gradients, so they are saved beside the objects."""

    def make():
        parts = whole(loop, kernels).make()
        mp, tensors = parts["mp"], list(parts["model"].parameters())
        mp.backward(loops.loss_of(parts["model"], AFTER[0]))
        if unscaled:
            mp.unscale_()
            tensors += mp.master_params()
            tensors[-1].grad.neg_()  # unscaling a second time would undo this
        return parts, [(tensor, tensor.grad) for tensor in tensors]

    def resume(saved, device):
        parts, gradients = saved
        for tensor, grad in gradients:
            tensor.grad = grad
        return loop.train(parts, AFTER)

    return Case(make, resume, kernels)


def without_its_gradients(loop, kernels):
    """What torch.save alone keeps between backward and the step. That batch is run again."""
    make = within_a_step(loop, kernels, unscaled=False).make
    return Case(lambda: make()[0], lambda parts, device: loop.train(parts, AFTER), kernels)


def fused_model(name, level, before, **options):
    def make():
        parts = fused_models.start(name, level, **options)
        fused_models.train(parts, before)
        return parts

    def resume(parts, device):
        return fused_models.continued(parts, AFTER, options.get("keep_padding", False))

    kernels = (XENTROPY if name in DECODERS else "models", NORM, ADAM)
    return Case(make, resume, kernels, torch.float16 if level else torch.float32, layers=16)


def compact_run(level, dtype, *, pickled):
    def make():
        parts = compact.start(level, dtype)
        compact.train(parts, BEFORE)
        return parts if pickled else {name: part.state_dict() for name, part in parts.items()}

    def resume(saved, device):
        parts = saved if pickled else compact.start(level, dtype, device, lr=0.5)
        for name, state in () if pickled else saved.items():
            parts[name].load_state_dict(state)
        return compact.continued(parts, AFTER)

    return Case(make, resume, (UNSCALE, ADAM), torch.float16, layers=16)


def checkpoint(train, computes_in=None):
    make, resume = partial(trainers.written_by, train), partial(trainers.resumed_by, train)
    return Case(make, lambda saved, device: resume(saved), (), computes_in, layers=16)


def model(make, kernels, call=models.with_input, wrap=None):
    return Case(
        lambda: wrap(randomized(make())) if wrap else randomized(make()),
        lambda saved, device: models.run(saved, call, device),
        kernels,
        torch.float16 if wrap else torch.float32,
    )


def export():
    """A program that holds the registered ops, as those that the first release exported do."""
    inputs = models.values(2, WIDTH), torch.tensor([0, 1])
    with mock.patch("torch.compiler.is_exporting", lambda: False):
        program = torch.export.export(randomized(models.ThreeOps()), inputs)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds paths
    return program


def run_exported(program, device):
    return models.run(move_to_device_pass(program, device).module(), models.with_target, device)


adam = partial(FusedAdam, betas=(0.8, 0.9), weight_decay=0.1)
adamw = partial(torch.optim.AdamW, betas=(0.8, 0.9), weight_decay=0.1)
sgd = partial(torch.optim.SGD, momentum=0.9)
apex_adam = partial(apex.optimizers.FusedAdam, betas=(0.8, 0.9), weight_decay=0.1)
adam_2019 = partial(apex.contrib.optimizers.FusedAdam, eps_inside_sqrt=True, max_grad_norm=2.0)
lamb = partial(FusedLAMB, betas=(0.8, 0.9), adam_w_mode=False, max_grad_norm=0.5)
fused_sgd = partial(FusedSGD, momentum=0.9, nesterov=True, weight_decay=0.1)
adagrad = partial(apex.optimizers.FusedAdagrad, weight_decay=0.1, adagrad_w_mode=True)
novograd = partial(apex.optimizers.FusedNovoGrad, weight_decay=0.1, reg_inside_moment=True)

UNDER_MIXED_PRECISION = {
    "adam": (adam, (UNSCALE, ADAM)),
    "adamw": (adamw, (UNSCALE,)),
    "sgd": (sgd, (UNSCALE,)),
    "apex_adam": (apex_adam, (UNSCALE, ADAM)),
}
OTHER_LOOPS = {
    "loss_scaler": (loops.loss_scaler(sgd), (UNSCALE,)),
    "adam": (loops.plain(adam, torch.float16), (ADAM,)),
    "adam_no_masters": (loops.plain(partial(adam, master_weights=False), torch.float16), (ADAM,)),
    "apex_adam": (loops.plain(partial(apex_adam, adam_w_mode=False)), (ADAM,)),
    "apex_adam_masters": (
        loops.plain(partial(apex_adam, master_weights=True), torch.float16),
        (ADAM,),
    ),
    "apex_adam_capturable": (loops.plain(partial(apex_adam, capturable=True)), (ADAM,)),
    "apex_adam_2019": (loops.plain(adam_2019), (ADAM,)),
    "apex_sgd": (loops.plain(partial(apex.optimizers.FusedSGD, momentum=0.9, nesterov=True)), ()),
    "apex_lamb": (loops.plain(apex.optimizers.FusedLAMB), ()),
    "fp16_flat": (loops.fp16_optimizer(apex.optimizers.FP16_Optimizer, adam_2019), (ADAM,)),
    "fp16_contrib": (
        loops.fp16_optimizer(apex.contrib.optimizers.FP16_Optimizer, adam_2019),
        (ADAM,),
    ),
    "fp16_utils": (loops.fp16_optimizer(apex.fp16_utils.FP16_Optimizer, sgd), (UNSCALE,)),
    "lamb": (loops.plain(lamb, torch.float16), (ADAM,)),
    "fused_sgd": (loops.plain(fused_sgd, torch.bfloat16), (ADAM,)),
    "apex_adagrad": (loops.plain(adagrad), (ADAM,)),
    "apex_novograd": (loops.plain(novograd), (ADAM,)),
    "apex_mixed_lamb": (
        loops.plain(apex.optimizers.FusedMixedPrecisionLamb, torch.float16),
        (ADAM,),
    ),
}
COMPACT = {
    "O1": ("O1", torch.float16),
    "O2": ("O2", torch.float16),
    "bf16": ("O2", torch.bfloat16),
}
DECODERS = ("LlamaForCausalLM", "GPT2LMHeadModel")
# A class, an opt level, the steps taken before saving, and keep_padding.
FUSED_MODELS = [
    ("BertModel", None, (), False),
    ("BertModel", None, (), True),
    ("BertModel", "O1", BEFORE, False),
    ("BertModel", "O2", BEFORE, True),
    ("BertForSequenceClassification", "O1", (), False),
    ("BertForSequenceClassification", "O2", BEFORE, False),
    ("BertForMaskedLM", None, BEFORE * 2, False),
    ("RobertaForMaskedLM", "O1", BEFORE, True),
    ("RobertaModel", None, BEFORE, False),
    ("XLMRobertaForTokenClassification", None, BEFORE, True),
    ("XLMRobertaForTokenClassification", "O2", (), False),
    ("ElectraForSequenceClassification", None, (), False),
    ("ElectraModel", "O1", BEFORE, True),
    ("DistilBertForTokenClassification", "O1", BEFORE, False),
    ("DistilBertModel", None, (), True),
    ("LlamaForCausalLM", None, (), False),
    ("LlamaForCausalLM", "O2", BEFORE, False),
    ("GPT2LMHeadModel", "O1", BEFORE, False),
]

O1, O2 = partial(at_level, level="O1"), partial(at_level, level="O2")
through_apex = partial(apex.amp.initialize, verbosity=0)
smoothed_loss = partial(FusedCrossEntropyLoss, torch.arange(1.0, WIDTH + 1), label_smoothing=0.1)

# By file name. State dicts start with "state", whole pickled objects with "whole", and
# whole models of transformers with "fused".
CASES = {
    "state_apex_amp_O2.pt": state_dicts(loops.apex_amp(apex_adam), (UNSCALE, ADAM)),
    "whole_norms.pt": model(models.halfstep_norms, (NORM,)),
    "whole_apex_norms.pt": model(models.apex_norms, (NORM,)),
    "whole_loss.pt": model(smoothed_loss, (XENTROPY,), models.with_target),
    "whole_self_attention.pt": model(partial(SelfMultiheadAttn, WIDTH, 2), (), models.as_attention),
    "whole_encdec.pt": model(partial(EncdecMultiheadAttn, WIDTH, 2), (), models.as_attention),
    "whole_bert_block.pt": model(models.bert_block, (NORM,), models.with_residual),
    "whole_bert_block_O2.pt": model(models.bert_block, (NORM,), models.with_residual, O2),
    "whole_encoder_layer_O2.pt": model(models.encoder_layer, (), wrap=O2),
    "whole_model_O1.pt": model(models.net, (NORM,), wrap=O1),
    "whole_model_O2.pt": model(models.net, (NORM,), wrap=O2),
    "whole_model_keep_fp32.pt": model(models.net, (NORM,), wrap=partial(O2, keep_fp32="2")),
    "whole_model_apex_O1.pt": model(models.net, (NORM,), wrap=through_apex),
    "whole_model_apex_O2.pt": model(
        models.net, (NORM,), wrap=partial(through_apex, opt_level="O2")
    ),
    "whole_mlp.pt": model(partial(MLP, [WIDTH, 4, 2]), ()),
    "whole_fast_norm.pt": model(partial(FastLayerNorm, WIDTH), (NORM,)),
    "state_trainer.pt": checkpoint(trainers.linear),
    "state_trainer_compact.pt": checkpoint(trainers.compact_linear, torch.float16),
    "state_trainer_bert.pt": checkpoint(trainers.bert, torch.float16),
    "state_lightning.pt": checkpoint(trainers.lightning),
    "three_ops.pt2": Case(export, run_exported, (NORM, XENTROPY), torch.float32),
}
for name, (loop, kernels) in OTHER_LOOPS.items():
    CASES[f"state_{name}.pt"] = state_dicts(loop, kernels)
    CASES[f"whole_{name}.pt"] = whole(loop, kernels)
for name, (optimizer, kernels) in UNDER_MIXED_PRECISION.items():
    at = {level: loops.mixed_precision(optimizer, level) for level in ("O1", "O2", "O3")}
    for level, loop in at.items():
        CASES[f"state_mp_{level}_{name}.pt"] = state_dicts(loop, kernels)
    CASES[f"state_mp_O2_{name}_unstepped.pt"] = state_dicts(at["O2"], kernels, before=())
    if optimizer is not sgd:
        CASES[f"whole_mp_O2_{name}.pt"] = whole(at["O2"], kernels)
        CASES[f"whole_mp_O3_{name}.pt"] = whole(at["O3"], kernels)
    if optimizer in (adam, adamw):
        CASES[f"whole_mp_O2_{name}_idle.pt"] = whole(at["O2"], kernels, idles=True)
        at["O0"] = loops.mixed_precision(optimizer, "O0")
        for level, loop in at.items():
            stem = f"mp_{level}_{name}"
            CASES[f"whole_{stem}.pt"] = whole(loop, kernels)
            CASES[f"whole_{stem}_backward.pt"] = within_a_step(loop, kernels, unscaled=False)
            CASES[f"whole_{stem}_unscaled.pt"] = within_a_step(loop, kernels, unscaled=True)
            CASES[f"whole_{stem}_no_gradients.pt"] = without_its_gradients(loop, kernels)
for name, optimizer in {"lamb": lamb, "fused_sgd": fused_sgd}.items():
    loop = loops.mixed_precision(optimizer, "O2", dtype=torch.bfloat16)
    CASES[f"state_mp_bf16_{name}.pt"] = state_dicts(loop, (UNSCALE, ADAM))
    CASES[f"whole_mp_bf16_{name}.pt"] = whole(loop, (UNSCALE, ADAM))
for name, (level, dtype) in COMPACT.items():
    CASES[f"state_compact_{name}.pt"] = compact_run(level, dtype, pickled=False)
    CASES[f"whole_compact_{name}.pt"] = compact_run(level, dtype, pickled=True)
for name, level, before, keep_padding in FUSED_MODELS:
    words = [name, level, before and "stepped", keep_padding and "padding"]
    CASES[f"fused_{'_'.join(filter(None, words))}.pt"] = fused_model(
        name, level, before, keep_padding=keep_padding
    )

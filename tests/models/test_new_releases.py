"""A release of transformers that halfstep does not know is fused only if it computes the same.

Each test imports an edited copy of one of the library's files in its place.
"""

import importlib
import importlib.util
import sys
import warnings
from pathlib import Path

import pytest
import torch

from halfstep.models import fuse, report
from halfstep.models.huggingface import trial
from tests.models import decoders, encoders, seq2seqs
from tests.models.encoders import (
    CLASSES,
    assert_trains_alike,
    batch_for,
    exact_twin,
    tiny,
    transformers,
)
from tests.support.backends import ON_CUDA_DEVICE

CLASSIFIER = "BertForSequenceClassification"
RESIDUAL = "self.LayerNorm(hidden_states + input_tensor)"
ACTIVATED = "hidden_states = self.intermediate_act_fn(hidden_states)"
CLASS_LOSS = "loss_fct(logits.view(-1, self.num_labels), labels.view(-1))"
EMBEDDED = "={},\n            "
HARMLESS = RESIDUAL, "self.LayerNorm(input_tensor + hidden_states)"


@pytest.fixture
def release(monkeypatch, tmp_path):
    def with_edit(model, old, new):
        """The same model, of classes whose source has this edit."""
        name = type(model).__module__
        source = Path(sys.modules[name].__file__).read_text()
        assert old in source
        (file := tmp_path / Path(sys.modules[name].__file__).name).write_text(
            source.replace(old, new)
        )
        spec = importlib.util.spec_from_file_location(name, file)
        monkeypatch.setitem(sys.modules, name, module := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(module)
        edited = getattr(module, type(model).__name__)(model.config)
        edited.load_state_dict(model.state_dict())
        return edited

    return with_edit


def test_a_harmless_edit_is_fused_with_no_warning(release, backend):
    model = release(tiny(), *HARMLESS)
    twin = exact_twin(model)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        fuse(model.to(backend.device))
    assert report(model).fused["bert"] == (
        f"whole layers; BertOutput is new in transformers {transformers.__version__}, "
        "and gave the same outputs and gradients in a trial"
    )
    assert_trains_alike(model, twin, batch_for(CLASSIFIER, device=backend.device))
    backend.assert_ran("models/attention_backward")


@pytest.mark.parametrize(
    ("name", "old", "new", "part", "reason"),
    [
        (CLASSIFIER, RESIDUAL, RESIDUAL + " * 1.001", "bert", "outputs differ"),
        (CLASSIFIER, RESIDUAL, RESIDUAL.replace(")", ".detach())"), "bert", "gradients differ"),
        # Only dropout shows this one.
        (
            CLASSIFIER,
            RESIDUAL,
            RESIDUAL.replace("input_tensor", "self.dropout(input_tensor)"),
            "bert",
            "under encoder.layer.0",
        ),
        (CLASSIFIER, ACTIVATED, ACTIVATED + ".cumsum(1)", "bert", "outputs differ"),
        (
            CLASSIFIER,
            "pooled_output = outputs[1]",
            "pooled_output = outputs[0].mean(1)",
            "",
            "outputs differ",
        ),
        (
            "BertForMaskedLM",
            "CrossEntropyLoss()",
            "CrossEntropyLoss(label_smoothing=0.1)",
            "",
            "differ",
        ),
        (CLASSIFIER, "self.intermediate_act_fn", "self.act", "bert", ""),
        (CLASSIFIER, ACTIVATED, ACTIVATED + ".clamp(max=100)", "bert", "on large values"),
        (CLASSIFIER, CLASS_LOSS, CLASS_LOSS + " + outputs[0].mean()", "", "outputs differ"),
        (CLASSIFIER, ACTIVATED, ACTIVATED + " * (1 + (not self.training))", "bert", "differ"),
        *(
            (
                CLASSIFIER,
                EMBEDDED.format(name),
                EMBEDDED.format(f"{name} if {name} is None else 0 * {name}"),
                "bert",
                "differ",
            )
            for name in ["token_type_ids", "position_ids"]
        ),
    ],
)
def test_an_edit_that_changes_a_result_is_left(release, name, old, new, part, reason):
    model = tiny(name)
    model = release(model, old, new)
    twin = exact_twin(model)
    with pytest.warns(UserWarning, match="does not know Bert.* as it is in transformers"):
        fuse(model)
    assert reason in report(model).left[part]
    assert_trains_alike(model, twin, batch_for(name))


@pytest.mark.parametrize(
    ("new", "is_fused"), [("self.variance_epsilon + variance", True), ("variance", False)]
)
def test_a_decoders_norm(release, new, is_fused):
    model = release(decoders.build("llama"), "variance + self.variance_epsilon", new)
    twin, ids = exact_twin(model), torch.tensor([[3, 4, 5]])
    model.model.embed_tokens.weight.data /= 1000
    twin.model.embed_tokens.weight.data /= 1000
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fuse(model)
    assert ("model.norm" in report(model).fused) == is_fused != bool(caught)
    assert_trains_alike(model, twin, {"input_ids": ids, "labels": ids}, use_cache=False)


def test_a_patch_of_new_code_is_not_tried(release, monkeypatch):
    model = release(tiny(), *HARMLESS)
    kind = type(model.bert.encoder.layer[0].output)
    monkeypatch.setattr(kind, "forward", lambda *args, own=kind.forward: own(*args))
    assert report(fuse(model)).left["bert"].endswith("BertOutput.forward has been patched")


def test_the_trial_runs_once_and_leaves_no_trace(release, monkeypatch):
    model, batch, runs = release(tiny(dropout=0.1), *HARMLESS), batch_for(CLASSIFIER), []
    with monkeypatch.context() as patch:  # as for a pickle, whose first use is a forward
        patch.setattr(trial, "why_different", lambda *_: None)
        fuse(model)
    verdict = trial._verdict
    monkeypatch.setattr(trial, "_verdict", lambda *args: runs.append(1) or verdict(*args))

    def logits():
        torch.manual_seed(0)
        with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
            return model(**batch).logits, torch.get_rng_state()

    model.bert.encoder.layer[0].output.dropout.p = 0.2
    first, second = logits(), logits()
    assert all(map(torch.equal, first, second)) and len(runs) == 1
    assert "bert" in report(model).fused and all(p.grad is None for p in model.parameters())


def test_a_dropout_that_a_release_takes_out(release):
    model = tiny("ModernBertModel", dropout=0.1)
    model = release(model, "self.out_drop(self.Wo(attn_output))", "self.Wo(attn_output)")
    with pytest.warns(UserWarning, match="under layers.0.attn.out_drop"):
        fuse(model)


@pytest.mark.extended
@pytest.mark.parametrize("name", CLASSES)
def test_every_head_passes_a_trial_of_the_code_that_it_has(name, monkeypatch):
    encoders.pretend_a_new_release(monkeypatch)
    result = report(fuse(tiny(name, num_hidden_layers=1)))
    assert not result.left and "in a trial" in result.fused[""]


def test_a_decoder_with_eager_attention_and_a_factor_for_each_frequency(monkeypatch):
    encoders.pretend_a_new_release(monkeypatch)
    factors = dict.fromkeys(("short_factor", "long_factor"), (1.5,) * 6)
    rope = {"rope_type": "longrope", "factor": 2.0, "original_max_position_embeddings": 64}
    rope |= {name: list(values) for name, values in factors.items()}
    model = decoders.build("llama", attn_implementation="eager", rope_scaling=rope, head_dim=12)
    assert "in a trial" in report(fuse(model)).fused[""]


def test_a_hook_on_every_module_puts_the_trial_off(release):
    model, seen = release(decoders.build("llama"), "variance + self", "0 + variance + self"), []
    hook = torch.nn.modules.module.register_module_forward_hook(lambda *args: seen.append(args))
    with hook, pytest.warns(UserWarning, match="a hook on every module"):
        fuse(model)
    assert not seen and "model.norm" in report(model).fused


@pytest.mark.filterwarnings("ignore:Was asked to gather along dimension 0")
@pytest.mark.parametrize("backend", ON_CUDA_DEVICE, indirect=True)
def test_replicas_share_one_trial(release, backend, two_gpus, monkeypatch):
    """Two at once would restore each other's random state and warning filters."""
    model = fuse(release(tiny("BertModel"), *HARMLESS).to(backend.device))
    model.config.use_cache = False  # as the Trainer sets it, which calls for another trial
    batch, verdict, trials = batch_for("BertModel", device=backend.device), trial._verdict, []
    monkeypatch.setattr(trial, "_verdict", lambda *args: trials.append(1) or verdict(*args))
    state, filters = torch.get_rng_state(), [*warnings.filters]
    torch.nn.DataParallel(model, two_gpus)(**batch)
    assert (len(trials), warnings.filters) == (1, filters)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.extended
@pytest.mark.parametrize(
    ("family", "old", "new"),
    [
        (
            "t5",
            "=self.relative_attention_max_distance",
            "=2 * self.relative_attention_max_distance",
        ),
        ("marian", " + self.final_logits_bias", ""),
        ("bart", "self.config.decoder_start_token_id", "self.config.bos_token_id"),
        (
            "whisper",
            "inputs_embeds = inputs_embeds.permute(0, 2, 1)",
            "inputs_embeds = inputs_embeds.mT * (1 if attention_mask is None else 2)",
        ),
    ],
)
def test_a_change_that_a_fresh_encoder_decoder_would_hide(release, family, old, new):
    sizes = dict(relative_attention_num_buckets=32, relative_attention_max_distance=128)
    model = seq2seqs.tiny(seq2seqs.CLASSES[family], **sizes if family == "t5" else {})
    with pytest.warns(UserWarning, match="outputs differ"):
        fuse(release(model, old, new))

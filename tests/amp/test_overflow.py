import gc
import math
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from halfstep.amp import MixedPrecision, find_overflow
from halfstep.normalization import FusedLayerNorm
from halfstep.optimizers import FusedAdam

each_level = pytest.mark.parametrize("level", ["O1", "O2"])


def gain(factor):
    layer = nn.Linear(4, 4, bias=False)
    layer.weight.data = factor * torch.eye(4)
    return layer


class Lambda(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, input):
        return self.function(input, *self.layers)


def train(model, level="O2", **options):
    options.setdefault("loss_scale", 1.0)
    return MixedPrecision(model, FusedAdam(model.parameters()), level, **options)


def examine(model, mp, value=1.0):
    input = torch.tensor([[value, -value, value / 2, 0]])
    with find_overflow(model) as report:
        mp.backward(model(input).float().sum())
    return report


def finding(report):
    return report.module, report.direction, report.largest_input, report.lower_scale_helps


def overflows_forward():
    return nn.Sequential(gain(8), nn.Sequential(gain(4096), gain(2**-12)), gain(1))


def overflows_backward():
    """From a loss scale of 256 on."""
    return nn.Sequential(gain(1), gain(64), nn.ReLU(inplace=True), gain(4))


@each_level
def test_forward_names_the_innermost_module(level):
    model = overflows_forward()
    report = examine(model, train(model, level), 4)
    assert finding(report) == ("1.0", "forward", 32, False)
    assert str(report) == (
        "The forward of '1.0' (Linear) produced inf or NaN, from inputs up to 32. A lower loss "
        "scale cannot help: use dtype=torch.bfloat16, or keep it in fp32 with keep_fp32=['1.0']."
    )


@each_level
@pytest.mark.parametrize(
    ("options", "cures"),
    [
        ({"loss_scale": 2.0**-10}, False),
        ({"keep_fp32": ["1"]}, True),
        ({"keep_fp32": ["1.*"]}, True),
        ({"dtype": torch.bfloat16}, True),
    ],
)
def test_cures_for_forward(level, options, cures):
    model = overflows_forward()
    model[2].weight.data /= 64  # keeps the weight gradients in range
    mp = train(model, level, **options)
    assert bool(examine(model, mp, 4)) != cures
    assert mp.step().skipped != cures


def test_a_kept_module_can_hand_the_overflow_on():
    model = overflows_forward()
    report = examine(model, train(model, keep_fp32=["1.0"]), 4)
    assert finding(report) == ("1.1", "forward", 32 * 4096, False)


@each_level
def test_backward_and_its_cure(level):
    model = overflows_backward()
    mp = train(model, level, loss_scale=256.0)
    report = examine(model, mp, 2**-8)
    assert finding(report) == ("1", "backward", 1024, True)
    assert "A lower loss scale can help" in str(report)
    assert mp.step().skipped

    model = overflows_backward()
    mp = train(model, level, loss_scale=128.0)
    report = examine(model, mp, 2**-8)
    assert (bool(report), str(report)) == (False, "No inf or NaN was seen.")
    assert not mp.step().skipped


def test_only_a_weight_gradient_overflows():
    model = nn.Sequential(gain(1), gain(2**-8))
    assert finding(examine(model, train(model, loss_scale=512.0), 256)) == (
        "1",
        "backward",
        512,
        True,
    )


def test_accumulation_overflows_and_an_earlier_overflow_is_not_blamed():
    model = nn.Sequential(gain(1))
    mp = train(model, loss_scale=40000.0)
    assert not examine(model, mp)
    assert finding(examine(model, mp)) == ("0", "backward", 40000, True)
    assert not examine(model, mp)


def test_the_scale_itself_overflows():
    model = nn.Sequential(gain(1), gain(1))
    report = examine(model, train(model, loss_scale=2.0**16))
    assert (report.module, report.lower_scale_helps) == ("1", True)
    assert "came from the loss" in str(report)


def test_each_call_has_its_own_largest_gradient():
    shared = gain(32)
    model = nn.Sequential(gain(1), shared, shared)
    assert finding(examine(model, train(model, loss_scale=64.0), 2**-10))[:3] == (
        "1",
        "backward",
        2048,
    )


@pytest.mark.parametrize(
    "function", [lambda x, layer: layer(x * x), lambda x, layer: layer(x).square()]
)
def test_code_between_submodules_belongs_to_their_caller(function):
    model = nn.Sequential(gain(2), Lambda(function, gain(1)))
    assert finding(examine(model, train(model), 200)) == ("1", "forward", 400, False)


def test_causes_that_are_not_fp16s_range():
    model = nn.Sequential(gain(1), Lambda(torch.sqrt))
    assert "Check the data" in str(examine(model, train(model), math.nan))

    model = nn.Sequential(gain(1), Lambda(torch.sqrt))
    report = examine(model, train(model, dtype=torch.bfloat16))
    assert report.module == "1"
    assert "a division by zero" in str(report)
    assert "bfloat16" not in str(report)

    model[0].weight.data[0, 0] = math.nan
    assert "its own weights" in str(examine(model, train(model)))


@pytest.mark.parametrize("fill", [-math.inf, torch.finfo(torch.float16).min])
def test_a_mask_is_neither_an_overflow_nor_the_largest_input(fill):
    def masked(input, softmax):
        return softmax(input.masked_fill(input < 0, fill))

    model = nn.Sequential(gain(1), Lambda(masked, nn.Softmax(-1)))
    assert not examine(model, train(model))
    model[1].layers[0] = Lambda(torch.exp)
    assert finding(examine(model, train(model), 12)) == ("1.layers.0", "forward", 12, False)


@pytest.mark.parametrize("reentrant", [True, False])
def test_gradient_checkpointing(reentrant):
    inner = Lambda(
        lambda x, layers: checkpoint(layers, x, use_reentrant=reentrant), overflows_backward()
    )
    model = nn.Sequential(gain(1), inner)
    report = examine(model, train(model, loss_scale=256.0), 2**-8)
    assert finding(report) == ("1.layers.0.1", "backward", 1024, True)


def test_a_fused_ops_backward(backend):
    model = nn.Sequential(nn.Linear(4, 4, bias=False), FusedLayerNorm(4, eps=1e-12))
    mp = train(model.to(backend.device), loss_scale=1024.0)
    with find_overflow(model) as report:
        mp.backward(model(backend.randn(2, 4) * 1e-4)[:, 0].float().sum())
    assert finding(report) == ("1", "backward", 1024, True)
    backend.assert_ran("normalization/backward")


def test_a_model_that_is_already_compiled():
    model = overflows_forward()
    mp = train(model, "O1")
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert not compiled(torch.full((1, 4), 4.0)).isfinite().all()
    assert finding(examine(compiled, mp, 4)) == ("1.0", "forward", 32, False)


def test_names_inside_ddp_are_those_that_keep_fp32_takes(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        model = overflows_forward()
        mp = train(model)
        assert examine(nn.parallel.DistributedDataParallel(model), mp, 4).module == "1.0"
    finally:
        torch.distributed.destroy_process_group()


def small_bert():
    from transformers import BertConfig, BertForMaskedLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    return BertForMaskedLM(BertConfig(vocab_size=50, num_hidden_layers=2, **sizes))


def bert_step(model, mp):
    tokens = torch.arange(24).view(2, 12)
    with find_overflow(model) as report:
        mp.backward(model(tokens, attention_mask=tokens < 20, labels=tokens).loss)
    return report, mp.step()


@each_level
def test_bert_forward_and_its_cure(level):
    def with_large_activations():
        model = small_bert()
        layer = model.bert.encoder.layer[1]
        layer.intermediate.dense.weight.data *= 1e4
        layer.output.dense.weight.data *= 1e4
        return model

    model = with_large_activations()
    report, result = bert_step(model, train(model, level))
    assert (report.module, report.direction) == ("bert.encoder.layer.1.output.dense", "forward")
    assert 1e3 < report.largest_input < 1e4
    assert result.skipped

    model = with_large_activations()  # the norm that follows brings the values back into range
    report, result = bert_step(model, train(model, level, keep_fp32=[report.module]))
    assert not report
    assert not result.skipped


@each_level
def test_bert_reports_backward_exactly_when_a_step_is_skipped(level):
    skips = []
    for scale in (2.0**10, 2.0**15, 2.0**15 * 1.99, 2.0**20):
        model = small_bert()
        model.cls.predictions.transform.LayerNorm.weight.data *= 16
        report, result = bert_step(model, train(model, level, loss_scale=scale))
        assert report.direction == ("backward" if result.skipped else None)
        skips.append(bool(result.skipped))
    assert (skips[0], skips[-1]) == (False, True)


def test_results_are_unchanged():
    watched, plain = small_bert(), small_bert()
    torch.manual_seed(1)
    assert not bert_step(watched, train(watched))[0]
    torch.manual_seed(1)
    mp, tokens = train(plain), torch.arange(24).view(2, 12)
    mp.backward(plain(tokens, attention_mask=tokens < 20, labels=tokens).loss)
    mp.step()
    assert all(map(torch.equal, watched.parameters(), plain.parameters()))


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_no_hook_outlasts_an_exception(error):
    def fail(input):
        raise error

    def hooks(model):
        found = [v for m in model.modules() for k, v in vars(m).items() if "hooks" in k]
        return [
            *map(dict, found),
            *(p._post_accumulate_grad_hooks or {} for p in model.parameters()),
        ]

    model = nn.Sequential(gain(1), Lambda(fail))
    model[0].register_forward_hook(lambda *_: None)
    before = hooks(model)
    with pytest.raises(error), find_overflow(model):
        model(torch.ones(4))
    assert hooks(model) == before


def test_a_graph_that_outlives_the_block_is_let_go():
    model = nn.Sequential(gain(1), gain(1))
    with find_overflow(model) as report:
        loss = model(torch.ones(4)).sum()
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None
    (loss * math.inf).backward()
    assert not report


def test_a_block_with_no_forward_says_so():
    model = gain(1)
    loss = model(torch.ones(4)).sum() * math.inf
    with find_overflow(model) as report:
        loss.backward()
    assert "did not run" in str(report)


def test_sparse_gradients_and_inference_mode():
    model = nn.Sequential(nn.Embedding(3, 4, sparse=True), gain(1e38))
    with find_overflow(model) as report:
        (model(torch.tensor([1, 1])).sum() * 0).backward()
    assert not report
    model[0].weight.data.fill_(8)
    with torch.inference_mode(), find_overflow(model) as report:
        model(torch.tensor([1]))
    assert finding(report) == ("1", "forward", 8, False)


def test_not_a_module():
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module"), find_overflow(len):
        pass

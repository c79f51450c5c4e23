"""needs_fp32 finds few modules, and leaves no trace."""

import copy
import math
import random

import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

from halfstep.amp import MixedPrecision, needs_fp32
from halfstep.amp.forward.policy import Policy
from halfstep.normalization import FusedLayerNorm
from tests.optimizers.reference import assert_identical


def numpy_random():
    return pytest.importorskip("numpy").random


class Apply(nn.Module):
    """A function of the input and of the given submodules."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            self.add_module(name, part)

    def forward(self, input):
        return self.function(input, *self.children())


def times(factor):
    layer = nn.Linear(4, 4, bias=False)
    layer.weight.data = factor * torch.eye(4)
    return layer


def huge_norm():
    norm = FusedLayerNorm(4)
    norm.weight.data.fill_(6e4)
    return norm


def clamp():
    return Apply(lambda x: x.clamp(-6e4, 6e4))


# The inputs are 100 to 400.
CURABLE = {
    "none": (lambda: nn.Sequential(times(10), times(0.1)), []),
    "a chain": (lambda: nn.Sequential(times(1), times(1e3), times(1e-3), times(1)), ["1", "2"]),
    "two places": (
        lambda: nn.Sequential(times(1e3), times(1e-3), times(1), times(1e3), times(1e-3)),
        ["0", "1", "3", "4"],
    ),
    "clamped": (lambda: nn.Sequential(times(1e3), clamp(), times(1e-3)), ["0"]),
    "clamped below": (lambda: nn.Sequential(times(-1e3), clamp(), times(1e-3)), ["0"]),
    "in place": (lambda: nn.Sequential(times(1), Apply(lambda x: (x + 1).mul_(1e3).log())), ["1"]),
    "on the input": (lambda: nn.Sequential(times(1), Apply(lambda x: x.mul_(1e3).log())), ["0"]),
    "a sum in the root": (
        lambda: Apply(lambda x, a, b: a(x) + b(x), a=times(50), b=times(150)),
        ["b"],
    ),
    "a product in a block": (
        lambda: nn.Sequential(Apply(lambda x, a: (a(x) @ x.t()).log(), a=times(1)), times(1)),
        ["0"],
    ),
    "large weights": (lambda: nn.Sequential(times(1e-4), times(1e5), times(1)), ["1"]),
    "underflow": (lambda: nn.Sequential(times(1), Apply(lambda x: (-x / 10).exp().log())), ["1"]),
    "a fused op": (lambda: nn.Sequential(times(1), huge_norm(), clamp(), times(1e-3)), ["1"]),
    "a name like a pattern": (lambda: Apply(lambda x, a: a(x), **{"a[0]": times(1e3)}), ["a[0]"]),
}


def inputs(device="cpu"):
    return torch.tensor([100.0, 200, 300, 400], device=device).repeat(4, 1)


@pytest.mark.parametrize("case", CURABLE)
def test_the_names_cure_both_levels(backend, case):
    make, expected = CURABLE[case]
    model, input = make().to(backend.device), inputs(backend.device)
    exact = model(input)
    assert needs_fp32(model, lambda: model(input).float().mean()) == expected
    for level in ("O1", "O2"):
        Policy.of_level(level, torch.float16, keep_fp32=expected).apply(model)
        torch.testing.assert_close(model(input).float(), exact, rtol=4e-3, atol=0)


def test_bf16_has_the_range():
    model = CURABLE["a chain"][0]()
    assert needs_fp32(model, lambda: model(inputs()).mean(), torch.bfloat16) == []


def test_a_loss_outside_the_model_blames_the_last_module():
    model = nn.Sequential(times(1), times(1))
    assert needs_fp32(model, lambda: (2 * model(inputs())).square().mean()) == ["1"]


def test_a_compiled_model_gives_the_names_of_the_module_inside():
    model = torch.compile(CURABLE["a chain"][0](), backend="eager")
    assert needs_fp32(model, lambda: model(inputs()).mean()) == ["1", "2"]


HARMLESS = {
    "-inf": lambda x, mask: x.masked_fill(mask, -math.inf).softmax(1),
    "lowest": lambda x, mask: (mask.to(x.dtype) * torch.finfo(x.dtype).min - x).softmax(1),
    "rounded": lambda x, mask: (x + (mask * -1e9).to(x.dtype)).softmax(1),
    "milder": lambda x, mask: (x + (mask * -1e5).to(x.dtype)).softmax(1),
    "a logarithm": lambda x, mask: (x + (~mask).to(x.dtype).log()).softmax(1),
    "min pooling": lambda x, mask: x.masked_fill(mask, math.inf).amin(1),
    "0 / 0": lambda x, mask: (x * mask / mask).nan_to_num(),
}


@pytest.mark.parametrize("case", HARMLESS)
def test_masks_and_what_fp32_has_too_do_not_count(backend, case):
    input = inputs(backend.device)
    model = nn.Sequential(times(1), Apply(lambda x: HARMLESS[case](x, input > 250)))
    model.to(backend.device)
    assert needs_fp32(model, lambda: model(input).float().mean()) == []


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("family", ["gpt2", "llama", "bart"])
def test_healthy_models_with_padding_need_nothing(backend, family, attention):
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    if family == "bart":
        sizes |= {"decoder_layers": 1, "decoder_attention_heads": 2}
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(family, vocab_size=50, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    ids = torch.randint(3, 50, (2, 6), device=backend.device)
    mask = (torch.arange(6) < torch.tensor([[6], [3]])).to(backend.device)
    model.to(backend.device)
    assert needs_fp32(model, lambda: model(ids, attention_mask=mask, labels=ids).loss) == []


class Restless(nn.Module):
    """Its forward changes everything that it can."""

    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(4, 4, max_norm=0.1), nn.BatchNorm1d(4)
        self.large, self.small, self.twin = times(1e3), weight_norm(times(1e-3)), times(1)
        self.twin.weight.data = self.large.weight.data
        self.narrow = nn.Parameter(torch.ones(4, dtype=torch.bfloat16))
        self.register_buffer("latest", torch.zeros(4))
        self.calls, self.log = 0, []

    def forward(self, input):
        self.calls += 1
        self.log.append(random.random() + numpy_random().rand())
        self.latest = self.cached = input[0]
        hidden = self.small(self.large(input)) + self.table(input[0].long() % 4)
        return nn.functional.dropout(self.norm(hidden)).float().mean()


def traces(model, device):
    tensors = [*model.parameters(), *model.buffers()]
    return {
        "tensors": [(id(t), t.data_ptr(), t.dtype, id(t.grad)) for t in tensors],
        "modules": [(type(m), set(vars(m)), len(m._forward_hooks)) for m in model.modules()],
        "attributes": (model.calls, list(model.log)),
        "host generators": (random.getstate(), repr(numpy_random().get_state()[2:])),
        "generator": torch.get_device_module(device).get_rng_state().tolist()
        if torch.device(device).type != "cpu"
        else torch.get_rng_state().tolist(),
    }


@pytest.mark.parametrize("error", [None, KeyboardInterrupt])
def test_the_model_is_left_as_it_was(backend, error):
    model, input, runs = Restless().to(backend.device), inputs(backend.device), []
    model(input).backward()
    model.table.weight.data.normal_()
    before = traces(model, backend.device)
    values = copy.deepcopy([model.state_dict(), model.large.weight.grad])

    def compute_loss():
        runs.append(model(input))
        if error and len(runs) == 2:
            raise error
        return runs[-1]

    if error:
        with pytest.raises(error):
            needs_fp32(model, compute_loss)
    else:
        assert needs_fp32(model, compute_loss) == ["large", "small"]
    assert traces(model, backend.device) == before
    assert_identical([model.state_dict(), model.large.weight.grad], values)


def test_a_wrapped_model_is_refused():
    model = times(1)
    MixedPrecision(model, torch.optim.SGD(model.parameters()), "O1")
    with pytest.raises(ValueError, match=r"before MixedPrecision, or after mp.release\(\)"):
        needs_fp32(model, lambda: model(inputs()).mean())


@pytest.mark.parametrize(
    ("function", "scale", "message"),
    [
        (lambda x, a: a(x) / 0, 1, "not finite in fp32"),
        (lambda x, a: a(x) @ x.t(), 1, "the model's own code.*bfloat16.*into a submodule"),
        (lambda x, a: a(x), 1e3, "the model's own code.*scale the inputs down"),
    ],
)
def test_what_no_submodule_can_cure_is_an_error(backend, function, scale, message):
    model = Apply(function, a=times(1)).to(backend.device)
    with pytest.raises(ValueError, match=message):
        needs_fp32(model, lambda: model(inputs(backend.device) * scale).float().mean())


def test_bad_arguments():
    model = times(1)
    with pytest.raises(TypeError, match="model must be"):
        needs_fp32(None, lambda: model(inputs()))
    with pytest.raises(TypeError, match="must be a function, such as lambda"):
        needs_fp32(model, model(inputs()))
    with pytest.raises(TypeError, match="must return a Tensor, got tuple"):
        needs_fp32(model, lambda: (model(inputs()),))
    with pytest.raises(ValueError, match="dtype must be"):
        needs_fp32(model, lambda: model(inputs()), torch.float32)
    with pytest.raises(ValueError, match="run one forward pass first"):
        needs_fp32(lazy := nn.LazyLinear(4), lambda: lazy(inputs()))

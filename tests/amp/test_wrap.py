"""Where a model's precision holds: around forward, in generate, and not after ``float()``."""

import copy
import dataclasses
import inspect
import pickle

import pytest
import torch
from torch import bfloat16, float16, float32, nn
from torch.overrides import _get_current_function_mode_stack
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from halfstep.amp import MixedPrecision
from halfstep.amp.forward.policy import Policy
from halfstep.amp.forward.wrap import Precision, computing_in, precision_of, set_precision
from tests.amp.models import Net, Run
from tests.optimizers.reference import assert_identical


def count_modes():
    return len(_get_current_function_mode_stack()), len(_get_current_dispatch_mode_stack())


@pytest.mark.parametrize("kept", [(), "first"])
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_whole_steps_inside_computing_in_are_the_same(backend, level, kept):
    inside, plain = (Run(backend.device, level, keep_fp32=kept) for _ in range(2))
    with computing_in(precision_of(inside.model), [backend.device.type]):
        inside.train(range(3))
    assert_identical(inside.state(), plain.train(range(3)).state())
    assert count_modes() == (0, 0) and not torch.is_autocast_enabled(backend.device.type)


@pytest.mark.parametrize("outer", [Precision(float16), Precision(float16, True)])
def test_modes_are_not_stacked(outer):
    run, counts = Run("cpu"), []
    run.model.last.register_forward_hook(lambda *_: counts.append(count_modes()))
    run.model.last.weight.register_post_accumulate_grad_hook(lambda _: counts.append(count_modes()))
    with computing_in(outer, ["cpu"]):
        before = _get_current_dispatch_mode_stack()
        run.train([0])
        assert _get_current_dispatch_mode_stack() == before
    assert counts == [(1, 1), (1, 1)]


def test_computing_in_serves_calls_of_submodules(backend):
    model, input = Run(backend.device, "O1").model, backend.randn(2, 6)
    with computing_in(precision_of(model), [backend.device.type]):
        assert model.first(input).dtype == float16


def test_a_compiled_model_inside_computing_in():
    torch.compiler.reset()
    model, input = Run("cpu").model, torch.randn(2, 6)
    compiled, expected = torch.compile(model, fullgraph=True, backend="eager"), model(input)
    with computing_in(precision_of(model), ["cpu"]):
        assert_identical(compiled(input), expected)
        assert count_modes() == (1, 1)


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_generate_runs_the_encoder_in_the_model_s_precision(level):
    from transformers import T5Config, T5ForConditionalGeneration

    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    model = T5ForConditionalGeneration(T5Config(vocab_size=20, decoder_start_token_id=0, **sizes))
    options = {"inputs_embeds": torch.randn(2, 5, 16), "max_new_tokens": 4}
    expected, signature = model.eval().generate(**options), inspect.signature(model.generate)
    MixedPrecision(model, torch.optim.SGD(model.parameters()), level)
    dtypes, query = [], model.encoder.block[0].layer[0].SelfAttention.q
    query.register_forward_hook(lambda _, args, output: dtypes.append(output.dtype))
    assert torch.equal(model.generate(**options), expected)
    assert dtypes == [float16]
    assert inspect.signature(model.generate) == signature


def test_a_generate_that_is_no_method_is_left_alone():
    class Static(nn.Linear):
        generate = staticmethod(lambda value: value)

    model, value = Static(2, 2), torch.ones(2)
    set_precision(model, Precision(float16, inputs=float16))
    assert model.generate(value) is value


def rounded(model, dtype=float16, **options):
    Policy.of_level("O2", dtype, **options).apply(model)
    set_precision(model, dataclasses.replace(precision_of(model), rounded=True))
    return model


@pytest.mark.extended
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("kept", [(), "first"])
@pytest.mark.parametrize("dtype", [float16, bfloat16])
def test_after_float_the_forward_is_plain(backend, dtype, kept, compiled):
    torch.compiler.reset()
    model, input = Net().to(backend.device), backend.randn(2, 6)
    plain = copy.deepcopy(model)
    rounded(model, dtype, keep_fp32=kept)
    run = torch.compile(model, fullgraph=True, backend="eager") if compiled else model
    assert run(input).dtype == dtype
    plain.load_state_dict(model.float().state_dict())
    assert_identical(run(input), plain(input))
    model.last.to(dtype)
    assert precision_of(model).dtype == dtype


@pytest.mark.parametrize("kind", [nn.Identity, lambda: nn.BatchNorm1d(2)])
def test_a_module_with_no_rounded_weight_keeps_its_precision(kind):
    assert rounded(kind())(torch.randn(3, 2)).dtype == float16


@pytest.mark.parametrize("dtype", [float16, float32])
def test_a_replica_is_judged_by_its_own_weights(dtype):
    model = rounded(nn.Linear(2, 2)).to(dtype)
    replica = model._replicate_for_data_parallel()
    replica.weight, replica.bias = model.weight.detach(), model.bias.detach()
    assert replica(torch.ones(2)).dtype == dtype


def test_a_precision_that_was_pickled_without_the_field():
    precision = Precision(float16)
    del vars(precision)["rounded"]
    assert pickle.loads(pickle.dumps(precision)) == Precision(float16)

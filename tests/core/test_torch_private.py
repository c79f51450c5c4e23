"""Each of torch's private names does what halfstep takes it to do."""

import ast
import ctypes
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from halfstep.core import torch_private as private
from tests.support.backends import ON_CUDA_DEVICE
from tests.support.ranks import run_ranks


def test_every_name_is_tried_here():
    body = ast.parse(Path(private.__file__).read_text()).body
    imported = {a.name for n in body if isinstance(n, ast.Import | ast.ImportFrom) for a in n.names}
    names = [name for name in vars(private) if name[0] != "_" and name not in imported]
    assert len(names) > 30
    assert [name for name in names if f"private.{name}" not in Path(__file__).read_text()] == []


def test_dispatch_modes():
    class Mode(private.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            return func(*args, **kwargs or {})

    with Mode() as outer, Mode() as inner:
        assert (private.count_dispatch_modes(), private.current_dispatch_mode()) == (2, inner)
        with private.pop_dispatch_mode():
            assert private.current_dispatch_mode() is outer
        with private.disable_dispatch_modes():
            assert private.count_dispatch_modes() == 0
        assert private.take_dispatch_mode() is inner and private.current_dispatch_mode() is outer
        private.put_dispatch_mode(inner)
        assert private.current_dispatch_mode() is inner


def test_function_modes():
    assert not private.has_function_mode()
    with torch.overrides.BaseTorchFunctionMode() as mode:
        assert private.has_function_mode() and private.current_function_mode() is mode
        with private.pop_function_mode():
            assert private.current_function_mode() is None
        assert private.take_function_mode() is mode and not private.has_function_mode()
        private.put_function_mode(mode)
        assert private.current_function_mode() is mode


def test_the_guard_of_layouts():
    tensor = torch.zeros(4, 4)
    matches = private.layout_guard([tensor])
    assert matches(tensor) and matches(torch.ones(4, 4))
    others = [tensor.t(), tensor[:2], tensor.view(-1), tensor.half(), tensor.view(torch.int32)]
    others += [tensor.to("meta"), tensor.to_sparse(), tensor.to(torch.cfloat).conj().imag, None]
    others += [nn.Parameter(tensor, False), tensor.clone().requires_grad_(), tensor._neg_view()]
    assert not any(map(matches, others))
    assert not private.layout_guard([tensor, tensor.clone()])(tensor, tensor)


def test_the_parameters_in_a_model():
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Sequential(), nn.LayerNorm(1))
    model[2].add_module("absent", None)
    model[2].add_module("parent", model)
    assert set(private.parameters_in(model)) == set(model.parameters())
    assert private.modules_in(model) == [model, *model]


def test_the_node_of_a_leaf():
    leaf = torch.ones(1, requires_grad=True)
    ((node, _),) = leaf.exp().grad_fn.next_functions
    assert type(node) is private.AccumulateGrad and node.variable is leaf


def test_the_compiler():
    is_traced = private.disable_dynamo(lambda: torch.compiler.is_dynamo_compiling())
    assert torch.compile(lambda x: x + is_traced(), backend="eager")(torch.zeros(())) == 0
    model = nn.Linear(1, 1)
    assert private.uncompiled(torch.compile(model)) is private.uncompiled(model) is model


def test_whether_backward_is_running():
    leaf, seen = torch.ones((), requires_grad=True), []
    leaf.register_hook(lambda _: seen.append(private.is_in_backward()))
    leaf.backward()
    assert seen == [True] and not private.is_in_backward()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_the_function_behind_a_scripted_one():
    def double(x):
        return 2 * x

    assert private.unscripted(torch.jit.script(double)) is private.unscripted(double) is double


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_transforms():
    def look(tensor):
        seen.append((private.is_transformed(tensor), private.is_transforming()))
        return tensor * 2

    seen, ones = [], torch.ones(2)
    look(ones), torch.func.vmap(look)(ones), torch.jit.trace(look, ones, check_trace=False)
    with torch.autograd.forward_ad.dual_level():
        look(ones)
    assert seen == [(False, False), (True, True), (False, True), (False, True)]


def test_autograd():
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(
            lambda ctx, grad: (seen.append(private.has_memory(grad)), grad * 2)[1]
        )

    seen, input = [], torch.ones(2, requires_grad=True)
    output = private.direct_apply(Double)(input)
    assert torch.autograd.grad(output, input, torch.ones(2), retain_graph=True)[0].eq(2).all()
    torch.autograd.grad(output, input, torch.eye(2), is_grads_batched=True)
    assert seen == [True, False]
    assert not private.has_memory(torch._efficientzerotensor(2))


def test_tensors():
    whole = torch.ones(4)
    assert private.base_of(whole) is None and private.base_of(whole[1:]) is whole
    assert private.version_of(whole) + 1 == private.version_of(whole.add_(1))
    sparse = torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], check_invariants=True)
    assert private.stored_values(sparse).tolist() == [1, 2]
    assert private.tree_leaves({"a": [1, (2,)]}) == [1, 2]


def test_modules():
    norms = [nn.BatchNorm1d(1), nn.SyncBatchNorm(1), nn.InstanceNorm2d(1), nn.LayerNorm(1)]
    assert [isinstance(norm, private.NormWithStatistics) for norm in norms] == [1, 1, 1, 0]
    layer = nn.Identity()
    for register in (
        *(layer.register_forward_hook, layer.register_forward_pre_hook),
        *(layer.register_full_backward_hook, layer.register_full_backward_pre_hook),
        nn.modules.module.register_module_forward_hook,
    ):
        assert not private.has_call_hooks(layer)
        with register(print):
            assert private.has_call_hooks(layer)


@pytest.mark.parametrize(
    ("kernel", "moved_to"), [(private.fused_adamw_, 0.85), (private.fused_adam_, 0.9)]
)
def test_adam(kernel, moved_to):
    weight, grad, step = torch.ones(3), torch.ones(3), torch.ones(())
    options = {"beta1": 0.9, "beta2": 0.99, "eps": 0.0, "amsgrad": False, "maximize": False}
    moments = [torch.zeros(3)], [torch.zeros(3)]
    kernel([weight], [grad], *moments, [], [step], lr=0.1, weight_decay=0.5, **options)
    assert weight.tolist() == pytest.approx([moved_to] * 3)


def test_the_scale():
    scale, good_steps = torch.tensor(8.0), torch.tensor(1, dtype=torch.int32)
    private.update_scale_(scale, good_steps, torch.tensor(0.0), 2.0, 0.25, 2)
    assert (scale, good_steps) == (16, 0)
    private.update_scale_(scale, good_steps, torch.tensor(1.0), 2.0, 0.25, 2)
    assert scale == 4


def test_the_hooks_of_an_optimizer():
    optimizer, calls = torch.optim.SGD([torch.ones(1)]), []
    for register in (optimizer.register_step_pre_hook, optimizer.register_step_post_hook):
        assert not private.has_step_hooks(optimizer)
        with register(print):
            assert private.has_step_hooks(optimizer)
    with register_optimizer_step_pre_hook(lambda *_: calls.append(1)):
        assert private.has_step_hooks(optimizer)
        with private.without_global_step_hooks():
            optimizer.step()
        optimizer.step()
    assert calls == [1]
    private.step_pre_hooks(optimizer)[private.OWN_HOOK] = lambda *_: calls.append(2)
    optimizer.step()
    assert calls == [1, 2] and not private.has_step_hooks(optimizer)
    optimizer.register_load_state_dict_pre_hook(min)
    optimizer.register_load_state_dict_post_hook(max)
    assert list(map(list, private.load_hooks(optimizer))) == [[min], [max]]


def test_schedulers_and_grad_scaler():
    class Optimizer(torch.optim.SGD):
        def step(self):
            scale, overflowed = private.grad_scaler_inputs(self)
            return scale.item() + overflowed.item()

    param, scaler = torch.ones(1, requires_grad=True), torch.amp.GradScaler("cpu", 8.0)
    optimizer = Optimizer([param])
    assert not private.takes_grad_scaler(optimizer)
    private.set_takes_grad_scaler(optimizer, True)
    assert private.takes_grad_scaler(optimizer)
    scaler.scale(param.sum()).backward()
    assert scaler.step(optimizer) == param.grad == 8

    skipped = torch.optim.SGD([param])
    scheduler = torch.optim.lr_scheduler.StepLR(skipped, 1)
    private.mark_stepped(skipped)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        scheduler.step()


def test_state_dict_hooks():
    layer, hook = nn.Linear(1, 1), lambda *_: None
    assert not private.has_state_dict_hook(layer, hook)
    layer.register_state_dict_post_hook(hook)
    assert private.has_state_dict_hook(layer, hook)


def test_a_function_that_runs_while_tracing():
    calls = []

    @private.run_while_tracing
    def count():
        calls.append(1)
        return len(calls)

    compiled = torch.compile(lambda x: x + count(), backend="eager", fullgraph=True)
    assert [compiled(torch.zeros(())).item() for _ in range(2)] == [1, 1]


def test_the_dispatcher():
    aten, values = torch.ops.aten, torch.randn(2, 2)
    assert private.has_kernel(aten.linear.default, "CompositeImplicitAutograd")
    assert private.has_kernel(aten.mm.default, "CPU")
    assert not private.has_kernel(aten.mm.default, "CompositeImplicitAutograd")
    product = private.run_composite_kernel(aten.linear.default, values, values)
    assert torch.equal(product, nn.functional.linear(values, values))


def test_native_libraries():
    input, weight, bias = (torch.randint(5, s).float() for s in [(3, 4), (2, 4), (2,)])
    assert torch.equal(private.onednn_linear(input, weight, bias), input @ weight.t() + bias)
    assert private.onednn_has_bf16() or not torch.cpu.get_capabilities().get("avx512_bf16")
    assert ctypes.CDLL(private.NATIVE_LIBRARY).GOMP_parallel


@pytest.mark.parametrize("backend", ON_CUDA_DEVICE[:1], indirect=True)
def test_the_stream(backend):
    assert private.current_stream(0) == torch.cuda.current_stream(0).cuda_stream


def distributed(backend):
    from torch.distributed.tensor import DTensor, init_device_mesh

    shard, mesh = torch.ones(2), init_device_mesh("cpu", (dist.get_world_size(),))
    assert private.local_tensor(DTensor.from_local(shard, mesh)).data_ptr() == shard.data_ptr()

    seen, model = [], nn.Linear(1, 1, bias=False)
    ddp = nn.parallel.DistributedDataParallel(model)
    model.register_forward_pre_hook(lambda *_: seen.append(private.running_ddp()))
    ddp(torch.ones(1)), model(torch.ones(1))
    assert seen == [ddp, None]
    assert not private.join_is_enabled(ddp)
    with ddp.join():
        assert private.join_is_enabled(ddp)
    model.half()
    (bucket,) = private.gradient_buckets(ddp)
    assert (bucket.buffer().dtype, bucket.parameters()[0].dtype) == (torch.float32, torch.float16)


@pytest.mark.extended
def test_distributed():
    run_ranks(1, "torch", distributed)


def test_the_methods_that_replace_parameters():
    model, seen = nn.Sequential(nn.Linear(1, 1)), []
    for name in private.REPLACE_PARAMETERS:
        setattr(model[0], name, lambda *_, name=name: seen.append(name))
    model.to("cpu").load_state_dict(model.state_dict())
    assert tuple(seen) == private.REPLACE_PARAMETERS


def test_telling_a_replica():
    layer = nn.Linear(1, 1)
    assert private.is_replica(layer._replicate_for_data_parallel())
    assert not private.is_replica(layer)


def test_the_fused_attention_kernels_take_these_arguments():
    """tests/models/test_attention_routes.py has their results, which need a GPU."""
    q = torch.empty(9, 2, 8, dtype=torch.float16, device="meta")
    starts = torch.empty(3, dtype=torch.int32, device="meta")
    sizes = starts, starts, 5, 5, 0.1, False
    options = dict(scale=1.0, window_size_left=2, window_size_right=None)
    output, log_sums, *rng, _ = private.flash_forward(q, q, q, *sizes, False, **options)
    grads = private.flash_backward(q, q, q, q, output, log_sums, *sizes, *rng, **options)
    assert [each.shape for each in (output, *grads)] == [q.shape] * 4

    q, wanted = q[None], [True] * 4
    bias = q.new_empty(1, 1, 2, 2).expand(-1, 9, -1, -1)
    results = private.efficient_forward(q, q, q, bias, True, 0.1, False, scale=1.0)
    grads = private.efficient_backward(q, q, q, q, bias, *results, 0.1, wanted, False, scale=1.0)
    assert [each.shape for each in (results[0], *grads)] == [q.shape] * 4 + [bias.shape]


def test_the_cpus_fused_attention_is_sdpas():
    *inputs, grad = (torch.randn(1, 2, 5, 8, requires_grad=True) for _ in range(4))
    options = dict(dropout_p=0.0, is_causal=True, attn_mask=None, scale=0.5)
    results = private.cpu_flash_forward(*inputs, **options)
    expected = nn.functional.scaled_dot_product_attention(*inputs, **options)
    torch.testing.assert_close(results[0], expected)
    grads = private.cpu_flash_backward(grad, *inputs, *results, **options)
    torch.testing.assert_close(grads, torch.autograd.grad(expected, inputs, grad))


def test_listing_call_hooks():
    layer, hooks = nn.Linear(1, 1), [lambda *args: None, lambda *args: None]
    assert private.call_hooks(layer) == []
    layer.register_full_backward_pre_hook(hooks[0])
    with nn.modules.module.register_module_forward_hook(hooks[1]):
        assert private.call_hooks(layer) == hooks
        assert private.global_call_hooks() == hooks[-1:]


def test_wrapper_tensors():
    class Wrapper(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            assert func is private.converting_copy
            return func(*private.tree_map_only(cls, lambda t: torch.ones(t.shape), args), **kwargs)

    assert private.wrapper_tensor(Wrapper, (2,), dtype=torch.float32).half().tolist() == [1, 1]


def test_reading_a_grad_scaler():
    param, scaler = nn.Parameter(torch.ones(1)), torch.amp.GradScaler("cpu", init_scale=4)
    optimizer = torch.optim.SGD([param])
    private.set_takes_grad_scaler(optimizer, True)
    scaler.scale(param.sum() * torch.inf).backward()
    with private.given_grad_scaler(optimizer, scaler):
        assert private.grad_scaler_inputs(optimizer) == (4, 1)
    scaler.unscale_(optimizer)
    with private.given_grad_scaler(optimizer, scaler):
        assert private.grad_scaler_inputs(optimizer) == (None, 1)
    assert private.grad_scaler_inputs(optimizer) == (None, None)


def test_replacing_a_tensor_s_hook():
    tensor = torch.ones(1, requires_grad=True)
    assert not private.tensor_hooks(tensor)
    handle = tensor.register_hook(lambda grad: grad * 2)
    private.tensor_hooks(tensor)[handle.id] = lambda grad: grad * 3
    tensor.sum().backward()
    assert tensor.grad == 3

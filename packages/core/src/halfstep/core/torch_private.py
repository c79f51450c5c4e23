"""Every private name of torch that halfstep uses, with the reason why no public one will do.

tests/core/test_torch_private.py tries each, so a torch that drops or changes one fails there.
The ``torch._foreach_*`` functions are not here: despite the underscore, torch documents them.
"""

import contextlib
import itertools
import operator
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch.amp.grad_scaler import OptState
from torch.nn.modules import batchnorm, module
from torch.optim import Optimizer, optimizer
from torch.utils import _python_dispatch, _pytree

__all__ = [
    "OWN_HOOK", "REPLACE_PARAMETERS", "AccumulateGrad", "NormWithStatistics", "TorchDispatchMode",
    "base_of", "call_hooks", "converting_copy", "count_dispatch_modes", "cpu_flash_backward",
    "cpu_flash_forward", "current_dispatch_mode", "current_function_mode", "direct_apply",
    "disable_dynamo", "efficient_backward", "efficient_forward", "flash_backward", "flash_forward",
    "fused_adam_", "fused_adamw_", "given_grad_scaler", "global_call_hooks", "grad_scaler_inputs",
    "gradient_buckets", "has_call_hooks", "has_kernel", "has_memory", "has_state_dict_hook",
    "has_step_hooks", "is_in_backward", "is_replica", "is_transforming", "join_is_enabled",
    "load_hooks", "mark_stepped", "modules_in", "onednn_has_bf16", "parameters_in",
    "pop_dispatch_mode", "pop_function_mode", "run_composite_kernel", "run_while_tracing",
    "running_ddp", "set_takes_grad_scaler", "step_pre_hooks", "stored_values", "takes_grad_scaler",
    "tensor_hooks", "tree_leaves", "tree_map_only", "uncompiled", "unscripted", "update_scale_",
    "version_of", "without_global_step_hooks", "wrapper_tensor",
]  # fmt: skip

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Dispatch and function modes have no public stack, and dispatch modes no public base class.
TorchDispatchMode = _python_dispatch.TorchDispatchMode
count_dispatch_modes = torch._C._len_torch_dispatch_stack
current_dispatch_mode = _python_dispatch._get_current_dispatch_mode
pop_dispatch_mode = _python_dispatch._pop_mode_temporarily
disable_dispatch_modes = _python_dispatch._disable_current_modes
has_function_mode = torch._C._is_torch_function_mode_enabled
current_function_mode: Callable[[], Any] = torch.overrides._get_current_function_mode
pop_function_mode = torch.overrides._pop_mode_temporarily
# The same in two halves, without the cost of a generator.
take_function_mode: Callable[[], Any] = torch._C._pop_torch_function_stack
put_function_mode: Callable[[Any], None] = torch._C._push_on_torch_function_stack
take_dispatch_mode: Callable[[], Any] = _python_dispatch._pop_mode
put_dispatch_mode: Callable[[Any], None] = _python_dispatch._push_mode

# torch.compiler.disable imports Dynamo at once, which takes seconds. This waits for the first call.
disable_dynamo = _disable_dynamo
# torch has no public way to walk nested containers.
tree_leaves, tree_map_only = _pytree.tree_leaves, _pytree.tree_map_only
# The only class that covers every norm with running statistics.
NormWithStatistics = batchnorm._NormBase
# The kernels inside AdamW, Adam and GradScaler, for tensors that those classes do not hold.
fused_adamw_, fused_adam_ = torch._fused_adamw_, torch._fused_adam_
update_scale_ = torch._amp_update_scale_
# The handle of a GPU's stream, by its index. The public function first builds a Stream object.
current_stream: Any = vars(torch._C).get("_cuda_getCurrentRawStream")
# The class of the graph's nodes that write a leaf's gradient.
AccumulateGrad: Any = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]
# The library that torch's OpenMP runtime is linked into.
NATIVE_LIBRARY = torch._C.__file__
# Whether torch.func wrapped a tensor, which its type does not show.
is_transformed = torch._C._functorch.is_functorch_wrapped_tensor
# A DTensor's shard. Unlike `to_local`, this adds nothing to autograd's graph.
local_tensor: Callable[[Tensor], Tensor] = operator.attrgetter("_local_tensor")
# The tensor that a view was taken from, or None. torch has no public test for a view.
base_of: Callable[[Tensor], Tensor | None] = operator.attrgetter("_base")
# How often a tensor was changed in place. Only autograd's own check of that is public.
version_of: Callable[[Tensor], int] = operator.attrgetter("_version")
# What `register_hook` has added, by key, or None. Autograd reads this very dict.
tensor_hooks: Callable[[Tensor], Any] = operator.attrgetter("_backward_hooks")
# A sparse tensor's values. `values()` refuses one that is not coalesced.
stored_values = Tensor._values
# The DistributedDataParallel whose forward is under way, or None. Its module cannot tell.
running_ddp: Callable[[], Any] = nn.parallel.DistributedDataParallel._get_active_ddp_module
# A tensor with a shape and no memory, whose class computes its ops. No public function makes one.
wrapper_tensor: Callable[..., Any] = Tensor._make_wrapper_subclass
# The op that a dispatch mode or subclass is given for `to` and `float`.
converting_copy = torch.ops.aten._to_copy.default
# The methods that reach every module in `to` and `load_state_dict`. `to` has no hook.
REPLACE_PARAMETERS = ("_apply", "_load_from_state_dict")
# The key of halfstep's own hook among `step_pre_hooks`. torch's keys count up from 0.
OWN_HOOK = -1
_GLOBAL_HOOKS: Any = optimizer._global_optimizer_pre_hooks, optimizer._global_optimizer_post_hooks


def is_transforming() -> bool:
    """Whether torch.func, forward AD or the JIT tracer is at work. Two have no public test."""
    return (
        torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch._C._is_tracing()
    )


def has_memory(grad: Tensor) -> bool:
    """False for batched gradients and symbolic zeros, which only look like ordinary tensors."""
    return torch._C._has_storage(grad) and not grad._is_zerotensor()


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Tensor]:
    """``function.apply``, without the microseconds that it spends looking for torch.func."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc,no-any-return]


def layout_guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """The compiler's test of whether as many other values are laid out as these dense tensors are.

    Comparing their attributes in Python takes six times as long. Without it, nothing ever matches.
    """
    guards = getattr(torch._C._dynamo.guards, "TensorGuards", None)
    if guards is None:
        return lambda *_: False
    return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check  # type: ignore[no-any-return]


def onednn_linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """``F.linear`` on oneDNN. torch's public matmuls always take MKL for fp32."""
    return torch.ops.mkldnn._linear_pointwise(input, weight, bias, "none", [], "")  # type: ignore[no-any-return]


def flash_forward(*args: Any, **kwargs: Any) -> Any:
    """Flash attention on packed sequences. The public ``varlen_attn`` has no dropout.

    Like the next three, it is looked up at the call: a torch without it then causes a fallback.
    """
    return torch.ops.aten._flash_attention_forward.default(*args, **kwargs)


def flash_backward(*args: Any, **kwargs: Any) -> Any:
    return torch.ops.aten._flash_attention_backward.default(*args, **kwargs)


def efficient_forward(*args: Any, **kwargs: Any) -> Any:
    """SDPA's memory-efficient kernel. Its backward is public only through autograd."""
    return torch.ops.aten._scaled_dot_product_efficient_attention.default(*args, **kwargs)


def efficient_backward(*args: Any, **kwargs: Any) -> Any:
    return torch.ops.aten._scaled_dot_product_efficient_attention_backward.default(*args, **kwargs)


def cpu_flash_forward(*args: Any, **kwargs: Any) -> Any:
    """SDPA's fused kernel on a CPU. Its backward is public only through autograd."""
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default(*args, **kwargs)


def cpu_flash_backward(*args: Any, **kwargs: Any) -> Any:
    op = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
    return op(*args, **kwargs)


def onednn_has_bf16() -> bool:
    """Whether oneDNN has bf16 code for this CPU. There is no public test."""
    return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def has_kernel(op: Any, dispatch_key: str) -> bool:
    """Whether an op has a C++ kernel for the key. The public test also counts Python's."""
    name, key = op.name(), getattr(torch._C.DispatchKey, dispatch_key)
    is_known = torch._C._dispatch_has_kernel(name)
    return is_known and torch._C._dispatch_has_kernel_for_dispatch_key(name, key)


def run_composite_kernel(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Run an op as the ops that it is made of. ``decompose`` would prefer a Python rewrite."""
    return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def run_while_tracing(function: _Function) -> _Function:
    """``torch.compiler.assume_constant_result``, without its slow import of Dynamo."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def unscripted(function: Any) -> Any:
    """The Python function that ``torch.jit.script`` was given, or any other as it is."""
    is_scripted = isinstance(function, torch.jit.ScriptFunction)
    return getattr(function, "_torchdynamo_inline", function) if is_scripted else function


def uncompiled(model: nn.Module) -> nn.Module:
    """The module inside torch.compile's wrapper, which has no public name. Else the model."""
    return getattr(model, "_orig_mod", model)


def modules_in(model: nn.Module) -> list[nn.Module]:
    """Like ``modules()``, which builds each one's name, but level by level."""
    values, flat = operator.methodcaller("values"), itertools.chain.from_iterable
    seen, level = {id(model): model}, [model]
    while level:
        children = [*flat(map(values, [each._modules for each in level]))]
        found = dict(zip(map(id, children), children, strict=True))
        level = [child for key, child in found.items() if key not in seen and child is not None]
        seen |= zip(map(id, level), level, strict=True)
    return [*seen.values()]


def parameters_in(model: nn.Module) -> list[Tensor]:
    """Like ``parameters()``, which builds each one's name, but in no order and with repeats."""
    values, flat = operator.methodcaller("values"), itertools.chain.from_iterable
    params = flat(map(values, [each._parameters for each in modules_in(model)]))
    return [param for param in params if param is not None]


def has_call_hooks(layer: nn.Module) -> bool:
    """Whether calling the module would run a hook. Hooks can be added, but not listed."""
    forward = layer._forward_hooks or layer._forward_pre_hooks
    backward = layer._backward_hooks or layer._backward_pre_hooks
    return bool(forward or backward or module._has_any_global_hook())


def call_hooks(layer: nn.Module) -> list[Any]:
    """The hooks around the module's forward and backward, with those that every module has."""
    kinds = (
        *(layer._forward_hooks, layer._forward_pre_hooks),
        *(layer._backward_hooks, layer._backward_pre_hooks),
    )
    return [hook for hooks in kinds for hook in hooks.values()] + global_call_hooks()


def global_call_hooks() -> list[Any]:
    """The hooks around the forward and backward of every module."""
    kinds = (
        *(module._global_forward_hooks, module._global_forward_pre_hooks),
        *(module._global_backward_hooks, module._global_backward_pre_hooks),
    )
    return [hook for hooks in kinds if hooks for hook in hooks.values()]


def is_replica(layer: nn.Module) -> bool:
    """Whether this is one of the copies that DataParallel makes for a forward."""
    return "_is_replica" in vars(layer)


def load_hooks(of: Optimizer) -> tuple[Iterable[Any], Iterable[Any]]:
    """The hooks before and after ``load_state_dict``, for an optimizer that replaces it."""
    before = of._optimizer_load_state_dict_pre_hooks
    return before.values(), of._optimizer_load_state_dict_post_hooks.values()


@contextlib.contextmanager
def without_global_step_hooks() -> Iterator[None]:
    """Disable global step hooks, so that a profiler or counter does not see a trial step."""
    saved = [(hooks, dict(hooks)) for hooks in _GLOBAL_HOOKS]
    try:
        for hooks, _ in saved:
            hooks.clear()
        yield
    finally:
        for hooks, entries in saved:
            hooks.update(entries)


def has_state_dict_hook(layer: nn.Module, hook: object) -> bool:
    """Whether the module has this hook. Hooks can be added, but not listed."""
    return hook in layer._state_dict_hooks.values()


def has_step_hooks(of: Optimizer) -> bool:
    """Whether a step would run a hook. Hooks can be added, but not listed."""
    users_hooks = of._optimizer_step_pre_hooks.keys() - {OWN_HOOK}
    return any([users_hooks, of._optimizer_step_post_hooks, *_GLOBAL_HOOKS])


def step_pre_hooks(of: Optimizer) -> dict[Any, Any]:
    """The hooks before a step, by key. Unpickling may ask before the optimizer has its state."""
    return vars(of).setdefault("_optimizer_step_pre_hooks", OrderedDict())  # type: ignore[no-any-return]


def join_is_enabled(ddp: Any) -> bool:
    """Whether a DDP's latest ``join`` was enabled. Its hooks are created before that is set."""
    return bool(ddp._join_config.enable)


def takes_grad_scaler(of: Any) -> bool:
    """Whether GradScaler leaves unscaling and skipping to this optimizer."""
    return bool(getattr(of, "_step_supports_amp_scaling", False))


def set_takes_grad_scaler(of: Any, enabled: object) -> None:
    """Have GradScaler leave unscaling and skipping to an optimizer, or to a class of them."""
    of._step_supports_amp_scaling = enabled


def grad_scaler_inputs(of: Any) -> tuple[Any, Any]:
    """The scale and the overflow flag that GradScaler sets on such an optimizer around a step."""
    if not takes_grad_scaler(of):
        return None, None
    return getattr(of, "grad_scale", None), getattr(of, "found_inf", None)


@contextlib.contextmanager
def given_grad_scaler(of: Any, scaler: Any) -> Iterator[None]:
    """Set those inputs from a GradScaler that was handed to the step, as Apex takes one."""
    if not (takes_grad_scaler(of) and scaler and scaler.is_enabled()):
        yield
        return
    record = scaler._per_optimizer_states[id(of)]
    is_scaled = record["stage"] is not OptState.UNSCALED
    flags = scaler._check_inf_per_device(of) if is_scaled else record["found_inf_per_device"]
    scale = scaler._get_scale_async()
    found_inf = sum((flag.to(scale.device) for flag in flags.values()), torch.zeros_like(scale))
    vars(of).update(grad_scale=scale if is_scaled else None, found_inf=found_inf)
    try:
        yield
    finally:
        del of.grad_scale, of.found_inf


def mark_stepped(skipped: Optimizer) -> None:
    """Mark a skipped step as taken, or a scheduler would warn that it was stepped first."""
    skipped._opt_called = True  # type: ignore[attr-defined]


def gradient_buckets(ddp: Any) -> list[Any]:
    """Zeroed copies of DDP's buckets. They have the dtypes from when DDP was built."""
    return ddp.reducer._get_zeros_like_grad_buckets() if hasattr(ddp, "reducer") else []

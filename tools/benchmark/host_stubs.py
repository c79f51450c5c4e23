"""Makes CPU tensors take a GPU's routes, with nothing behind the calls that would do the work.

Each function here stands for one call into torch or the driver, and is counted as one.
"""

import contextlib
import ctypes
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.amp.forward import wrap
from halfstep.amp.step import scale_state
from halfstep.core import backends, torch_private
from halfstep.core.cuda._driver import Driver
from halfstep.core.cuda._gpu import Gpu, Loaded
from halfstep.core.cuda._kernel import Variant
from halfstep.models.layers.attention import first_use
from halfstep.models.ops import product
from tools.emulator import plug_in

# On a GPU each of these is one call for all tensors. A CPU would loop over them.
_MULTI_TENSOR_OPS = (
    "_foreach_add_", "_foreach_sub_", "_foreach_mul_", "_foreach_copy_", "_fused_adamw_",
    "_amp_foreach_non_finite_check_and_unscale_",
)  # fmt: skip


class _NullLibrary:
    """Each function is a real C call that returns 0, so ctypes costs what it does on a GPU."""

    _process = ctypes.CDLL(None)

    def __getattr__(self, name: str) -> Any:
        vars(self)[name] = function = self._process["fegetround"]
        return function


class NullGpu(Gpu):
    """Launches take the shipped route, as far as the driver."""

    def __init__(self, capability: int) -> None:
        with mock.patch.object(ctypes, "CDLL", return_value=_NullLibrary()):
            driver = Driver()
        super().__init__(0, driver)
        self.capability, self.multiprocessors = capability, 132

    def choose_target(self) -> str:
        return "none"

    def allow_sync(self) -> contextlib.nullcontext[None]:  # type: ignore[override]
        return contextlib.nullcontext()

    def _try_to_load(self, variant: Variant) -> Loaded:
        return Loaded(0, self.multiprocessors)


@contextlib.contextmanager
def torch_as_on_a_gpu() -> Iterator[None]:
    """For both contenders: takes out host work that only the CPU's ops do."""
    foreach_norm, foreach_mul, torch_mm = torch._foreach_norm, torch._foreach_mul, torch.mm
    torch_attention, torch_bmm = F.scaled_dot_product_attention, torch.bmm

    def attention(
        query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, **options: Any
    ) -> Tensor:
        """A GPU makes one call. A CPU spells it out in many for dropout or a mask's gradient."""
        mask = (
            attn_mask.detach() if attn_mask is not None and attn_mask.requires_grad else attn_mask
        )
        options["dropout_p"] = 0.0
        return torch_attention(query, key, value, mask, **options)

    def norms(tensors: list[Tensor], *args: Any) -> tuple[Tensor, ...]:
        return foreach_norm(tensors[:1], *args)[0].expand(len(tensors)).unbind()

    def products(tensors: list[Tensor], factor: Any) -> list[Tensor]:
        return [*foreach_mul(tensors[:1], factor), *map(torch.empty_like, tensors[1:])]

    def dropout(input: Tensor, p: float, training: bool) -> Tensor:
        return torch.native_dropout(input, p, True)[0] if p and training else input

    def mm(left: Tensor, right: Tensor, out_dtype: Any = None, **out: Any) -> Tensor:
        if out_dtype is None:
            return torch_mm(left, right, **out)
        return torch_mm(*_factors(left.shape[0], right.shape[1], out_dtype))  # only CUDA has it

    def bmm(left: Tensor, right: Tensor, out_dtype: Any = None, **out: Any) -> Tensor:
        if out_dtype is None:
            return torch_bmm(left, right, **out)
        return torch_bmm(*_factors(left.shape[1], right.shape[2], out_dtype, left.shape[0]))

    with contextlib.ExitStack() as stack:
        for name in _MULTI_TENSOR_OPS:
            first_only = functools.partial(_on_first_tensor, getattr(torch, name))
            stack.enter_context(mock.patch.object(torch, name, first_only))
        stack.enter_context(mock.patch.object(torch, "_foreach_norm", norms))
        stack.enter_context(mock.patch.object(torch, "_foreach_mul", products))
        stack.enter_context(mock.patch.dict(vars(torch._VF), dropout=dropout))
        stack.callback(torch._C._set_mkldnn_enabled, torch._C._get_mkldnn_enabled())
        torch._C._set_mkldnn_enabled(False)  # oneDNN sets up each product anew
        stack.enter_context(mock.patch.object(torch, "mm", mm))
        stack.enter_context(mock.patch.object(torch, "bmm", bmm))
        stack.enter_context(mock.patch.object(F, "scaled_dot_product_attention", attention))
        yield


@functools.cache
def _factors(rows: int, columns: int, dtype: torch.dtype, *batch: int) -> tuple[Tensor, Tensor]:
    return torch.zeros(*batch, rows, 4, dtype=dtype), torch.zeros(*batch, 4, columns, dtype=dtype)


def _on_first_tensor(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return op(*[arg[:1] if type(arg) in (list, tuple) else arg for arg in args], **kwargs)


def _attention(outputs: int, first: Tensor, *_: Any, **__: Any) -> list[Tensor]:
    """One op, as stock's attention is, and an allocation for each further output."""
    return [first.clone(), *[torch.empty_like(first) for _ in range(outputs - 1)]]


def _flash_gradients(grad: Tensor, query: Tensor, key: Tensor, *_: Any, **__: Any) -> list[Tensor]:
    return [grad.clone(), torch.empty_like(key), torch.empty_like(key)]


def _efficient_gradients(*args: Any, **_: Any) -> list[Tensor | None]:
    """The bias's has one sequence, since a CPU would take long to sum them."""
    bias = args[4]
    return [*_flash_gradients(*args), None if bias is None else torch.empty_like(bias[:1])]


@contextlib.contextmanager
def halfstep_as_on(gpu: NullGpu) -> Iterator[None]:
    """halfstep takes every CPU tensor for one on ``gpu``. Its results mean nothing."""
    no_context = contextlib.nullcontext()
    no_reading = types.SimpleNamespace(after_step=lambda: 0, request=lambda: None)
    stand_ins = [
        (Tensor, "is_cpu", False),
        (Tensor, "is_cuda", True),
        (torch.version, "cuda", "13.0"),
        (torch.cuda, "device", lambda device: no_context),
        (torch.cuda, "is_initialized", lambda: True),
        (torch.cuda, "is_current_stream_capturing", lambda: False),
        (torch.cuda, "get_device_capability", lambda device=None: divmod(gpu.capability, 10)),
        (torch_private, "current_stream", lambda index: 0),
        (scale_state, "_Reading", lambda counter: no_reading),
        (wrap, "cpu_mode", lambda *_: no_context),
        (product, "has_fp32_results", lambda device, dtype: True),
        (backends, "_agree", lambda *_: True),
        (torch.backends.cuda, "is_flash_attention_available", lambda: True),
        (first_use, "passes_check", lambda *_, **__: True),
        (torch_private, "flash_forward", functools.partial(_attention, 5)),
        (torch_private, "flash_backward", _flash_gradients),
        (torch_private, "efficient_forward", functools.partial(_attention, 4)),
        (torch_private, "efficient_backward", _efficient_gradients),
    ]
    with contextlib.ExitStack() as stack:
        stack.enter_context(plug_in(lambda: gpu))
        for owner, name, value in stand_ins:
            stack.enter_context(mock.patch.object(owner, name, value))
        yield

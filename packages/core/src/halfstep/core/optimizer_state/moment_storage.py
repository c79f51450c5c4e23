"""Creates, saves and loads compact moments, and converts them to and from fp32 moments.

Blocks run through a parameter's local shard in the order of its indices, whatever its strides.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from halfstep.core.chunks import flat_pieces
from halfstep.core.optimizer_state.compact_moments import BLOCK, decode, encode, in_blocks
from halfstep.core.optimizer_state.saved_state import check_fits, check_keys
from halfstep.core.optimizer_state.weight_storage import State
from halfstep.core.tensors import KERNEL_DTYPES, is_distributed, is_plain, local_shard

__all__ = [
    "COMPACT_KEYS",
    "FULL_KEYS",
    "can_be_compact",
    "check_saved_moments",
    "expand_in_place",
    "expanded",
    "fit_moments",
    "has_compact_moments",
    "has_kernel_layout",
    "load_moments",
    "saved_moments",
]  # fmt: skip

COMPACT_KEYS = ("moments", "moment_scales")
FULL_KEYS = ("exp_avg", "exp_avg_sq")

_LEAST_ELEMENTS = 4096  # smaller tensors, such as a norm's gains, would save next to nothing


def can_be_compact(param: Tensor) -> bool:
    is_large = param.numel() >= _LEAST_ELEMENTS
    return is_large and param.dtype in KERNEL_DTYPES and is_plain(local_shard(param))


def has_compact_moments(state: State) -> bool:
    return not state.keys().isdisjoint(COMPACT_KEYS)


def has_kernel_layout(state: State) -> bool:
    """Whether the state has compact moments in the kernels' layout, not the checkpoint's."""
    return "moments" in state and state["moments"].dtype is not torch.uint8


def fit_moments(param: Tensor, state: State, floor: int) -> None:
    """Create compact moments, from existing moments if any, or move them to the param's device.

    They may be in the checkpoint's layout, since ZeroRedundancyOptimizer loads without converting.
    """
    if has_kernel_layout(state) and not state["moments"].is_meta:
        state.update({key: state[key].to(param.device) for key in COMPACT_KEYS})
        return
    if has_compact_moments(state) and not has_kernel_layout(state):
        check_saved_moments("a parameter", state, param)
    others = {key: state.pop(key) for key in COMPACT_KEYS + FULL_KEYS if key in state}
    words = torch.zeros_like(param, dtype=torch.int16, memory_format=torch.contiguous_format)
    blocks = -(-local_shard(words).numel() // BLOCK)
    state.update(
        moments=words, moment_scales=local_shard(words).new_zeros(blocks, dtype=torch.long)
    )
    if others and not any(moment.is_meta for moment in others.values()):
        load_moments(state, others, floor)


def expand_in_place(state: State) -> None:
    """Replace any compact moments in the state with fp32 ones."""
    if has_compact_moments(state):
        state.update(expanded(saved_moments(state) if has_kernel_layout(state) else state))
        for key in COMPACT_KEYS:
            del state[key]


def saved_moments(state: State) -> State:
    """The state in a form that does not depend on how the parameter is sharded.

    Each word becomes two bytes, as gloo and NCCL cannot send int16. Where a shard's edge could cut
    a block, each element gets a copy of its block's scales.
    """
    words: Any = state["moments"]
    local, scales, shape = local_shard(words), state["moment_scales"], _shape_of_scales(words)
    pairs = local.unsqueeze(-1).view(torch.uint8)
    if not is_distributed(words):
        return {**state, "moments": pairs, "moment_scales": scales.view(shape)}

    def sharded(part: Tensor, shape: tuple[int, ...]) -> Any:
        whole, places = torch.empty(shape, device="meta"), (words.device_mesh, words.placements)
        return type(words).from_local(part, *places, shape=whole.shape, stride=whole.stride())

    if shape == words.shape:
        scales = scales.repeat_interleave(BLOCK)[: local.numel()].view(local.shape)
    else:
        scales = scales.view(-1, shape[1])
    pairs = sharded(pairs, (*words.shape, 2))
    return {**state, "moments": pairs, "moment_scales": sharded(scales, shape)}


def check_saved_moments(name: str, saved: State, param: Tensor) -> None:
    check_keys(f"the saved state of {name}", saved, COMPACT_KEYS)
    pairs, scales = (saved[key] for key in COMPACT_KEYS)
    check_fits(f"the saved moments of {name}", pairs, param, (*param.shape, 2))
    has_one_each = isinstance(scales, Tensor) and scales.shape == param.shape
    shape = param.shape if has_one_each else _shape_of_scales(param)
    check_fits(f"the saved moment_scales of {name}", scales, param, shape)
    if (pairs.dtype, scales.dtype) != (torch.uint8, torch.int64):
        raise ValueError(
            f"the saved moments and moment_scales of {name} must be uint8 and int64, got "
            f"{pairs.dtype} and {scales.dtype}; torch's optimizers cast what they load"
        )


def load_moments(state: State, saved: State, floor: int = 0) -> None:
    """Copy saved moments, compact or fp32, into a state in chunks. With none saved, zero it."""
    keys = COMPACT_KEYS if has_compact_moments(state) else FULL_KEYS
    targets = [local_shard(state[key]) for key in keys]
    if targets[0].is_meta or saved.keys().isdisjoint(COMPACT_KEYS + FULL_KEYS):
        for target in targets:
            target.zero_()
    elif keys == FULL_KEYS:
        pieces = zip(flat_pieces(targets, []), _saved_pieces(saved, targets[0]), strict=True)
        for outputs, sources in pieces:
            for output, moment in zip(outputs, decode(*sources), strict=True):
                output.copy_(moment.view(-1)[: len(output)])
    else:
        _load_compact(targets[0], targets[1], saved, floor)


def expanded(saved: State) -> State:
    """A saved state with fp32 moments in place of any compact ones."""
    if not has_compact_moments(saved):
        return saved
    full = {
        key: torch.empty_like(saved["moments"][..., 0], dtype=torch.float32) for key in FULL_KEYS
    }
    load_moments(full, saved)
    return {key: value for key, value in saved.items() if key not in COMPACT_KEYS} | full


def _load_compact(words: Tensor, scales: Tensor, saved: State, floor: int) -> None:
    start = 0
    for (output,), sources in zip(
        flat_pieces([words], []), _saved_pieces(saved, words), strict=True
    ):
        if not has_compact_moments(saved):
            new_words, new_scales = encode(sources[0].float(), sources[1].float(), floor)
        elif _has_block_scales(sources[1], len(output)):
            new_words, new_scales = sources[0], sources[1][:, 0]
        else:  # it was saved in other shards
            new_words, new_scales = encode(*decode(*sources), floor)
        output.copy_(new_words.view(-1)[: len(output)])
        scales[start : (start := start + len(new_scales))] = new_scales


def _has_block_scales(scales: Tensor, elements: int) -> bool:
    return scales.shape[1] == 1 or bool((scales == scales[:, :1]).view(-1)[:elements].all())


def _saved_pieces(saved: State, like: Tensor) -> Iterator[list[Tensor]]:
    """Yield chunks of blocks on ``like``'s device: both fp32 moments, or words and scales."""
    is_compact = has_compact_moments(saved)
    first, second = (saved[key].detach() for key in (COMPACT_KEYS if is_compact else FULL_KEYS))
    is_elementwise = not is_compact or first.shape[:-1] == second.shape
    first, second, start = local_shard(first), local_shard(second), 0
    if is_compact:
        first = first.contiguous().view(-1).view(torch.int16)
    for pieces in flat_pieces([], [first, second] if is_elementwise else [first], like.device):
        blocks = [in_blocks(piece.to(like.device)) for piece in pieces]
        if not is_elementwise:
            scales = second.reshape(-1, 1)[start : (start := start + len(blocks[0]))]
            blocks.append(scales.to(like.device))
        yield blocks


def _shape_of_scales(like: Any) -> tuple[int, ...]:
    """The scales' shape in a checkpoint. Rows of whole blocks can be sharded with their scales."""
    row = like.numel() // len(like) if like.numel() and like.dim() else 1
    places = like.placements if is_distributed(like) else ()
    if row % BLOCK == 0 and all(getattr(place, "dim", 0) == 0 for place in places):
        return len(like), row // BLOCK
    return tuple(like.shape) if places else (-(-like.numel() // BLOCK),)

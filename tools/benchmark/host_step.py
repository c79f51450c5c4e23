"""The host's time for each model's step on the CUDA path, beside stock autocast. Needs no GPU.

    python -m tools.benchmark.host_step [--dtype bfloat16] [--profile {calls,time}] [TEXT ...]

The host does the same work for a narrow model and a small batch as for real ones, so both
contenders get those, and arithmetic costs neither. Only the plan of the packing depends on the
batch, so ours also plans a mask of the real shape in each step. host_stubs.py takes out what
only a CPU does. Neither contender pays the driver's or cuBLAS's time for a launch.
"""

import argparse
import contextlib
import functools
import itertools
import json
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from halfstep.amp import MixedPrecision
from halfstep.models import fuse
from halfstep.models.layers.plan import Reads, plan
from halfstep.optimizers import FusedAdam
from tools.benchmark.batches import Batch, batch_of
from tools.benchmark.case import Row, Setup
from tools.benchmark.host_stubs import NullGpu, halfstep_as_on
from tools.benchmark.host_timing import (
    Contender,
    Shape,
    compare,
    half_padded_mask,
    on_gpu,
    print_profile,
    table,
    warmed_up,
)
from tools.benchmark.models import (
    BART,
    BERT,
    DEBERTA,
    FLAN_T5,
    GEMMA3,
    GPT2,
    MPNET,
    SMOLLM2,
    SMOLLM2_LORA,
    VIT,
    WHISPER,
    Model,
)

STOCK = "stock autocast"
_SMALL_SHAPES = (2, 3), (2, 2)  # of the source and the target


class Route(NamedTuple):
    """A model, a batch and a GPU, which between them decide how attention runs."""

    model: Model
    shapes: Sequence[Shape]  # of the source, and of the target if there is one
    capability: int = 90


# The decoders' and encoder-decoders' shapes are those of their whole steps' middle batches.
ROUTES = {
    "BERT-base, 32 x 16, our attention": Route(BERT, [(32, 16)]),
    "BERT-base, 32 x 128, flash attention": Route(BERT, [(32, 128)]),
    "BERT-base, 32 x 128, padded attention": Route(BERT, [(32, 128)], 75),
    "MPNet-base, 32 x 16": Route(MPNET, [(32, 16)]),
    "MPNet-base, 32 x 128": Route(MPNET, [(32, 128)]),
    "DeBERTa-v3-base, 32 x 16": Route(DEBERTA, [(32, 16)]),
    "DeBERTa-v3-base, 32 x 128": Route(DEBERTA, [(32, 128)]),
    "ViT-base, 4 images": Route(VIT, [(4, 197)]),
    "flan-t5-small, 16 x 32, to 24": Route(FLAN_T5, [(16, 66), (16, 55)]),
    "BART-base, 16 x 32, to 24": Route(BART, [(16, 66), (16, 55)]),
    "whisper-tiny, 4 clips": Route(WHISPER, [(4, 1500), (4, 51)]),
    "SmolLM2-135M, 8 x 64": Route(SMOLLM2, [(8, 152)]),
    "SmolLM2-135M with LoRA, 8 x 64": Route(SMOLLM2_LORA, [(8, 152)]),
    "GPT-2, 8 x 64": Route(GPT2, [(8, 152)]),
    "Gemma 3 270M, 4 x 64": Route(GEMMA3, [(4, 118)]),
}


def _small(model: Model) -> tuple[nn.Module, Batch]:
    """A model with all of its layers, and a batch of ``_SMALL_SHAPES``."""
    sizes = dict(width=8, inner=8, words=8, positions=5, audio_positions=3, audio_bins=2)
    is_grouped, model = "num_key_value_heads" in model.config, model.resized(**sizes, buckets=2)
    if is_grouped:
        model = model.with_config(num_attention_heads=2, num_key_value_heads=1, head_dim=8)
    if "Image" in model.head:
        model = model.with_config(image_size=(1, 2), patch_size=1)
    config, lengths = model.configuration(), torch.tensor([[3, 2], [1, 1]])
    return model.build(), batch_of(lengths, config, model.head)


def stock(kind: Model, dtype: torch.dtype) -> Contender:
    model, batch = _small(kind)
    params = [param for param in model.parameters() if param.requires_grad]
    optimizer = torch.optim.AdamW(params, fused=True)
    scaler = torch.amp.GradScaler("cpu", enabled=dtype is torch.float16)

    def forward() -> Any:
        with torch.autocast("cpu", dtype):
            return model(**batch).loss

    def step() -> None:
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    def backward(loss: Tensor) -> None:
        scaler.scale(loss).backward()

    return Contender(contextlib.nullcontext, forward, backward, step)


def ours(route: Route, dtype: torch.dtype) -> Contender:
    model, batch = _small(route.model)
    context = on_gpu(route.capability, dict(zip(_SMALL_SHAPES, route.shapes, strict=False)))
    optimizer = FusedAdam([param for param in fuse(model).parameters() if param.requires_grad])
    with context():
        mp = MixedPrecision(model, optimizer, dtype=dtype, max_grad_norm=1.0)
    return Contender(context, lambda: model(**batch).loss, mp.backward, mp.step)


def contenders(
    names: Sequence[str], dtype: torch.dtype, with_stock: bool = False
) -> contextlib.AbstractContextManager[dict[str, Contender]]:
    """These routes of one model, warmed up. Stock comes first."""
    model = ROUTES[names[0]].model
    model.configuration()  # imports its code, and parts of torch that would refuse the stubs
    makers = (
        {f"{model.name}, {STOCK}": functools.partial(stock, model, dtype)} if with_stock else {}
    )
    return warmed_up(
        makers | {name: functools.partial(ours, ROUTES[name], dtype) for name in names}
    )


def planning_ms(shape: Shape, rounds: int) -> float:
    mask, times = half_padded_mask(*shape), []
    with halfstep_as_on(NullGpu(90)):
        for _ in range(rounds):
            start = time.thread_time()
            plan(mask, Reads(first=True), shape, mask.device, 1)
            times.append(time.thread_time() - start)
    return 1e3 * statistics.median(times)


def measure(dtype: torch.dtype, rounds: int, routes: Sequence[str] = tuple(ROUTES)) -> Row:
    rows = []
    for _, names in itertools.groupby(routes, lambda name: ROUTES[name].model.name):
        with contenders([*names], dtype, with_stock=True) as made:
            rows += compare(made, rounds)
    with warmed_up({}):
        return {"rows": rows, "plan_256x512_ms": planning_ms((256, 512), rounds)}


def describe(results: Row) -> str:
    return f"{table(results['rows'])}\n\nPlanning 256 x 512: {results['plan_256x512_ms']:.2f} ms"


def report(setup: Setup, output: Path) -> None:
    """For ``make benchmark``: prints the table, and writes host_step.json."""
    results = measure(setup.dtype, setup.rounds or 15)
    (output / "host_step.json").write_text(json.dumps(results, indent=1))
    print(describe(results), end="\n\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m tools.benchmark.host_step", description=(__doc__ or "").partition("\n")[0]
    )
    add = parser.add_argument
    add("text", nargs="*", help='only routes whose name holds one of these, as "BART"')
    add("--dtype", default="float16", choices=["float16", "bfloat16"])
    add("--rounds", type=int, default=25, help="turns that each contender takes (default: 25)")
    add("--profile", choices=["calls", "time"], help="show where the first route's go instead")
    arguments = parser.parse_args()
    routes = [name for name in ROUTES if any(text in name for text in arguments.text or [""])]
    if not routes:
        parser.error(f"the routes are {list(ROUTES)}")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    dtype = getattr(torch, arguments.dtype)
    if arguments.profile:
        with contenders(routes[:1], dtype) as made:
            print_profile(made[routes[0]], arguments.profile, arguments.rounds)
    else:
        print(describe(measure(dtype, arguments.rounds, routes)))


if __name__ == "__main__":
    main()

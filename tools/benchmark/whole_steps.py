"""Whole training steps of Hugging Face's models, with random weights and dropout on."""

import contextlib
import dataclasses
import functools
import importlib.util
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from halfstep.amp import MixedPrecision
from halfstep.core.cpu.half_matmul import has_matrix_hardware
from halfstep.models import fuse
from halfstep.normalization import fuse_norms
from halfstep.optimizers import FusedAdam
from tools.benchmark.batches import Batch, Lengths, batch_of, log_normal, packed_batch_of, unpadded
from tools.benchmark.case import AT_O2, FLOOR, NORMS_ONLY, OURS, Case, Contender, Setup
from tools.benchmark.floor import ProductsInFp32, floor_of
from tools.benchmark.models import BERT, MODERNBERT, SMOLLM2, STEPS, Model
from tools.benchmark.peers import liger_for

_LR = 1e-5
_LOSS_SCALE = 1024.0  # static, so that no timed step is a skipped one
_CPU_STEPS = 5  # that are timed at least, which is two rounds of three batches
_FEW_WORDS = 101


def cases(setup: Setup) -> Iterator[Case]:
    for model, size, lengths, gpu_only, is_packed in STEPS:
        if model.lora and not importlib.util.find_spec("peft"):
            print(f"Leaving out {model.name}: peft is not installed.", file=sys.stderr)
        elif setup.device.type == "cuda" or not gpu_only:
            yield Work(setup, model, lengths, is_packed=is_packed).case(
                f"step of {model.name}", size
            )


def scaling_cases(setup: Setup) -> Iterator[Case]:
    """Forward and backward of one layer, where no optimizer or vocabulary hides its growth.

    The encoders are taggers, because a classifier's last layer runs on few tokens.
    """

    def growing(name: str, model: Model, sizes: dict[str, Tensor]) -> Iterator[Case]:
        model = model._replace(head=model.head.replace("Sequence", "Token"))
        model = model.with_config(num_hidden_layers=1).resized(words=_FEW_WORDS)
        for size, lengths in sizes.items():
            work = Work(setup, model, [lengths], trains=False)
            contenders = dict.fromkeys(OURS, work.ours)
            tokens = int(work.batches[0]["attention_mask"].sum())
            yield Case(name, size, dict(contenders), None, rounds=2, tokens=tokens)

    lengths = log_normal(32, 16)[0]
    batches = {"32 x 16": lengths, "320 x 16": lengths.repeat(10)}
    yield from growing("scaling of a BERT layer", BERT, batches)
    long = {f"{length:,}": unpadded(1, length)[0] for length in (1024, 2048, 4096, 8192)}
    for name, kind in (("windowed", "sliding_attention"), ("full", "full_attention")):
        model = MODERNBERT.with_config(layer_types=[kind])
        yield from growing(f"scaling of a {name} ModernBERT layer", model, long)
    yield from growing("scaling of a SmolLM2 layer", SMOLLM2, long)


@dataclasses.dataclass
class Work:
    """A model, its batches, and the contenders that train it."""

    setup: Setup
    model: Model
    lengths: Lengths
    trains: bool = True  # if False, a run only clears the gradients after backward
    is_packed: bool = False

    def __post_init__(self) -> None:
        if self.setup.quick:
            layers = min(self.model.config.get("num_hidden_layers", 2), 2)
            sizes = dict(width=64, inner=128, words=_FEW_WORDS, audio_positions=20, pixels=32)
            self.model = self.model.resized(**sizes, layers=layers)
            self.lengths = [
                each // 32 + 2 if self.is_packed else _shrunk(each) for each in self.lengths
            ]
        config = self.model.configuration()
        self.batches = [
            packed_batch_of(each, config)
            if self.is_packed
            else batch_of(each, config, self.model.head)
            for each in self.lengths
        ]

    def case(self, name: str, size: str) -> Case:
        partial, is_cpu = functools.partial, self.setup.device.type == "cpu"
        contenders: dict[str, Callable[[], Contender]] = dict.fromkeys(OURS, self.ours)
        contenders |= {"eager": self.plain, "autocast": partial(self.plain, autocast=True)}
        if liger := liger_for(self.model.configuration().model_type, self.setup.device):
            contenders["liger"] = partial(self.plain, autocast=True, patch=liger)
        contenders[FLOOR] = lambda: floor_of(self.model.build(), self.batches, self.setup)
        on_request: dict[str, Callable[[], Contender]] = {
            AT_O2: partial(self.ours, opt_level="O2"),
            NORMS_ONLY: partial(self.ours, fuse_norms),
            "compiled": partial(self.plain, compiled=True),
            "compiled autocast": partial(self.plain, compiled=True, autocast=True),
        }
        if is_cpu and has_matrix_hardware(self.setup.dtype):  # autocast is then the faster peer
            on_request["eager"] = contenders.pop("eager")
        contenders |= {name: make for name, make in on_request.items() if name in self.setup.only}
        rounds = -(-_CPU_STEPS // len(self.batches)) if is_cpu else None
        return Case(name, size, contenders, self.plain, rounds=rounds)

    def ours(self, change: Callable[[Any], Any] = fuse, **options: Any) -> Contender:
        model = change(self.model.build().to(self.setup.device))
        optimizer = FusedAdam(_trained(model), lr=_LR, weight_decay=0.01)
        if self.setup.dtype == torch.float16:
            options["loss_scale"] = _LOSS_SCALE
        mp = MixedPrecision(model, optimizer, dtype=self.setup.dtype, **options)

        def update(loss: Tensor) -> None:
            mp.backward(loss)
            if self.trains:
                mp.step()
            else:
                optimizer.zero_grad()

        return self._contender(model, optimizer, lambda batch: model(**batch).loss, update)

    def plain(self, compiled: bool = False, autocast: bool = False, patch: Any = None) -> Contender:
        kind, dtype = self.setup.device.type, self.setup.dtype
        model = self.model.build().to(self.setup.device)
        patches = patch(model) if patch else contextlib.nullcontext
        call = torch.compile(model) if compiled else model
        optimizer = torch.optim.AdamW(_trained(model), lr=_LR, weight_decay=0.01, fused=True)
        scaler = torch.amp.GradScaler(
            kind, _LOSS_SCALE, enabled=autocast and dtype == torch.float16
        )
        # With no instructions for its dtype, autocast takes minutes a step. It is only weighed.
        is_slow = autocast and kind == "cpu" and not has_matrix_hardware(dtype)

        def forward(batch: Batch) -> Any:
            if compiled and len(self.batches) > 1:  # or the second length would be compiled anew
                batch = {name: tensor.clone() for name, tensor in batch.items()}
                for name in (name for name in batch if batch[name].dim() > 1):
                    torch._dynamo.maybe_mark_dynamic(batch[name], 1)
            products = ProductsInFp32() if is_slow else contextlib.nullcontext()  # type: ignore[no-untyped-call]
            with torch.autocast(kind, dtype, enabled=autocast), products, patches():
                return call(**batch).loss

        def update(loss: Tensor) -> None:
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

        return self._contender(model, optimizer, forward, update)._replace(too_slow=is_slow)

    def _contender(
        self,
        model: Any,
        optimizer: torch.optim.Optimizer,
        forward: Callable[[Batch], Tensor],
        update: Callable[[Tensor], None],
    ) -> Contender:
        batches = [{k: v.to(self.setup.device) for k, v in each.items()} for each in self.batches]
        first, *others = (functools.partial(lambda b: update(forward(b)), each) for each in batches)

        def results() -> list[Tensor]:
            """The loss, without dropout."""
            with torch.no_grad():
                loss = model.eval()(**batches[0]).loss
            model.train()
            return [loss]

        def held_bytes() -> int:
            params = list(model.parameters())
            state = [value for each in optimizer.state.values() for value in each.values()]
            tensors = *params, *(param.grad for param in params), *state
            storages = [each.untyped_storage() for each in tensors if isinstance(each, Tensor)]
            return sum({each.data_ptr(): each.nbytes() for each in storages}.values())

        return Contender(
            first,
            results if self.trains else None,
            held_bytes=held_bytes if self.trains else None,
            other_batches=others,
            forward=functools.partial(forward, batches[0]),
        )


def _trained(model: Any) -> list[Tensor]:
    return [param for param in model.parameters() if param.requires_grad]


def _shrunk(lengths: Tensor) -> Tensor:
    """An eighth of the rows, and much shorter ones."""
    return lengths[: -(-len(lengths) // 8)] // (32 if lengths.max() >= 1024 else 4) + 2

"""Whole training steps of Hugging Face BERTs with random weights."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from halfstep.amp import MixedPrecision
from halfstep.normalization import fuse_norms
from halfstep.optimizers import FusedAdam
from halfstep.xentropy import cross_entropy, linear_cross_entropy
from tools.benchmark.case import OURS, Case, Contender, Setup

_LR = 1e-5
_LOSS_SCALE = 1024.0  # static, so that no timed step is a skipped one


class Bert(nn.Module):
    """A model and its batch. ``fused`` takes halfstep's norms and losses, else the model's own."""

    def __init__(self, setup: Setup, masked_lm: bool, fused: bool) -> None:
        super().__init__()
        torch.manual_seed(0)
        layers, width, shape = (12, 768, (8, 128)) if masked_lm else (6, 384, (12, 32))
        if setup.quick:
            layers, width, shape = 1, 64, (2, 16)
        config = transformers.BertConfig(
            vocab_size=setup.pick(101, 30522, 30522),
            num_hidden_layers=layers,
            hidden_size=width,
            intermediate_size=4 * width,
            num_attention_heads=width // 64,
        )
        head = "BertForMaskedLM" if masked_lm else "BertForSequenceClassification"
        self.model: Any = getattr(transformers, head)(config).to(setup.device)
        self.masked_lm, self.fused = masked_lm, fused
        tokens = torch.randint(config.vocab_size, shape)
        labels = tokens.where(torch.rand(shape) < 0.15, -100) if masked_lm else tokens[:, 0] % 2
        self.tokens, self.labels = tokens.to(setup.device), labels.to(setup.device)
        if fused:
            fuse_norms(self)

    def forward(self) -> Tensor:
        if not self.fused:
            loss: Tensor = self.model(self.tokens, labels=self.labels).loss
            return loss
        if not self.masked_lm:
            return cross_entropy(self.model(self.tokens).logits, self.labels)
        head = self.model.cls.predictions
        hidden = head.transform(self.model.bert(self.tokens).last_hidden_state)
        weight, bias = head.decoder.weight, head.decoder.bias
        return linear_cross_entropy(hidden, weight, self.labels, linear_bias=bias)


def cases(setup: Setup) -> Iterator[Case]:
    for masked_lm in (True, False):
        plain = functools.partial(_plain, setup, masked_lm)
        contenders: dict[str, Callable[[], Contender]] = {
            name: functools.partial(_ours, setup, masked_lm) for name in OURS
        }
        contenders["eager"] = plain
        if masked_lm:
            contenders["compiled"] = functools.partial(plain, compiled=True)
        if setup.device.type == "cuda" or not masked_lm:  # minutes a step for BERT-base on a CPU
            contenders["autocast"] = functools.partial(plain, autocast=True)
        if setup.device.type == "cuda":
            contenders["compiled autocast"] = functools.partial(plain, compiled=True, autocast=True)
        name = "BERT-base masked-LM step" if masked_lm else "6-layer BERT classifier step"
        yield Case(name, "8 x 128" if masked_lm else "width 384, 12 x 32", contenders, plain)


def _ours(setup: Setup, masked_lm: bool) -> Contender:
    model = Bert(setup, masked_lm, fused=True)
    optimizer = FusedAdam(model.parameters(), lr=_LR, weight_decay=0.01)
    mp = MixedPrecision(model, optimizer, "O2", dtype=setup.dtype, loss_scale=_LOSS_SCALE)

    def step() -> None:
        mp.backward(model())
        mp.step()

    return _contender(model, step)


def _plain(
    setup: Setup, masked_lm: bool, compiled: bool = False, autocast: bool = False
) -> Contender:
    model = Bert(setup, masked_lm, fused=False)
    forward = torch.compile(model) if compiled else model
    optimizer = torch.optim.AdamW(model.parameters(), lr=_LR, weight_decay=0.01, fused=True)
    kind = setup.device.type
    scaler = torch.amp.GradScaler(kind, _LOSS_SCALE, enabled=autocast)

    def step() -> None:
        with torch.autocast(kind, setup.dtype, enabled=autocast):
            loss = forward()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    return _contender(model, step)


def _contender(model: Bert, step: Callable[[], None]) -> Contender:
    def results() -> list[Tensor]:
        """Return the loss without dropout. Also take a step, to allocate the optimizer's state."""
        with torch.no_grad():
            loss = model.eval()()
        model.train()
        step()
        return [loss]

    return Contender(step, results)

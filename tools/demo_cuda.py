"""Fine-tunes BERT in fp16 at O1 on a cuda device, on the kernels and then on the PyTorch path.

    python tools/demo_cuda.py [OPTIONS OF examples/finetune_bert.py]

It takes a GPU if there is one, else the simulated device. It fails if one of the five packages
launched no kernel, or if the two runs' losses differ by over 0.5%.
"""

import contextlib
import io
import os
import re
import runpy
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))

import torch
from torch import Tensor

import halfstep
from halfstep.amp import MixedPrecision
from halfstep.models.layers.attention import mixer
from halfstep.models.layers.attention.kernel import KernelRoute
from halfstep.models.layers.attention.route import Settings
from halfstep.models.layers.packing import Packing
from halfstep.models.ops import attention_torch
from halfstep.models.ops.attention import AttentionOperands
from tools.launches import count_launches, describe_launches
from tools.simulated_cuda import is_simulated, simulating_environment

EXAMPLE = Path(__file__).resolve().parents[1] / "examples/finetune_bert.py"
# The packages whose ops the example calls. This is not the list of all packages.
MUST_LAUNCH = ("amp", "models", "normalization", "optimizers", "xentropy")
MOST_GAP = 0.005
_STEPS = 20  # emulated kernels are slow
_TRAINING_ROWS_SHOWN = 5

Losses = dict[str, float]  # by when they were measured


class _KernelsTwin(NamedTuple):
    """The attention kernel's arithmetic and dropout masks, in torch's ops."""

    like: AttentionOperands

    def forward(self, qkv: Tensor, seed: Tensor | None) -> tuple[Tensor, Tensor]:
        return attention_torch.forward(self.like._replace(qkv=qkv, seed=seed))

    def backward(self, qkv: Tensor, seed: Tensor | None, log_sums: Tensor, grad: Tensor) -> Any:
        operands = self.like._replace(qkv=qkv, seed=seed)
        return attention_torch.backward(operands, [log_sums], grad, [True, False])


def _route_with_the_kernels_masks(
    like: Tensor, packing: Packing, settings: Settings, is_eager: bool
) -> KernelRoute:
    """torch's own attention would draw other masks, and the two runs could not be compared."""
    operands = settings.operands(like, packing, None)
    twin: Any = _KernelsTwin(operands)
    return KernelRoute.bind(like, packing, settings) or KernelRoute(twin, operands)


def fine_tune(mode: str, options: Sequence[str]) -> Losses:
    """Run the example, unchanged, in this backend mode."""
    training: list[Tensor] = []
    backward = MixedPrecision.backward

    def noting_backward(mp: MixedPrecision, loss: Tensor, **kwargs: Any) -> None:
        training.append(loss.detach())
        backward(mp, loss, **kwargs)

    has_length = any(option.startswith(("--steps", "--epochs")) for option in options)
    length = [] if has_length else ["--steps", str(_STEPS)]
    with contextlib.ExitStack() as stack:
        output = stack.enter_context(tempfile.TemporaryDirectory())
        stack.callback(halfstep.set_backend, halfstep.set_backend(mode))
        for patch in (
            mock.patch.object(sys, "argv", [str(EXAMPLE), *length, *options, "--output", output]),
            mock.patch.object(sys, "path", [str(EXAMPLE.parent), *sys.path]),
            mock.patch.object(MixedPrecision, "backward", noting_backward),
            mock.patch.object(mixer, "choose_route", _route_with_the_kernels_masks),
        ):
            stack.enter_context(patch)
        printed = stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        runpy.run_path(str(EXAMPLE), run_name="__main__")
    before, after = map(float, re.findall(r"held-out loss \w+: ([^\s,]+)", printed.getvalue()))
    steps = {f"step {number}": loss.item() for number, loss in enumerate(training, start=1)}
    return {"held out, before": before, **steps, "held out, after": after}


def gaps_between(kernels: Losses, pytorch: Losses) -> Losses:
    """Relative to the PyTorch path's loss. A loss that is not finite gives an infinite gap."""
    ours, theirs = (torch.tensor(list(side.values())).double() for side in (kernels, pytorch))
    gaps = ((ours - theirs).abs() / theirs.abs().clamp(min=1e-30)).nan_to_num(torch.inf, torch.inf)
    return dict(zip(kernels, gaps.tolist(), strict=True))


def describe_losses(kernels: Losses, pytorch: Losses) -> str:
    gaps = gaps_between(kernels, pytorch)
    first, *steps, last = gaps
    stride = max(1, len(steps) // _TRAINING_ROWS_SHOWN)
    lines = [f"{'Loss':<20}{'kernels':>9}{'PyTorch':>9}{'gap':>9}"]
    for when in (first, *steps[stride - 1 :: stride], last):
        lines.append(f"  {when:<18}{kernels[when]:>9.4f}{pytorch[when]:>9.4f}{gaps[when]:>9.3%}")
    return "\n".join([*lines, f"The largest gap of all {len(gaps)} is {max(gaps.values()):.3%}."])


def find_failures(launches: Counter[str], kernels: Losses, pytorch: Losses) -> list[str]:
    launched = {path.partition("/")[0] for path in +launches if path.endswith(".cu")}
    failures = [f"{name} launched no kernel" for name in MUST_LAUNCH if name not in launched]
    when, gap = max(gaps_between(kernels, pytorch).items(), key=lambda item: item[1])
    if gap > MOST_GAP:
        failures.append(f"the losses differ by {gap:.2%} ({when}), which is over {MOST_GAP:.1%}")
    return failures


def main() -> None:
    options = sys.argv[1:]
    if {"-h", "--help"} & set(options):
        print(__doc__)
        return
    if not (torch.version.cuda and torch.cuda.is_available()):
        variables = simulating_environment(check=False)
        os.execve(sys.executable, [sys.executable, __file__, *options], variables)
    where = f"the {torch.cuda.get_device_name()}"
    kind = "There is no NVIDIA GPU, so this is" if is_simulated() else "This is a real GPU:"
    print(f"{kind} {where}.", flush=True)

    with count_launches() as launches:
        kernels = fine_tune("native", options)
    pytorch = fine_tune("torch", options)
    print(describe_launches(launches, where), describe_losses(kernels, pytorch), sep="\n")
    if failures := find_failures(launches, kernels, pytorch):
        sys.exit(f"FAILED on {where}: {'; '.join(failures)}")
    print(f"Passed on {where}.")


if __name__ == "__main__":
    main()

"""Prints how closely compact Adam follows float64 Adam, as gradients in a block differ more.

python -m tools.benchmark.compact_error
"""

import torch
from torch import nn

from halfstep.core.optimizer_state.remainder import joined
from halfstep.optimizers import FusedAdam

STEPS, SIZE, LR = 3000, 4096, 1e-3


def compare(decades: int) -> tuple[float, float, float]:
    """Each gradient is normal, with a mean of a third of its deviation. The least is 1e-6."""
    torch.manual_seed(0)
    sizes = 10 ** (decades * torch.rand(SIZE) - 6)
    ours = nn.Parameter((0.02 * torch.randn(SIZE)).bfloat16())
    twin = nn.Parameter(ours.detach().double())
    compact, exact = FusedAdam([ours], LR, compact=True), torch.optim.Adam([twin], LR)

    def weights() -> torch.Tensor:
        return torch.stack([joined(ours.data, compact.state[ours]["remainder"]), twin.data])

    start = last = weights()
    largest = torch.zeros(2)
    for _ in range(STEPS):
        ours.grad = (sizes * (torch.randn(SIZE) + 1 / 3)).bfloat16()
        twin.grad = ours.grad.double()
        compact.step()
        exact.step()
        largest, last = largest.maximum(((now := weights()) - last).abs().amax(1)), now
    moved, expected = last - start
    error = (moved - expected).norm() / expected.norm()
    return float(moved.mean() / expected.mean()), float(error), float(largest[0] / largest[1])


def main() -> None:
    for decades in (0, 2, 6, 12):
        mean, error, largest = compare(decades)
        spread = f"up to 1e{decades}" if decades else "nothing"
        print(f"| {spread} | {mean:.3f} | {error:.1%} | {largest:.2f} |")


if __name__ == "__main__":
    main()

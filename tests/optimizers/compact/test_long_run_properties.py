"""Over thousands of steps compact Adam follows fp32 Adam on average, and makes no wild update.

Each run has many kinds of element side by side in every block, so each is the others' neighbour.
"""

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import bfloat16, float16, nn

from halfstep.core.optimizer_state.remainder import joined
from halfstep.optimizers import FusedAdam
from tests.optimizers.compact.states import KERNEL, SIZE, place_of

pytestmark = pytest.mark.extended

STEPS, KINDS = 2000, 8

# How an element's gradient goes on, as a factor for each step.
COURSES = {
    "steady": lambda step: 1.0,
    "falls": lambda step: 1.0 if step < 30 else 0.03,
    "rises": lambda step: 1e-3 if step < STEPS // 2 else 1.0,
    "stops": lambda step: float(step < 300),
    "rare": lambda step: float(step % 97 == 0),
}


def compare(backend, dtype, kinds, weight, lr, steps=STEPS, **options):
    """A kind is a gradient's size, its share of noise, and its course.

    Returns how far each kind moved on average, over how far it did with fp32 state.
    """
    ours = nn.Parameter(torch.full((SIZE,), weight, dtype=dtype, device=backend.device))
    twin = nn.Parameter(ours.detach().to("cpu", torch.float64))
    optimizer = FusedAdam([ours], lr, **options, compact=True)
    reference = torch.optim.AdamW([twin], lr, **{"weight_decay": 0.0, **options}, fused=True)
    sizes, noise, courses = zip(*kinds, strict=True)
    sizes, noise = torch.tensor(sizes), torch.tensor(noise)

    def both():
        weights = joined(ours.detach(), optimizer.state[ours]["remainder"])
        return torch.stack([weights.cpu().double(), twin.detach()])

    start = last = both()
    largest = torch.zeros(2, dtype=torch.float64)
    for step in range(steps):
        factors = sizes * torch.tensor([COURSES[course](step) for course in courses])
        grad = ((torch.randn(SIZE // len(kinds), len(kinds)) * noise + 1) * factors).to(dtype)
        ours.grad, twin.grad = grad.flatten().to(backend.device), grad.flatten().double()
        optimizer.step()
        reference.step()
        largest = largest.maximum(((now := both()) - last).abs().amax(1))
        last = now
    # A weight cannot move by less than one step of its remainder.
    least = max(place_of(last, dtype).max() / 256, 2**-25 if dtype == float16 else 0)
    assert largest[0] <= max(3 * largest[1], largest[1] + least)
    backend.assert_ran(KERNEL)
    moved = (last - start).view(2, -1, len(kinds)).mean(1)
    return (moved[0] / moved[1]).tolist()


def kinds_between(least, most):
    size = st.integers(least, most).map(lambda exponent: 10.0**exponent)
    kind = st.tuples(size, st.sampled_from([0.0, 1.0, 3.0]), st.sampled_from(list(COURSES)))
    return st.lists(kind, min_size=KINDS, max_size=KINDS, unique=True)


@settings(max_examples=3, phases=[Phase.generate])
@given(
    case=st.tuples(st.just(bfloat16), kinds_between(-9, 4))
    | st.tuples(st.just(float16), kinds_between(-4, 3)),
    weight=st.sampled_from([0.0, 0.02]),
    lr=st.sampled_from([1e-3, 2e-5]),
    betas=st.sampled_from([(0.9, 0.999), (0.9, 0.95), (0.95, 0.9995)]),
)
def test_any_mix_of_gradients(backend, case, weight, lr, betas):
    for share in compare(backend, *case, weight, lr, betas=betas):
        assert 0.95 < share < 1.05


def test_neighbours_twelve_decades_apart_on_every_course(backend):
    kinds = [(size, 1.0, course) for size in (1e4, 1e-8) for course in list(COURSES)[1:]]
    for share in compare(backend, bfloat16, kinds, 0.0, 1e-4):
        assert 0.95 < share < 1.05


def test_updates_far_below_a_step_of_the_remainder(backend):
    """They are a thirtieth of it; and for the last kind, which only decays, a 128th."""
    kinds = [(1.0, 1.0, "steady"), (0.0, 0.0, "steady")]
    for share in compare(backend, bfloat16, kinds, 1.5, 2**-20, weight_decay=1 / 6):
        assert 0.95 < share < 1.05


def test_updates_that_fp16_cannot_tell_from_zero(backend):
    for share in compare(backend, float16, [(1.0, 1.0, "steady")], 0.0, 1e-10, steps=1000):
        assert 0.98 < share < 1.02

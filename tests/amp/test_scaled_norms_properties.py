from hypothesis import given
from hypothesis import strategies as st

from tests.amp.reference import check_scaled_norms
from tests.support.compare import DTYPES
from tests.support.layouts import LAYOUTS

layouts = st.sampled_from([lambda tensor: tensor, *LAYOUTS.values()])
shapes = st.lists(st.integers(0, 9), min_size=1, max_size=3) | st.tuples(st.integers(1, 40000))


@given(
    tensors=st.lists(
        st.tuples(shapes, st.sampled_from(DTYPES), layouts, layouts), min_size=1, max_size=5
    ),
    multiplier=st.none() | st.floats(2**-24, 2**10),
    spread=st.sampled_from([1e-6, 1.0, 1e4]),
    stores=st.booleans(),
)
def test_any_list_matches_float64(backend, tensors, multiplier, spread, stores):
    sources, targets = [], []
    for shape, dtype, layout, target_layout in tensors:
        sources.append(layout((backend.randn(*shape) * spread).to(dtype)))
        targets.append(target_layout(backend.randn(*shape)))
    check_scaled_norms(sources, targets if stores else None, multiplier)
    backend.assert_ran("amp/add_tile_sums" if backend.is_cuda else "amp/scaled_norms")

from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from tests.optimizers.reference import check_step, under_way
from tests.support.compare import DTYPES
from tests.support.layouts import LAYOUTS

layouts = st.sampled_from([lambda tensor: tensor, *LAYOUTS.values()])
shapes = st.lists(st.integers(0, 9), min_size=1, max_size=3) | st.tuples(st.integers(1, 20000))


@given(
    tensors=st.lists(
        st.tuples(shapes, st.sampled_from(DTYPES), layouts, layouts), min_size=1, max_size=5
    ),
    options=st.fixed_dictionaries(
        {
            "lr": st.floats(0, 1, allow_subnormal=False),
            "betas": st.tuples(st.floats(0, 0.999), st.floats(0.5, 0.9999)),
            "eps": st.floats(0, 1),
            "weight_decay": st.floats(0, 1),
            "adam_w_mode": st.booleans(),
            "bias_correction": st.booleans(),
            "master_weights": st.booleans(),
        }
    ),
    spread=st.sampled_from([1e-4, 1.0, 1e3]),
)
def test_any_step_matches_float64(backend, tensors, options, spread):
    params = []
    for shape, dtype, layout, grad_layout in tensors:
        params.append(nn.Parameter(layout(backend.randn(*shape, dtype=dtype))))
        params[-1].grad = grad_layout(backend.randn(*shape, dtype=dtype) * spread)
    optimizer = under_way(params, **options)
    check_step(optimizer)
    check_step(optimizer)
    if any(param.numel() for param in params):
        backend.assert_ran("optimizers/adam")

from hypothesis import given
from hypothesis import strategies as st

from tests.normalization.reference import check_norm
from tests.support.compare import DTYPES
from tests.support.layouts import LAYOUTS

dtypes = st.sampled_from(DTYPES)


@given(
    leading=st.lists(st.integers(1, 9), max_size=2),
    width=st.integers(1, 2100) | st.integers(1, 300).map(lambda n: 8 * n),
    dtype=dtypes,
    weight_dtype=st.none() | dtypes,
    bias_dtype=st.none() | dtypes,
    residual_dtype=st.none() | dtypes,
    kind=st.sampled_from(["layer", "rms", "dropout"]),
    layout=st.none() | st.sampled_from(list(LAYOUTS)),
    spread=st.sampled_from([1e-3, 1.0, 100.0]),
)
def test_any_norm_matches_float64(
    backend, leading, width, dtype, weight_dtype, bias_dtype, residual_dtype, kind, layout, spread
):
    def tensor(shape, dtype):
        return None if dtype is None else backend.randn(*shape, dtype=dtype)

    input = tensor((*leading, width), dtype) * spread
    residual = tensor(input.shape, residual_dtype) if kind != "rms" else None
    check_norm(
        backend,
        LAYOUTS[layout](input) if layout else input,
        tensor([width], weight_dtype),
        tensor([width], bias_dtype) if kind != "rms" else None,
        residual=residual,
        p=0.3 if kind == "dropout" and residual is not None else 0.0,
        rms=kind == "rms",
    )

from hypothesis import given
from hypothesis import strategies as st

from tests.support.compare import DTYPES
from tests.support.layouts import LAYOUTS
from tests.xentropy.reference import check_cross_entropy, targets


@given(
    rows=st.integers(1, 40),
    classes=st.integers(1, 70) | st.integers(1, 9000),
    dtype=st.sampled_from(DTYPES),
    weighted=st.booleans(),
    ignored=st.sampled_from([0.0, 0.5, 1.0]),
    reduction=st.sampled_from(["mean", "sum", "none"]),
    smoothing=st.sampled_from([0.0, 0.1, 1.0]),
    layout=st.none() | st.sampled_from(list(LAYOUTS)),
    spread=st.sampled_from([0.01, 1.0, 30.0]),
)
def test_any_loss_matches_float64(
    backend, rows, classes, dtype, weighted, ignored, reduction, smoothing, layout, spread
):
    logits = backend.randn(rows, classes, dtype=dtype) * spread
    check_cross_entropy(
        backend,
        LAYOUTS[layout](logits) if layout else logits,
        targets(backend, (rows,), classes, ignored),
        backend.randn(classes).abs() + 0.1 if weighted else None,
        reduction=reduction,
        label_smoothing=smoothing,
    )

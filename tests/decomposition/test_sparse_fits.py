"""Fits of sparse arrays, against the fits of their dense copies."""

import tracemalloc

import numpy as np
import pytest
from cp_oracles import assert_reported_error, compute_dense, compute_min_congruence
from oracles import draw_gaussian

import tenfold

scipy_sparse = pytest.importorskip("scipy.sparse")


def create_sparse_cp(shape, rank, density=0.3, dtype="float64", seed=0):
    rng = np.random.default_rng(seed)
    factors = [
        np.abs(draw_gaussian(rng, (n, rank))) * (rng.random((n, rank)) < density) for n in shape
    ]
    phases = np.exp(1j * rng.random((shape[1], rank))) if "complex" in dtype else 1
    return tenfold.CP(None, [factors[0], factors[1] * phases, *factors[2:]]).to(dtype=dtype)


def add_sparse_noise(x, level=0.02):
    rng = np.random.default_rng(1)
    return (x + level * draw_gaussian(rng, x.shape) * (rng.random(x.shape) < 0.05)).astype(x.dtype)


X = add_sparse_noise(compute_dense(create_sparse_cp((20, 25, 20), 3)))


@pytest.mark.parametrize("dtype", ["float64", "float32", "complex128"])
@pytest.mark.parametrize("fit_function", [tenfold.cp, tenfold.tucker])
def test_sparse_fit_matches_the_dense_fit(fit_function, dtype):
    x = add_sparse_noise(create_sparse_cp((20, 25, 9, 6), 3, 0.5, dtype).to_dense())
    fit = fit_function(scipy_sparse.coo_array(x), 3)
    assert fit.model.dtype == dtype
    assert assert_reported_error(fit, x) == pytest.approx(fit_function(x, 3).error, rel=1e-3)


@pytest.mark.parametrize("fit_function", [tenfold.cp, tenfold.tucker])
@pytest.mark.parametrize(
    "options",
    [
        {"rtol": 0.1},
        {"max_params": 230},
        {"rank": 3, "nonnegative": True},
        {"rank": 6, "shared": (0, 2)},
    ],
)
def test_options_apply_to_sparse_input(fit_function, options):
    x = X + X.transpose(2, 1, 0) if "shared" in options else X
    fit, dense_fit = fit_function(scipy_sparse.coo_array(x), **options), fit_function(x, **options)
    assert assert_reported_error(fit, x) <= options.get("rtol", 1.02 * dense_fit.error)
    assert fit.model.n_params <= dense_fit.model.n_params
    assert fit.model.shared == dense_fit.model.shared


@pytest.mark.parametrize("fit_function", [tenfold.cp, tenfold.tucker])
def test_pytorch_input_gives_a_pytorch_model(backend, torch, fit_function):
    fit = fit_function(backend.array(X).to_sparse(), 3)
    backend.host(fit.model.arrays[0], "float64")
    assert assert_reported_error(fit, X) == pytest.approx(fit_function(X, 3).error, rel=1e-3)


def test_pydata_input_needs_a_fill_value_of_zero():
    sparse = pytest.importorskip("sparse")
    for array in (sparse.COO(X), sparse.GCXS(X), sparse.DOK(X)):
        assert assert_reported_error(tenfold.cp(array, 3), X) < 0.05
    with pytest.raises(ValueError, match="fill_value 0, not nan"):
        tenfold.cp(sparse.COO.from_numpy(X, fill_value=np.nan), 3)


@pytest.mark.parametrize("fit_function", [tenfold.cp, tenfold.tucker])
def test_exact_empty_and_repeated_entries(fit_function):
    x = compute_dense(create_sparse_cp((12, 10, 11), 2))
    assert assert_reported_error(fit_function(scipy_sparse.coo_array(x), 2), x) < 1e-6
    assert not fit_function(scipy_sparse.coo_array((4, 5, 6)), 2).model.to_dense().any()
    repeated = scipy_sparse.coo_matrix(([1, 2, 4], ([0, 0, 1], [1, 1, 2])), shape=(3, 4))
    for matrix in (repeated, repeated.tocsr()):
        np.testing.assert_allclose(
            fit_function(matrix, 2).model.to_dense(),
            [[0, 3, 0, 0], [0, 0, 4, 0], [0] * 4],
            atol=1e-6,
        )
    assert repeated.nnz == 3


def test_an_uncompressed_mode_stays_whole():
    fit = tenfold.tucker(scipy_sparse.coo_array(X), (3, None, 3))
    assert fit.model.factors[1] is None
    assert assert_reported_error(fit, X) <= 1.001 * tenfold.tucker(X, (3, None, 3)).error


def test_memory_follows_the_stored_entries():
    truth, stride = create_sparse_cp((20, 25, 20), 3), 200
    small = scipy_sparse.coo_array(truth.to_dense())
    coords = tuple(stride * column for column in small.coords)
    x = scipy_sparse.coo_array((small.data, coords), shape=(4000, 5000, 4000))
    tracemalloc.start()
    model, tucker_fit = tenfold.cp(x, 3).model, tenfold.tucker(x, 3)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100e6
    assert tucker_fit.error < 1e-6
    assert (
        compute_min_congruence(tenfold.CP(None, [a[::stride] for a in model.factors]), truth)
        > 0.999
    )


@pytest.mark.parametrize(
    ("call", "error", "expected_message"),
    [
        (lambda x: tenfold.cp(x, 2, observed=X > 0), ValueError, "sparse x takes no observed"),
        (lambda x: tenfold.cp(x, 2, weights=np.abs(X)), ValueError, "sparse x takes no weights"),
        (lambda x: tenfold.cp(x * np.inf, 2), ValueError, r"NaN or an infinity at \("),
        (lambda x: tenfold.tucker(x, 2, memory="100kB"), MemoryError, "sparse data cannot be"),
        (lambda x: tenfold.tensor_ring(x, 2), TypeError, r"only cp\(\) and tucker\(\)"),
    ],
)
def test_invalid_sparse_input_is_named(call, error, expected_message):
    with pytest.raises(error, match=expected_message):
        call(scipy_sparse.coo_array(X))

"""The operations that each library's adapter implements, against NumPy's definitions."""

import numpy as np
import pytest

from tenfold import _backend
from tenfold._linalg import matrix


def draw_values(shape, dtype="float32"):
    generator = np.random.default_rng(0)
    values = generator.standard_normal(shape)
    return (values + 1j * values[::-1] if "complex" in dtype else values).astype(dtype)


@pytest.mark.parametrize(
    ("shape", "axis", "dtype"),
    [
        ((7,), 0, "float32"),
        ((7, 3), 0, "float32"),
        ((7, 2, 3), 0, "complex64"),
        ((3, 7), 1, "complex64"),
    ],
)
def test_scatter_add_sums_repeated_indices(any_backend, shape, axis, dtype):
    values, indices = draw_values(shape, dtype), np.array([4, 0, 4, 2, 4, 0, 5])
    expected = np.zeros((*shape[:axis], 8, *shape[axis + 1 :]), dtype)
    np.add.at(expected, (slice(None),) * axis + (indices,), values)
    for given_indices in (indices, any_backend.array(indices)):
        actual = _backend.scatter_add(any_backend.array(values), given_indices, 8, axis)
        np.testing.assert_allclose(any_backend.host(actual, dtype), expected, atol=1e-6)


def test_updates_return_their_result(any_backend):
    expected, rows = draw_values((5, 2)), draw_values((3, 2)) + 9
    table = _backend.copy_array(any_backend.array(expected))
    table = _backend.set_rows(table, np.array([3, 0, 1]), any_backend.array(rows))
    table = _backend.add_rows(table, np.array([4, 4, 0]), any_backend.array(rows))
    table = _backend.set_flat_entries(table, np.array([5]), -1.0)
    expected[[3, 0, 1]] = rows
    np.add.at(expected, [4, 4, 0], rows)
    expected[2, 1] = -1
    np.testing.assert_allclose(any_backend.host(table, "float32"), expected, rtol=1e-6)


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_matrix_kernels_take_a_batch(any_backend, dtype):
    factors = draw_values((3, 4, 9), dtype)
    grams = factors @ factors.conj().mT
    grams[1, 2, 2] *= -1
    batch, right_sides = any_backend.array(grams), draw_values((4, 2), dtype)

    lower, is_definite = map(any_backend.host, matrix.factorize_cholesky(batch))
    assert is_definite.tolist() == [True, False, True]
    np.testing.assert_allclose((lower @ lower.conj().mT)[::2], grams[::2], atol=1e-4)
    assert matrix.compute_cholesky(batch[1, ...]) is None

    solution = any_backend.host(matrix.solve_left(batch, any_backend.array(right_sides)), dtype)
    np.testing.assert_allclose(grams @ solution - right_sides, 0, atol=1e-4)

    values, vectors = map(any_backend.host, matrix.diagonalize_hermitian(batch))
    assert (np.diff(values) >= 0).all()
    np.testing.assert_allclose(grams @ vectors, vectors * values[:, None, :], atol=1e-4)

    expected = grams + 0.5 * np.einsum("bii->b", grams)[:, None, None] * np.eye(4)
    np.testing.assert_allclose(
        any_backend.host(matrix.add_damping(batch, 0.5)), expected, atol=1e-4
    )


def test_float64_is_refused_where_the_device_lacks_it(any_backend):
    values = any_backend.array(np.arange(3, dtype="int32"))
    widest = "float64" if any_backend.has_float64 else "float32"
    assert _backend.get_dtype_name(_backend.as_floating("x", values)) == widest
    assert _backend.get_dtype_name(_backend.to_double(_backend.cast(values, "float32"))) == widest
    assert _backend.move_array(values, np, dtype="float64").tolist() == [0.0, 1.0, 2.0]
    if not any_backend.has_float64:
        with pytest.raises(TypeError, match="float64 is not available"):
            _backend.cast(values, "float64")
        with pytest.raises(TypeError, match="float64 is not available"):
            _backend.move_array(np.ones(3), any_backend.xp, any_backend.device)


@pytest.mark.parametrize("is_enabled", [False, True])
def test_host_offload_follows_the_switch(any_backend, is_enabled):
    @_backend.run_on_host_if_needed
    def double_values(values):
        return {"values": [2 * values], "is_numpy": isinstance(values, np.ndarray)}

    with _backend.set_host_offload(is_enabled):
        result = double_values(any_backend.array(np.ones(3, "float32")))
        is_large_on_host = _backend.should_compute_on_host(
            any_backend.array(np.ones(1 << 18, "f4"))
        )
    is_always_numpy = any_backend.name == "numpy" or not any_backend.has_float64
    is_strict = any_backend.name in ("strict", "simulated-gpu")
    assert result["is_numpy"] == (is_always_numpy or (is_enabled and not is_strict))
    assert any_backend.host(result["values"][0], "float32").tolist() == [2, 2, 2]
    assert is_large_on_host == (not any_backend.has_float64)


def test_full_precision_suspends_and_restores_torch_settings(backend, torch):

    values = draw_values((64, 64))
    x = backend.array(values)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(x.device.type, torch.bfloat16):
            with _backend.use_full_precision():
                with _backend.use_full_precision():
                    pass
                assert torch.get_float32_matmul_precision() == "highest"
                product = x @ x
            assert (x @ x).dtype == torch.bfloat16
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
    np.testing.assert_allclose(backend.host(product, "float32"), values @ values, atol=1e-4)


def test_a_long_single_precision_column_is_normalized(any_backend):
    column = any_backend.array(np.full((600_000, 1), 273.15, "float32"))
    basis = any_backend.host(matrix.orthonormalize_columns(column)).astype("float64")
    assert np.sum(basis**2) == pytest.approx(1, abs=2e-5)

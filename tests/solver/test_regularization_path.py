"""The regularization path against direct solutions of the penalised normal equations."""

import numpy as np
import pytest

from tenfold._solver.regularization_path import RegularizationPath


@pytest.mark.parametrize("is_diagonal", [False, True])
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_path_meets_error_and_penalty_bounds(backend, dtype, is_diagonal):
    generator = np.random.default_rng(0)

    def draw_matrix(*shape):
        values = generator.standard_normal((*shape, 2)) @ [1, 1j]
        return values if dtype == "complex128" else values.real.copy()

    data, design, current = draw_matrix(6, 20), draw_matrix(4, 20), 0.1 * draw_matrix(6, 4)
    root = np.diag([1.0, 2.0, 0.5, 3.0]).astype(dtype) if is_diagonal else draw_matrix(4, 4)
    h, q, f = design @ design.conj().T, root @ root.conj().T, data @ design.conj().T
    penalty = np.diag(q).real.copy() if is_diagonal else q
    path = RegularizationPath(*map(backend.array, (h, penalty, f, current)))

    def solve(weight):
        return backend.host(path.solve(weight), dtype)

    def compute_squared_error(x):
        return np.linalg.norm(data - x @ design) ** 2

    np.testing.assert_allclose(solve(0.7), f @ np.linalg.inv(h + 0.7 * q), atol=1e-10)
    max_error = (compute_squared_error(solve(0.0)) + np.linalg.norm(data) ** 2) / 2
    weight = path.find_weight_within_error(max_error - compute_squared_error(current))
    assert 0.999 * max_error < compute_squared_error(solve(weight)) <= max_error
    max_penalty = 0.3 * np.linalg.norm(solve(0.0) @ root) ** 2
    bounded = solve(path.find_weight_within_penalty(max_penalty))
    assert 0.99 * max_penalty < np.linalg.norm(bounded @ root) ** 2 <= max_penalty

"""Rank selection on planted models, and its diagnostics against their definitions."""

import numpy as np
import pytest
from cp_oracles import assert_reported_error, compute_dense, create_random_cp
from oracles import add_noise, compute_full_tensor, compute_relative_error, make_random_tucker

import tenfold
from tenfold import select_rank
from tenfold._decomposition.diagnostics import compute_agreement, compute_core_consistency

TRUTH = create_random_cp((14, 12, 10), 3, nonnegative=True)
X = add_noise(compute_dense(TRUTH), 0.05)


def test_planted_rank_is_selected_with_missing_entries():
    x = np.where(np.random.default_rng(0).random(X.shape) < 0.2, np.nan, X * 1e80)
    selection = select_rank(x, max_rank=5, nonnegative=True)
    assert selection.rank == selection.fit.model.rank == 3
    mask = ~np.isnan(x)
    assert assert_reported_error(selection.fit, x) < compute_relative_error(
        X[mask], TRUTH.to_dense()[mask]
    )
    assert min(factor.min() for factor in selection.fit.model.factors) >= 0
    assert [score.rank for score in selection.table] == [1, 2, 3, 4, 5]
    selected, largest = selection.table[2], selection.table[4]
    assert largest.error < selected.error < selected.validation_error < 0.06
    assert largest.agreement < 0.9 < selected.agreement
    assert largest.core_consistency < 0.9 < selected.core_consistency
    assert str(selection).splitlines()[3].split()[:3] == ["*", "3", "111"]
    assert not selection.fit.notes


def test_exact_data_selects_the_lowest_exact_rank(backend):
    x = compute_dense(create_random_cp((7, 6, 5), 2))
    selection = select_rank(backend.array(x), max_rank=3, max_iter=40)
    assert selection.rank == 2
    backend.host(selection.fit.model.weights, "float64")


@pytest.mark.parametrize(("rank", "shared"), [((2, 4, 3), ()), ((3, 2, 3), [(0, 2)])])
def test_tucker_ranks_are_selected_per_mode(rank, shared):
    x = add_noise(compute_full_tensor(make_random_tucker((15, 14, 15), rank, shared)), 0.05)
    selection = select_rank(x, "tucker", 5, shared=shared)
    assert selection.rank == selection.fit.model.rank == rank
    assert selection.fit.model.shared == tuple(shared)
    assert assert_reported_error(selection.fit, x) < 0.05


def test_limits_are_reported():
    assert "max_rank=2 may be too low" in select_rank(X, max_rank=2).fit.notes[0]
    selection = select_rank(X, max_time=0)
    assert (len(selection.table), selection.fit.status) == (1, tenfold.Status.TIME_LIMIT)


def test_core_consistency_matches_the_least_squares_core():
    model = TRUTH.normalize()
    factors = [factor * model.weights ** (1 / 3) for factor in model.factors]
    core = np.linalg.lstsq(np.kron(np.kron(*factors[:2]), factors[2]), X.ravel())[0]
    expected = 1 - np.sum((core - np.eye(27)[[0, 13, 26]].sum(axis=0)) ** 2) / 3
    assert 1 - compute_core_consistency(model, X - model.to_dense()) == pytest.approx(1 - expected)


def test_agreement_ignores_the_order_and_signs_of_components():
    identity = np.eye(3)
    rotated = np.array([[0, -1, 0], [0.6, 0, 0], [0.8, 0, 1]])
    left = tenfold.CP(None, [identity] * 3)
    right = tenfold.CP(None, [rotated, *[identity[:, [1, 0, 2]]] * 2])
    assert compute_agreement([left, right]) == pytest.approx(0.6)


@pytest.mark.parametrize(
    ("options", "error", "expected_message"),
    [
        ({"format": "ring"}, ValueError, "format must be one of 'cp', 'tucker'"),
        ({"max_rank": 0}, ValueError, "max_rank must be at least 1"),
        ({"max_rank": (2, 2, 2)}, TypeError, "max_rank must be an integer"),
        ({"format": "tucker", "n_init": 2}, ValueError, "takes no n_init"),
        ({"weights": -np.abs(X)}, ValueError, "weights must be finite and non-negative"),
        ({"x": np.ones((3, 3))}, ValueError, "at least 10 observed entries, not 9"),
    ],
)
def test_invalid_arguments_are_named(options, error, expected_message):
    with pytest.raises(error, match=expected_message):
        select_rank(**{"x": X} | options)

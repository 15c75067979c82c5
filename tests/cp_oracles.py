"""Synthetic CP models, and dense computations by the definition."""

import itertools
import string

import numpy as np
from oracles import draw_gaussian

import tenfold
from tenfold._backend import to_host


def contract_cp(weights, factors):
    letters = string.ascii_lowercase[: len(factors)]
    arrays = [to_host(array) for array in (weights, *factors)]
    arrays = [array.astype(np.result_type(array, np.float64)) for array in arrays]
    return np.einsum(f"z,{','.join(letter + 'z' for letter in letters)}->{letters}", *arrays)


def compute_dense(model):
    return contract_cp(model.weights, model.factors)


def create_random_cp(shape, rank, shared=(), seed=0, dtype="float64", nonnegative=False):
    rng = np.random.default_rng(seed)
    factors = [draw_gaussian(rng, (size, rank), dtype) for size in shape]
    factors = [np.maximum(factor + 0.5, 0) for factor in factors] if nonnegative else factors
    for group in shared:
        for mode in group:
            factors[mode] = factors[group[0]]
    weights = rng.uniform(1, 2, rank) * (1 if nonnegative else (-1) ** np.arange(rank))
    return tenfold.CP(weights.astype(dtype), factors, shared)


def create_collinear_cp(shape, rank, cosine, seed=0):
    rng = np.random.default_rng(seed)
    mixing = np.linalg.cholesky(cosine + (1 - cosine) * np.eye(rank)).T
    bases = [np.linalg.qr(rng.standard_normal((size, rank)))[0] for size in shape]
    return tenfold.CP(None, [basis @ mixing for basis in bases])


def create_border_rank_tensor(size=6, noise=0.0):
    """A tensor of rank 3 that is a limit of tensors of rank 2."""
    rng = np.random.default_rng(0)
    pairs = [np.linalg.qr(rng.standard_normal((size, 2)))[0] for _ in range(3)]
    x = contract_cp(
        np.ones(3), [pair[:, row] for pair, row in zip(pairs, np.eye(3, dtype=int), strict=True)]
    )
    return x + noise * x.std() * rng.standard_normal(x.shape)


def compute_min_congruence(model, expected):
    """The least product of cosines between matched components, under the best matching."""
    cosines = 1
    for left, right in zip(model.factors, expected.factors, strict=True):
        left, right = (to_host(a) / np.linalg.norm(to_host(a), axis=0) for a in (left, right))
        cosines = cosines * np.abs(left.conj().T @ right)
    rows = range(model.rank)
    return max(cosines[rows, order].min() for order in itertools.permutations(rows))


def assert_reported_error(fit, x, weights=1.0):
    """Return the weighted relative error, after checking that the fit reports it."""
    x = np.asarray(x, np.result_type(x.dtype, np.float64))
    peak = np.nanmax(np.abs(x)) or 1.0
    model = fit.model
    dense = compute_dense(model) if isinstance(model, tenfold.CP) else to_host(model.to_dense())
    residual, data = (np.nansum(weights * np.abs(a / peak) ** 2) for a in (x - dense, x))
    error = np.sqrt(residual / (data or 1.0))
    eps = np.finfo(to_host(model.arrays[0]).dtype).eps
    assert abs(fit.error - error) <= 1e-4 * error + 16 * eps
    return error

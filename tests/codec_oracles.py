"""Inputs for the codec's tests, and checks of its guarantees by their definitions."""

import math
from fractions import Fraction

import numpy as np


def create_field(shape, seed=0, noise=0.02):
    """A smooth random field in about [-2, 2], with a little white noise."""
    generator = np.random.default_rng(seed)
    grids = np.meshgrid(*(np.linspace(0, 1, size) for size in shape), indexing="ij", sparse=True)
    x = noise * generator.standard_normal(shape)
    for octave in range(1, 7):
        phase = sum(generator.normal(0, 4 * octave) * grid for grid in grids)
        x += np.sin(phase + generator.random()) / octave
    return x


def compute_rmse(x, y):
    return math.sqrt(np.mean((np.asarray(x, float) - np.asarray(y, float)) ** 2))


def assert_within_bound(x, y, atol=None, rmse=None):
    """All that `encode` promises, in exact arithmetic where the array is small."""
    assert (y.shape, y.dtype, np.ma.isMaskedArray(y)) == (x.shape, x.dtype, np.ma.isMaskedArray(x))
    mask = np.ma.getmaskarray(x)
    np.testing.assert_array_equal(np.ma.getmaskarray(y), mask)
    x, y = np.ma.getdata(x)[~mask], np.ma.getdata(y)[~mask]
    is_finite = np.isfinite(x)
    np.testing.assert_array_equal(y[~is_finite], x[~is_finite])
    x, y = x[is_finite], y[is_finite]
    if not len(x):
        return
    assert x.min() <= y.min()
    assert y.max() <= x.max()
    bound = atol if rmse is None else rmse
    if len(x) < 500:
        pairs = zip(x.tolist(), y.tolist(), strict=True)
        errors, bound = (
            np.array([abs(Fraction(a) - Fraction(b)) for a, b in pairs]),
            Fraction(bound),
        )
    else:
        errors = np.abs(x.astype(np.longdouble) - y)
        bound = np.longdouble(bound)
    assert errors.max() <= bound if rmse is None else (errors**2).sum() <= len(x) * bound**2

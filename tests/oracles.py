"""Made-up inputs, and dense computations by the definitions to compare with."""

import math
from functools import reduce

import numpy as np
from hypothesis import strategies as st

import tenfold
from tenfold._backend import to_host

DTYPES = ("float64", "float32", "complex128", "complex64")
dtypes = st.sampled_from(DTYPES)
seeds = st.integers(0, 2**16)


def get_eps(dtype):
    return float(np.finfo(dtype).eps)


def draw_gaussian(rng, shape, dtype="float64"):
    values = rng.standard_normal(shape)
    if np.dtype(dtype).kind == "c":
        values = values + 1j * rng.standard_normal(shape)
    return values.astype(dtype)


def to_double(array):
    array = np.asarray(to_host(array))
    return array.astype(np.result_type(array.dtype, np.float64))


def compute_relative_error(x, y):
    """‖x − y‖ / ‖x‖, at any scale."""
    x, y = to_double(x), to_double(y)
    assert x.shape == y.shape
    peak = np.abs(x).max(initial=0) or 1.0
    return float(
        np.linalg.norm(((x - y) / peak).ravel()) / (np.linalg.norm((x / peak).ravel()) or 1)
    )


def unfold_mode(x, mode):
    return np.moveaxis(x, mode, 0).reshape(x.shape[mode], -1)


def expand_factors(core, factors):
    for mode, factor in enumerate(factors):
        if factor is not None:
            core = np.moveaxis(
                np.tensordot(to_double(factor), to_double(core), axes=(1, mode)), 0, mode
            )
    return to_double(core)


def merge_chain(cores):
    product = to_double(cores[0])
    for core in cores[1:]:
        product = np.tensordot(product, to_double(core), axes=1)
    return product


def compute_full_tensor(model):
    if isinstance(model, tenfold.Tucker):
        return expand_factors(model.core, model.factors)
    if isinstance(model, tenfold.CP):
        columns = zip(
            to_double(model.weights), *(to_double(a).T for a in model.factors), strict=True
        )
        return sum(reduce(np.multiply.outer, vectors) for vectors in columns)
    return np.trace(merge_chain(model.cores), axis1=0, axis2=-1)


def compute_sensitivity(ring):
    cores = list(ring.cores)
    return sum(
        core.shape[1] * np.linalg.norm(merge_chain(cores[n + 1 :] + cores[:n]).ravel()) ** 2
        for n, core in enumerate(cores)
    )


def assert_true_error(fit, x, observed=...):
    actual = compute_relative_error(
        to_double(x)[observed], compute_full_tensor(fit.model)[observed]
    )
    precision = get_eps(to_host(fit.model.entries([[0] * fit.model.ndim])).dtype)
    assert isinstance(fit.error, float)
    assert abs(fit.error - actual) <= 0.01 * actual + 8 * precision
    return actual


def make_random_tucker(shape, rank, shared=(), seed=0, dtype="float64"):
    """`shared` is a list of groups; a rank of None leaves its mode without a factor."""
    rng = np.random.default_rng(seed)
    factors = [
        None if r is None else draw_gaussian(rng, (n, r), dtype)
        for n, r in zip(shape, rank, strict=True)
    ]
    for group in shared:
        for mode in group:
            factors[mode] = factors[group[0]]
    core = draw_gaussian(rng, [r or n for n, r in zip(shape, rank, strict=True)], dtype)
    return tenfold.Tucker(core, factors, shared)


def make_random_ring(shape, bonds, seed=0, dtype="float64"):
    rng, order = np.random.default_rng(seed), len(shape)
    bonds = [bonds] * order if isinstance(bonds, int) else bonds
    return tenfold.TensorRing(
        [
            draw_gaussian(rng, (bonds[n], shape[n], bonds[(n + 1) % order]), dtype)
            for n in range(order)
        ]
    )


def add_noise(x, level, seed=0):
    noise = draw_gaussian(np.random.default_rng(seed + 99), x.shape, x.dtype)
    return x + level * float(np.linalg.norm(x.ravel()) / np.linalg.norm(noise.ravel())) * noise


def make_grid_function(n, order=3):
    axes = np.ix_(*[np.arange(1, n + 1) / n] * order)
    return 1 / sum((k + 1) * axis for k, axis in enumerate(axes))


def make_image(height=48, width=40, channels=3, seed=0):
    """8-bit pixels with smooth shading, edges and a little grain."""
    rng = np.random.default_rng(seed)
    y, x = np.ix_(np.linspace(0, 1, height), np.linspace(0, 1, width))
    layers = [np.sin(5 * x * y + 3 * x), (x - 0.4) ** 2 + (y - 0.5) ** 2 < 0.08, x + y > 1.3]
    image = np.stack(layers, axis=-1) @ rng.uniform(-50, 50, (3, channels)) + 128
    return np.clip(image + rng.normal(0, 2, image.shape), 0, 255).astype(np.uint8)


@st.composite
def layouts(draw, max_order=4, max_size=6, partial=True):
    """(shape, rank, shared) with any groups of modes, in any position."""
    order = draw(st.integers(2, max_order))
    labels = [draw(st.integers(0, order - 1)) for _ in range(order)]
    sizes = {label: draw(st.integers(1, max_size)) for label in sorted(set(labels))}
    ranks = {label: draw(st.integers(1, min(size, 3))) for label, size in sizes.items()}
    groups = [tuple(k for k in range(order) if labels[k] == label) for label in sizes]
    for label, group in zip(sizes, groups, strict=True):
        if partial and len(group) == 1 and draw(st.integers(0, 4)) == 4:
            ranks[label] = None
    shared = sorted(group for group in groups if len(group) > 1)
    return tuple(sizes[label] for label in labels), tuple(ranks[label] for label in labels), shared


@st.composite
def tuckers(draw, shape=None):
    if shape is None:
        layout = draw(layouts())
    else:
        layout = shape, [draw(st.sampled_from([None, 1, 2, 3])) for _ in shape], []
    return make_random_tucker(*layout, seed=draw(seeds), dtype=draw(dtypes))


@st.composite
def rings(draw, shape=None):
    shape = shape or draw(st.lists(st.integers(1, 5), min_size=2, max_size=5))
    return make_random_ring(
        shape, [draw(st.integers(1, 3)) for _ in shape], draw(seeds), draw(dtypes)
    )


def models(shape=None):
    return tuckers(shape) | rings(shape)


def compute_term_bound(model):
    """A bound on the terms that make up the tensor, against which rounding is judged."""
    arrays = model.cores if isinstance(model, tenfold.TensorRing) else [model.core, *model.factors]
    return math.prod(float(np.linalg.norm(to_double(a).ravel())) for a in arrays if a is not None)


def assert_close(actual, expected, model, slack=30):
    actual, expected = to_double(actual), to_double(expected)
    assert actual.shape == expected.shape
    precision = get_eps(to_host(model.entries([[0] * model.ndim])).dtype)
    assert np.linalg.norm((actual - expected).ravel()) <= slack * precision * compute_term_bound(
        model
    )

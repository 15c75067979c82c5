"""Guarantees on drawn inputs with offsets, outliers and block-shaped missing entries."""

import numpy as np
import pytest
from codec_oracles import assert_within_bound, create_field
from cp_oracles import assert_reported_error, compute_dense, create_random_cp
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import add_noise, compute_relative_error, seeds

import tenfold

shapes = st.lists(st.integers(4, 9), min_size=2, max_size=4).map(tuple)
offsets = st.sampled_from([0, 3, -300, 1e5])
scales = st.sampled_from([1, 1e-9, 1e12])
# A fit takes longer than the other cases, so it gets this fraction of the profile's examples.
fewer_examples = settings(max_examples=settings().max_examples // 6)


@st.composite
def perturbed(draw, x):
    """x with an offset, up to three outliers, up to two blocks of NaN, and a scale."""
    rng = np.random.default_rng(draw(seeds))
    x = x + draw(offsets)
    count = draw(st.integers(0, 3))
    x.flat[rng.integers(x.size, size=count)] += rng.choice([-1e4, 30, 1e7], count)
    for _ in range(draw(st.integers(0, 2))):
        starts, lengths = rng.integers(x.shape), rng.integers(1, np.add(x.shape, 1))
        mode = rng.integers(x.ndim)
        lengths[mode] = max(x.shape[mode] // 3, 1)
        x[*map(slice, starts, starts + lengths)] = np.nan
    return x * draw(scales)


@fewer_examples
@given(st.data(), shapes, st.integers(1, 3), seeds, st.booleans(), st.sampled_from(["f4", "f8"]))
def test_cp_reports_its_error_and_beats_a_constant(data, shape, rank, seed, nonnegative, dtype):
    truth = compute_dense(create_random_cp(shape, rank, seed=seed, nonnegative=nonnegative))
    x = data.draw(perturbed(truth)).astype(dtype)
    fit = tenfold.cp(x, rank + 1, nonnegative=nonnegative)
    error = assert_reported_error(fit, x)
    assert fit.model.rank <= rank + 1
    assert not nonnegative or all((array >= 0).all() for array in fit.model.arrays)
    values = x[~np.isnan(x)].astype(float)
    constant = np.full_like(values, max(values.mean(), 0) if nonnegative else values.mean())
    assert error <= 1.05 * compute_relative_error(values, constant) + 100 * np.finfo(dtype).eps
    assert np.abs(fit.model.to_dense()).max() <= 10 * np.abs(values).max()


@fewer_examples
@given(st.data(), shapes, seeds, st.sampled_from([0.3, 1e-2, 1e-5]))
def test_cp_meets_rtol(data, shape, seed, rtol):
    x = data.draw(perturbed(compute_dense(create_random_cp(shape[:3], 2, seed=seed))))
    assert assert_reported_error(tenfold.cp(x, rtol=rtol), x) <= rtol


@settings(max_examples=settings().max_examples // 2)
@given(
    st.data(),
    st.lists(st.integers(3, 24), min_size=1, max_size=3),
    st.sampled_from(["atol", "rmse"]),
    st.sampled_from([1e-7, 1e-3, 0.1, 3]),
    st.sampled_from(["f4", "f8"]),
)
def test_codec_keeps_its_bound_in_every_region(data, shape, kind, fraction, dtype):
    x = data.draw(perturbed(create_field(shape, data.draw(seeds)))).astype(dtype)
    bound = {kind: fraction * float(np.nanmedian(np.abs(x - np.nanmedian(x))))}
    x = np.ma.masked_invalid(x) if data.draw(st.booleans()) else x
    chunks = tuple(data.draw(st.integers(size // 2, size)) for size in shape)
    y = tenfold.decode(stream := tenfold.encode(x, chunks=chunks, **bound))
    assert_within_bound(x, y, **bound)
    region = tuple(data.draw(st.slices(size)) for size in shape)
    np.testing.assert_array_equal(tenfold.decode(stream, region=region), y[region])


@fewer_examples
@given(st.data(), st.lists(st.integers(5, 10), min_size=2, max_size=3), seeds)
def test_table_reports_its_error_and_beats_the_mean(data, shape, seed):
    x = data.draw(perturbed(add_noise(compute_dense(create_random_cp(shape, 2, seed=seed)), 0.2)))
    keys = [f"key{mode}" for mode in range(x.ndim)]
    frame = dict(zip(keys, np.indices(shape).reshape(x.ndim, -1), strict=True))
    fit = tenfold.complete_table(frame | {"value": x.ravel()}, keys, "value", max_iter=300)
    predictions, is_observed = fit.model.predict(frame), ~np.isnan(x.ravel())
    values = x.ravel()[is_observed]
    assert values.min() <= predictions.min() <= predictions.max() <= values.max()
    error = compute_relative_error(values, predictions[is_observed])
    assert fit.error == pytest.approx(error, rel=1e-6, abs=1e-14)
    assert error <= 1.01 * compute_relative_error(values, np.full_like(values, values.mean()))


@given(shapes, seeds, offsets, scales, st.sampled_from([1e-3, 1e-9]), st.booleans(), st.data())
def test_cross_finds_a_block_with_another_level(shape, seed, offset, scale, rtol, is_tucker, data):
    rng = np.random.default_rng(seed)
    x = offset + 1 / sum(np.ix_(*(np.sort(rng.uniform(0.1, 1, 2 * size)) for size in shape)))
    # A block with its own level stands for outliers and gaps, since NaN is an error.
    block = tuple(
        slice(start, start + size) for start, size in zip(rng.integers(shape), shape, strict=True)
    )
    x[block] *= data.draw(st.sampled_from([1, 0, 50]))
    fit = tenfold.cross(
        lambda *indices: scale * x[indices],
        [np.arange(size) for size in x.shape],
        rtol=rtol,
        format="tucker" if is_tucker else "train",
    )
    assert fit.n_evaluations <= x.size
    error = compute_relative_error(scale * x, fit.model.to_dense())
    assert error <= 2 * rtol
    assert fit.status is tenfold.Status.CONVERGED or fit.model.n_params > x.size

"""Every guarantee of `encode`, checked on what `decode` returns."""

import numpy as np
import pytest
from codec_oracles import assert_within_bound, compute_rmse, create_field
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from tenfold._codec import transform_method
from tenfold._codec.api import decode, encode

DTYPES = ["f2", "f4", "f8", ">f4", "i1", "i2", ">i2", "i4", "i8", "u1", "u2", "u4", "u8"]
KINDS = ["atol", "rmse"]


def check_round_trip(x, chunks=None, **bound):
    data = encode(x, chunks=chunks, **bound)
    assert_within_bound(x, decode(data), **bound)
    return data


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", [(3001,), (600, 7), (1, 37, 1, 41), (19, 35, 11), (3,) * 7])
def test_bound_holds_at_every_order(shape, kind):
    x = create_field(shape).astype("f4")
    assert len(check_round_trip(x, **{kind: 0.03})) < x.nbytes / 4


@pytest.mark.parametrize("dtype", DTYPES)
def test_bound_holds_after_rounding_to_each_dtype(dtype):
    x = (create_field((30, 40)) * 20 + 60).astype(dtype)
    check_round_trip(x, atol=2.3)
    check_round_trip(x, rmse=0.7)


def test_rmse_is_nearly_used_up():
    x = create_field((40, 50, 30))
    assert 0.99 * 0.01 < compute_rmse(x, decode(encode(x, rmse=0.01))) <= 0.01


def test_psnr_and_rtol_refer_to_the_whole_array():
    x = create_field((60, 40)) * np.repeat([1, 30], 30)[:, None]
    rmse = compute_rmse(x, decode(encode(x, psnr=60, chunks=(30, 40))))
    assert 60 <= 20 * np.log10(np.ptp(x) / rmse) < 60.5
    y = decode(encode(x, rtol=1e-3, chunks=(30, 40)))
    assert 0.95e-3 < np.linalg.norm(x - y) / np.linalg.norm(x) <= 1e-3


def test_constant_chunks_leave_their_error_to_the_others():
    x = np.concatenate([create_field((30, 40)), np.zeros((90, 40))])
    assert 0.95 * 0.01 < compute_rmse(x, decode(encode(x, rmse=0.01, chunks=(30, 40)))) <= 0.01


def test_rtol_that_a_constant_meets_is_refused_with_the_deviation():
    x = 300 + create_field((20, 20))
    with pytest.raises(ValueError, match=f"standard deviation, {x.std():.4g}"):
        encode(x, rtol=0.01)


@pytest.mark.parametrize("chunks", [None, (25, 60)])
def test_ratio_is_met_closely(chunks):
    x = create_field((50, 60)).astype("f4")
    assert 12 <= x.nbytes / len(encode(x, ratio=12, chunks=chunks)) < 12.6


def test_ratio_that_lossless_coding_meets_is_lossless():
    x = (create_field((30, 30)) * 10).astype("i4")
    np.testing.assert_array_equal(decode(encode(x, ratio=2)), x)


def test_unreachable_ratio_names_one_that_is_reachable():
    x = create_field((10, 10))
    with pytest.raises(ValueError, match="a ratio of") as error:
        encode(x, ratio=1000)
    ratio = float(str(error.value).split()[-1])
    assert x.nbytes / len(encode(x, ratio=ratio)) >= ratio


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("dtype", "bound"), [("f4", 1e-9), ("f8", 0), ("f2", 1e-4), ("i2", 0.001)])
def test_bound_below_the_precision_is_lossless(dtype, bound, kind):
    x = (create_field((30, 40)) * 5).astype(dtype)
    x[0, 0] = -0.0
    assert decode(encode(x, **{kind: bound})).tobytes() == x.tobytes()


@pytest.mark.parametrize("dtype", ["u1", "i8", "f4"])
def test_noise_grows_by_at_most_one_percent(dtype):
    x = np.frombuffer(np.random.default_rng(0).bytes(8000), dtype)
    assert len(check_round_trip(x, atol=0)) <= 1.01 * x.nbytes


@pytest.mark.parametrize("kind", KINDS)
def test_special_entries_return_to_their_indices(kind):
    x = create_field((6, 30, 40)).astype("f4")
    x[:, 5:15, 10:20], x[1, 0, 0], x[2, 1, 1] = np.nan, np.inf, -np.inf
    x[3] = np.nan
    check_round_trip(x, chunks=(1, 30, 40), **{kind: 0.03})
    check_round_trip(np.ma.masked_greater(x, 1), **{kind: 0.03})


@pytest.mark.parametrize("kind", KINDS)
def test_outliers_and_sentinels_cost_few_bytes(kind):
    x = create_field((80, 90)).astype("f4")
    plain_size = len(encode(x, **{kind: 0.02}))
    x[7, 7], x[50:, 60:] = 1e12, -9999
    assert len(check_round_trip(x, **{kind: 0.02})) < 1.1 * plain_size + 60


@pytest.mark.parametrize("kind", KINDS)
def test_constant_background_costs_no_more_than_a_mask(kind):
    x = create_field((60, 70)).astype("f4") + 15
    is_land = create_field((60, 70), seed=1, noise=0) > 0.5
    masked_size = len(encode(np.ma.MaskedArray(x, is_land), **{kind: 0.05}))
    assert len(check_round_trip(np.where(is_land, 0, x), **{kind: 0.05})) < masked_size + 12


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("dtype", "scale"), [("f4", 1e-41), ("f8", 1e-318), ("f4", 1e38), ("f8", 5e307)]
)
def test_subnormal_and_huge_values(dtype, scale, kind):
    x = (create_field((20, 21)) * scale).astype(dtype)
    assert len(check_round_trip(x, **{kind: scale / 20})) < x.nbytes / 3


def test_large_integers_keep_their_low_digits():
    x = (create_field((20, 20)) * 1000).astype("i8") + 2**62
    assert len(check_round_trip(x, atol=5)) < x.nbytes / 6


@pytest.mark.parametrize("shape", [(0,), (3, 0, 2), (1,), (200, 300)])
def test_empty_and_constant_arrays_take_a_few_bytes(shape):
    assert len(check_round_trip(np.full(shape, 0.1), rmse=0)) < 32


def test_low_rank_tensor_is_coded_through_its_factors():
    generator = np.random.default_rng(0)
    rows = generator.standard_normal((40, 3))
    x = np.einsum("ir,jr,kr->ijk", rows, rows, generator.standard_normal((30, 3)))
    # Without factors, white coefficients would need about 7 bits an entry.
    assert len(check_round_trip(x, rmse=0.01)) < x.size / 40


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", ["f4", "u1"])
def test_bound_holds_when_the_decoder_rounds_differently(dtype, kind, monkeypatch):
    x = (create_field((40, 30, 20), noise=0.002) * 40 + 120).astype(dtype)
    bound = {kind: 0.3 if dtype == "f4" else 1.2}
    data, expand = encode(x, **bound), transform_method._expand_core
    calls = []

    def expand_in_double_precision(core, bases, dtype):
        calls.append(dtype)
        return expand(core, bases, np.float64).astype(dtype)

    monkeypatch.setattr(transform_method, "_expand_core", expand_in_double_precision)
    assert_within_bound(x, decode(data), **bound)
    assert calls == [np.float32]


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    arrays.arrays(st.sampled_from(DTYPES), arrays.array_shapes(max_dims=4, max_side=4)),
    st.sampled_from(KINDS),
    st.floats(0, allow_infinity=False) | st.floats(0.01, 100),
)
def test_bound_holds_for_arbitrary_values(x, kind, bound):
    check_round_trip(x, **{kind: bound})

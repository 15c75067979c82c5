"""Complex, boolean and bfloat16 arrays."""

import io

import numpy as np
import pytest
from codec_oracles import assert_within_bound, create_field

import tenfold

WAVE = create_field((30, 40)) + 1j * create_field((30, 40), seed=1)


@pytest.mark.parametrize("dtype", ["c8", ">c16"])
@pytest.mark.parametrize("kind", ["atol", "rmse"])
def test_bound_is_on_the_magnitude_of_the_complex_error(dtype, kind):
    x = np.ma.MaskedArray(WAVE.astype(dtype), np.eye(30, 40))
    x.data.real[10:20] = np.inf
    statistics = tenfold.encode_to(x, file := io.BytesIO(), chunks=(20, 40), **{kind: 0.05})
    y = tenfold.decode(file.getvalue())
    assert y.dtype == x.dtype
    assert_within_bound(x.real, y.real, atol=1)
    is_valid = np.isfinite(x.data) & ~x.mask
    errors = np.abs(x.data[is_valid] - y.data[is_valid])
    error = errors.max() if kind == "atol" else np.sqrt(np.mean(errors**2))
    assert 0.035 < error <= 0.05
    assert statistics.max_error == pytest.approx(errors.max(), rel=1e-4)
    assert statistics.ratio > 5


def test_complex_array_meets_rtol_and_can_be_lossless():
    y = tenfold.decode(tenfold.encode(WAVE, rtol=0.01))
    assert 0.009 < np.linalg.norm(WAVE - y) / np.linalg.norm(WAVE) <= 0.01
    np.testing.assert_array_equal(tenfold.decode(tenfold.encode(WAVE, atol=0)), WAVE)


@pytest.mark.parametrize("bound", [{"atol": 1}, {"psnr": 10}, {"ratio": 4}])
def test_booleans_are_lossless(bound):
    y = tenfold.decode(data := tenfold.encode(x := WAVE.real > 0, **bound))
    np.testing.assert_array_equal(y, x, strict=True)
    assert len(data) < x.size / 8


@pytest.mark.parametrize("x", [WAVE, WAVE.real > 0], ids=["complex", "bool"])
def test_zarr_codec_takes_the_dtype(x):
    zarr = pytest.importorskip("zarr")
    codec = tenfold.codecs.ZarrCodec(atol=0.05)
    array = zarr.create_array({}, data=x, chunks=(25, 25), serializer=codec)
    assert np.abs(array[:] * 1.0 - x).max() <= 0.05


@pytest.mark.parametrize("name", ["x.tfz", "x.zarr"])
def test_command_compresses_a_complex_array(command, name):
    pytest.importorskip("zarr")
    np.save("x.npy", WAVE)
    assert command(f"compress x.npy -o {name} --atol 0.05")["bytes"] < WAVE.nbytes / 10
    command(f"restore {name} -o y.npy")
    assert np.abs(np.load("y.npy") - WAVE).max() <= 0.05


def test_bfloat16_decodes_to_float32(backend):
    if backend.name.startswith("torch"):
        x = backend.array(WAVE.real).bfloat16()
        expected = backend.host(x.float())
    else:
        x = WAVE.real.astype(pytest.importorskip("ml_dtypes").bfloat16)
        expected = x.astype("f4")
    assert_within_bound(expected, tenfold.decode(tenfold.encode(x, atol=0.05)), atol=0.05)
    statistics = tenfold.encode_to(x, io.BytesIO(), ratio=4)
    assert statistics.ratio == 2 * WAVE.size / statistics.nbytes >= 4

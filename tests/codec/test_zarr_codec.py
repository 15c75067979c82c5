"""The codec as a Zarr serializer."""

import numpy as np
import pytest
from codec_oracles import assert_within_bound, create_field

zarr = pytest.importorskip("zarr")

from tenfold.codecs import ZarrCodec  # noqa: E402


@pytest.mark.parametrize("bound", [{"atol": 0.05}, {"rmse": 0.05}])
@pytest.mark.parametrize("fill_value", [0, np.nan])
def test_bound_holds_with_padded_edge_chunks(tmp_path, bound, fill_value):
    x = create_field((33, 20)).astype("f4") + 5
    x[3, 3] = np.nan
    options = {"chunks": (30, 30), "compressors": None, "fill_value": fill_value}
    zarr.create_array(tmp_path, data=x, serializer=ZarrCodec(**bound), **options)
    array = zarr.open_array(tmp_path)
    assert_within_bound(x, array[:], **bound)
    assert array.serializer == ZarrCodec(**bound)
    assert sum(path.stat().st_size for path in tmp_path.glob("c/*/*")) < x.nbytes / 4


def test_fill_value_is_exact_and_no_other_entry_becomes_it():
    x = (create_field((40, 40), noise=0) * 30).astype("i2")
    array = zarr.create_array({}, data=x, serializer=ZarrCodec(atol=3), fill_value=7)
    assert_within_bound(x, array[:], atol=3)
    np.testing.assert_array_equal(array[:] == 7, x == 7)


def test_wrong_arguments_are_refused_when_the_array_is_created():
    with pytest.raises(ValueError, match="exactly one of"):
        ZarrCodec()
    with pytest.raises(TypeError, match="not datetime64"):
        zarr.create_array({}, shape=(4,), dtype="M8[s]", serializer=ZarrCodec(atol=1))

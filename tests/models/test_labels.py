"""Labels align arrays with a model, and survive a model file."""

import datetime

import numpy as np
import pytest

import tenfold

xarray = pytest.importorskip("xarray")

COORDS = {"day": np.arange(4).astype("M8[D]"), "lat": np.arange(5) / 10, "site": list("abc")}
FIELD = xarray.DataArray(np.random.default_rng(0).random((4, 5, 3)), COORDS, tuple(COORDS))


def fit_model(field):
    return tenfold.tucker(field, field.shape).model


@pytest.mark.parametrize("dim", COORDS)
def test_arrays_are_aligned_and_models_in_another_order_are_refused(dim):
    model, reordered = fit_model(FIELD), FIELD.roll({dim: 1}, roll_coords=True)
    assert model.inner(reordered.T) == pytest.approx(float((FIELD**2).sum()))
    expected = model.factors[0] if dim != "day" else np.roll(model.factors[0], 1, axis=0)
    np.testing.assert_allclose(model.transform(reordered.T, "day"), expected, atol=1e-9)
    for operation in (model.inner, model.__sub__, model.__mul__):
        with pytest.raises(ValueError, match=f"order the coordinate '{dim}' differently"):
            operation(fit_model(reordered))


def test_models_of_other_periods_are_combined_by_position():
    later = fit_model(2 * FIELD.assign_coords(day=FIELD.day + np.timedelta64(1, "D")))
    np.testing.assert_allclose((later - fit_model(FIELD)).to_dense(), FIELD)


def test_stacked_dimension_can_be_unstacked_after_loading(tmp_path):
    tenfold.save(tmp_path / "m.npz", fit_model(FIELD.stack(cell=("lat", "site"))))
    xarray.testing.assert_allclose(tenfold.load(tmp_path / "m.npz").to_xarray().unstack(), FIELD)


def test_python_dates_and_numbers_do_not_become_text(tmp_path):
    days, numbers = [datetime.date(2024, 1, k) for k in range(1, 5)], np.arange(3).astype(object)
    tenfold.save(tmp_path / "m.npz", fit_model(FIELD.assign_coords(day=days, site=numbers)))
    loaded = tenfold.load(tmp_path / "m.npz").to_xarray()
    assert loaded.sel(day="2024-01-02", site=1, lat=0) == pytest.approx(float(FIELD[1, 0, 1]))

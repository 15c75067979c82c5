"""Figures show the numbers that they are given, each of them once."""

import io
from pathlib import Path

import numpy as np
import pytest
from cp_oracles import create_random_cp
from oracles import (
    add_noise,
    compute_full_tensor,
    make_grid_function,
    make_image,
    make_random_tucker,
    unfold_mode,
)

import tenfold
from tenfold import plot

pytest.importorskip("matplotlib")


def assert_curves(axes, expected_curves):
    """Check that the axes hold exactly these curves, in this order."""
    for line, expected in zip(axes.lines, expected_curves, strict=True):
        np.testing.assert_allclose(line.get_ydata(), expected, rtol=1e-9)


def get_visible_ticks(axis):
    """Return the position and the text of each labelled tick within the axis limits."""
    axis.figure.savefig(io.BytesIO())
    low, high = axis.get_view_interval()
    ticks = [(tick.get_loc(), tick.label1.get_text()) for tick in axis.get_major_ticks()]
    return [(position, text) for position, text in ticks if low <= position <= high and text]


def test_history_draws_error_and_sensitivity_at_integer_ticks():
    fit = tenfold.cp(make_image(), 2, max_iter=3)
    figure = plot.history(fit)
    for axes, name in zip(figure.axes, ("error", "sensitivity"), strict=True):
        assert_curves(axes, [fit.history[name]])
    assert [text for _, text in get_visible_ticks(figure.axes[0].xaxis)] == ["1", "2", "3"]


@pytest.mark.parametrize("min_error", [0.4999, 0.3, 0.02, 1e-12])
def test_error_ticks_are_plain_numbers_at_any_range(min_error):
    history = {"error": np.geomspace(0.5, min_error, 9).tolist()}
    (axes,) = plot.history(tenfold.Fit(None, min_error, tenfold.Status.CONVERGED, 9, history)).axes
    ticks = get_visible_ticks(axes.yaxis)
    assert 3 <= len(ticks) <= 10
    assert [float(text.replace("\N{MINUS SIGN}", "-")) for _, text in ticks] == pytest.approx(
        [position for position, _ in ticks], rel=1e-9, abs=0
    )


def test_spectrum_keeps_names_as_text():
    model, names = make_random_tucker((5, 6), (3, 3)), ["_x", r"$\bad{$"]
    figure = plot.spectrum(model, names)
    figure.savefig(io.BytesIO())
    assert [text.get_text() for text in figure.axes[0].get_legend().get_texts()] == names
    assert_curves(figure.axes[0], [np.linalg.svd(compute_full_tensor(model))[1][:3]] * 2)


def test_spectrum_of_the_data_goes_beyond_the_fitted_rank():
    x = add_noise(compute_full_tensor(make_random_tucker((20, 6, 5), (2, 2, 2))), 0.1)
    fit = tenfold.tucker(x, 2)
    expected = [
        np.linalg.svd(unfold_mode(compute_full_tensor(fit.model), k))[1][:2] for k in range(3)
    ]
    expected += [np.linalg.svd(unfold_mode(x, k))[1][:12] for k in range(3)]
    assert_curves(plot.spectrum(fit.model, x=x).axes[0], expected)
    assert_curves(plot.summary(fit, x).axes[0], expected)
    x[0, 0, 0] = np.nan
    data_line = plot.spectrum(fit.model, x=x).axes[0].lines[3]
    np.testing.assert_allclose(data_line.get_ydata(), expected[3], rtol=0.1)


def test_loadings_use_the_labels_of_the_data():
    xarray = pytest.importorskip("xarray")
    coords = {
        "sample": ["_a", r"$\bad{$", "c"],
        "wavelength": ("wavelength", [420.0, 410.0, 400.0, 390.0], {"units": "nm"}),
        "day": np.arange("2020-01-01", "2020-01-06", dtype="datetime64[D]"),
    }
    x = xarray.DataArray(create_random_cp((3, 4, 5), 2).to_dense(), coords, list(coords))
    model = tenfold.cp(x, 2).model
    sample, wavelength, day = plot.loadings(model).axes
    assert [text for _, text in get_visible_ticks(sample.xaxis)] == coords["sample"]
    assert wavelength.get_xlabel() == "wavelength (nm)"
    np.testing.assert_array_equal(wavelength.lines[0].get_xdata(), [390, 400, 410, 420])
    np.testing.assert_array_equal(day.lines[0].get_xdata(), coords["day"])
    assert_curves(sample, model.factors[0].T)
    assert_curves(wavelength, model.factors[1][::-1].T)


def test_loadings_skip_uncompressed_modes_and_reject_rings():
    model = make_random_tucker((3, 4, 5), (2, None, 3))
    first, last = plot.loadings(model, max_components=2).axes
    assert_curves(last, model.factors[2].T[:2])
    assert [text for _, text in get_visible_ticks(first.xaxis)] == ["0", "1", "2"]
    with pytest.raises(TypeError, match="must be a CP or Tucker model"):
        plot.loadings(tenfold.tensor_train(compute_full_tensor(model), 2).model)


def test_rank_selection_draws_the_table_and_marks_the_rank():
    table = (
        tenfold.RankScore(1, 10, 0.5, 0.6, 1.0, 0.99),
        tenfold.RankScore(2, 20, 0.1, 0.2, 0.9, 0.98),
        tenfold.RankScore(3, 30, 0.09, 0.3, -50.0, 0.2),
    )
    errors, diagnostics = plot.rank_selection(tenfold.RankSelection(2, None, table)).axes
    assert_curves(errors, [[0.5, 0.1, 0.09], [0.6, 0.2, 0.3], [0, 1]])
    assert_curves(diagnostics, [[0.99, 0.98, 0.2], [1, 0.9, -0.1], [0, 1]])
    assert list(errors.lines[2].get_xdata()) == [2, 2]


def test_tradeoff_has_one_point_per_format_and_tolerance():
    x, rtols = make_grid_function(20), (1e-6, 1e-2)
    lines = plot.tradeoff(x, rtols).axes[0].lines
    (tucker,) = (line for line in lines if line.get_label() == "tucker")
    assert list(tucker.get_ydata()) == [tenfold.tucker(x, rtol=r).model.n_params for r in rtols]


def test_picture_draws_the_data_beside_the_model():
    x = make_image()
    model = tenfold.tucker(x, 2).model
    for axes, expected in zip(
        plot.picture(x, model).axes, (x, compute_full_tensor(model)), strict=True
    ):
        (image,) = axes.images
        np.testing.assert_allclose(image.get_array(), np.clip(expected / x.max(), 0, 1), atol=1e-9)


def test_the_command_writes_a_figure(command):
    np.save("x.npy", make_image())
    command("compress x.npy -o m.npz --rtol 0.1 --plot p.png")
    assert Path("p.png").read_bytes().startswith(b"\x89PNG")


def test_history_of_cross_shows_its_validation_error():
    fit = tenfold.cross(lambda x, y, z: 1 / (x + y + z), [np.arange(1, 9)] * 3)
    assert_curves(plot.history(fit).axes[0], [fit.history["validation"]])

"""Cross approximation against the function's full grid."""

import numpy as np
import pytest
from oracles import compute_full_tensor, compute_relative_error

import tenfold
from tenfold import Status

AXIS = np.arange(1, 41) / 40
FUNCTIONS = {
    "singular corner": lambda x, y, z: 1 / (x + 2 * y + 3 * z),
    "independent of y": lambda x, y, z: np.cos(5 * x * z),
    "complex": lambda x, y, z: np.exp(3j * x * y) / (1 + z + x),
    "tiny": lambda x, y, z: 1e-200 * np.sqrt(x + y * z),
    "zero on most of the grid": lambda x, y, z: np.maximum(x - 0.7, 0) * (y + z) * (z > 0.5),
}
every_format = pytest.mark.parametrize("format", ["train", "tucker"])


class RecordingFunction:
    def __init__(self, function):
        self.function, self.points = function, []

    def __call__(self, *coordinates):
        self.points += map(tuple, np.stack(coordinates, axis=1))
        return self.function(*coordinates)


@every_format
@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_rtol_holds_on_the_full_grid_without_a_repeated_point(format, function):
    recorder = RecordingFunction(function)
    fit = tenfold.cross(recorder, [AXIS] * 3, rtol=1e-8, format=format)
    expected = np.broadcast_to(function(*np.ix_(AXIS, AXIS, AXIS)), (40,) * 3)
    assert compute_relative_error(expected, compute_full_tensor(fit.model)) <= 1e-8
    assert (fit.status, fit.error) == (Status.CONVERGED, None)
    assert fit.validation_error <= 1e-8
    assert len(set(recorder.points)) == len(recorder.points) == fit.n_evaluations < 40**3 / 2


@every_format
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_function_and_model_use_the_library_of_the_grids(backend, format, dtype):
    def function(x, y, z):
        backend.host(x, dtype)
        return 1 / (1 + x + y * z)

    fit = tenfold.cross(function, [backend.array(AXIS.astype(dtype))] * 3, rtol=1e-5, format=format)
    x, y, z = np.ix_(AXIS, AXIS, AXIS)
    assert (
        compute_relative_error(1 / (1 + x + y * z), backend.host(fit.model.to_dense(), dtype))
        <= 1e-5
    )


def test_shared_factor_is_near_the_size_of_a_dense_fit():
    function, options = FUNCTIONS["singular corner"], {"rtol": 1e-11, "shared": (0, 1, 2)}
    fit = tenfold.cross(function, [AXIS] * 3, format="tucker", **options)
    x = function(*np.ix_(AXIS, AXIS, AXIS))
    assert fit.model.shared == ((0, 1, 2),)
    assert compute_relative_error(x, compute_full_tensor(fit.model)) <= 1e-11
    assert fit.model.n_params <= 1.25 * tenfold.tucker(x, **options).model.n_params


def test_mean_in_eighty_dimensions():
    grids = [np.linspace(0, 1, 9 + mode % 3) for mode in range(80)]
    fit = tenfold.cross(lambda *x: np.cos(sum(x)), grids, rtol=1e-10)
    expected = np.prod([np.exp(1j * grid).mean() for grid in grids]).real
    assert fit.model.mean() == pytest.approx(expected, abs=1e-10)
    assert max(fit.model.rank) == 2


def test_integer_grids_stay_integers():
    table = np.random.default_rng(0).random(30)
    fit = tenfold.cross(lambda k, x: table[k] * x, [np.arange(30), AXIS])
    np.testing.assert_allclose(compute_full_tensor(fit.model), np.outer(table, AXIS))


@every_format
@pytest.mark.parametrize(("size", "max_evaluations"), [(12, 10**6), (200, 30_000), (200, 6000)])
def test_noise_never_converges(format, size, max_evaluations):
    def function(x, y, z):
        return np.sin(1e4 * (x + 1) * (y + 2) * (z + 3))

    grids = [np.linspace(0, 1, size)] * 3
    fit = tenfold.cross(function, grids, format=format, max_evaluations=max_evaluations)
    assert fit.status is not Status.CONVERGED
    assert fit.notes
    assert fit.n_evaluations <= max_evaluations


@every_format
def test_limits_end_the_run_unconverged(format):
    def run(**options):
        return tenfold.cross(FUNCTIONS["singular corner"], [AXIS] * 3, format=format, **options)

    assert run(max_time=0).status is Status.TIME_LIMIT
    assert run(callback=lambda fit: fit.model.shape == (40,) * 3).status is Status.STOPPED
    limited = run(max_rank=3)
    assert (max(limited.model.rank), limited.status) == (3, Status.MAX_ITER)


@pytest.mark.parametrize(
    ("function", "options", "expected_message"),
    [
        (lambda x, y: np.where(x == 0.5, np.nan, y), {}, r"nan at the point \(0.5, "),
        (lambda x, y: 1.0, {}, r"shape \(\) .* the point"),
        (lambda x, y: np.stack([x, y]), {}, "one value per point"),
        (np.add, {"max_evaluations": 10}, "max_evaluations must be at least"),
        (np.add, {"shared": (0, 1)}, "needs format='tucker'"),
        (np.add, {"rtol": 1e-17}, "cannot be reached in float64"),
    ],
)
def test_invalid_functions_and_arguments_are_named(function, options, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        tenfold.cross(function, [AXIS] * 2, **options)


@pytest.mark.parametrize("format", ["train", "tucker"])
def test_box_that_random_fibres_miss_is_found_from_validation_entries(format):
    def compute_box(*x):
        return 1 + np.prod([(axis > 6) & (axis < 12) for axis in x], axis=0)

    fit = tenfold.cross(compute_box, [np.arange(16)] * 4, format=format)
    np.testing.assert_allclose(fit.model.to_dense(), compute_box(*np.indices((16,) * 4)))

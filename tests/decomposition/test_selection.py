"""The choice among formats."""

import numpy as np
import pytest
from oracles import (
    add_noise,
    assert_true_error,
    compute_full_tensor,
    make_grid_function,
    make_image,
    make_random_ring,
    make_random_tucker,
)

import tenfold


@pytest.mark.parametrize(
    ("truth", "rtol"),
    [
        (make_random_tucker((30, 25, 20), (3, 3, 3)), 1e-6),
        (make_random_tucker((20, 12, 20, 12), (3, 2, 3, 2), [(0, 2), (1, 3)]), 1e-6),
        (make_random_tucker((25, 25, 25), (3, 4, 3), [(0, 2)]), 1e-6),
        (make_random_ring((4, 5, 4, 5, 4, 5), (1, 3, 3, 3, 3, 3)), 1e-6),
        (make_random_ring((12, 11, 10), 3), 1e-6),
    ],
)
def test_compress_selects_the_generating_format(backend, truth, rtol):
    x = compute_full_tensor(truth)
    fit = tenfold.compress(backend.array(x), rtol=rtol)
    assert assert_true_error(fit, x) <= rtol
    assert fit.model.n_params <= truth.n_params
    assert fit.model.get_summary()["format"] == truth.get_summary()["format"]
    assert getattr(fit.model, "shared", ()) == getattr(truth, "shared", ())
    assert fit.model.n_params == min(
        item.n_params for item in fit.candidates if item.model is not None
    )
    assert {"tucker", "train", "ring"} <= {item.name for item in fit.candidates}


def test_compress_skips_candidates_by_their_lower_bound():
    fit = tenfold.compress(make_grid_function(90), rtol=1e-5)
    skipped = {item.name: item.note for item in fit.candidates if item.model is None}
    assert fit.model.shared == (((0, 1, 2)),)
    assert "at least" in skipped["ring"]


def test_max_params_takes_the_least_error():
    x = make_image()
    fit = tenfold.compress(x, max_params=700)
    assert fit.model.n_params <= 700
    assert assert_true_error(fit, x) <= tenfold.tucker(x, max_params=700).error
    assert fit.error == min(item.error for item in fit.candidates if item.model is not None)


def test_compress_meets_max_params_with_a_shared_model():
    x = make_grid_function(10)
    assert tenfold.compress(x, max_params=11).model.shared == ((0, 1, 2),)
    with pytest.raises(ValueError, match="requires max_params >= 11"):
        tenfold.compress(x, max_params=10)


def test_compress_notes_when_no_model_is_smaller_than_the_data():
    x = np.random.default_rng(0).standard_normal((6, 7, 5))
    assert "no model is smaller" in tenfold.compress(x, rtol=1e-3).notes[0]
    assert not tenfold.compress(add_noise(np.ones((6, 7, 5)), 0.01), rtol=0.1).notes

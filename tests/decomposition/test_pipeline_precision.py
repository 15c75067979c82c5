"""A promised `rtol` holds in single precision, where long sums lose more than that."""

import numpy as np
import pytest
from oracles import assert_true_error

import tenfold


@pytest.mark.parametrize(
    "call", [tenfold.tucker, tenfold.tensor_train, tenfold.cp, tenfold.compress]
)
@pytest.mark.parametrize(("noise", "rtol"), [(0.0, 1e-5), (1e-3, 4e-6)])
def test_rtol_holds_for_nearly_constant_float32_data(call, noise, rtol):
    x = (273.15 + noise * np.random.default_rng(0).standard_normal((3, 400_000))).astype("float32")
    fit = call(x, rtol=rtol)
    assert assert_true_error(fit, x) <= rtol
    assert {item.model.dtype for item in (fit, *fit.candidates) if item.model} == {x.dtype}

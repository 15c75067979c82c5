"""Values read from either model equal those of the dense tensor."""

import copy
import pickle
import tracemalloc

import numpy as np
import oracles
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracles import assert_close, compute_full_tensor, make_random_ring, make_random_tucker, models

from tenfold import TensorRing, Tucker

BOTH = [
    make_random_tucker((6, 5, 6, 4), (2, None, 2, 3), [(0, 2)]),
    make_random_ring((6, 5, 6, 4), (2, 3, 1, 2)),
]
KEYS = [
    np.s_[1],
    np.s_[-1, :, 2:5],
    np.s_[1, 2, 3, 0],
    np.s_[..., 1],
    np.s_[::-1, 4:0:-2],
    np.s_[:, None, 1],
    np.s_[3:3],
    np.s_[[0, 5, 5]],
    np.s_[:, [1, -1], 2],
    np.s_[0, :, [1, 2]],
    np.s_[[0, 1], :, [2, 3]],
    np.s_[[[0], [1]], [1, 2, 3]],
    np.s_[:, np.array([True, False, True, False, False])],
    np.s_[...],
    np.s_[np.eye(6, 5, dtype=bool)],
    np.s_[[]],
    np.s_[:, [[0, 1], [2, 3]]],
    np.s_[[1], :, [2, 3]],
    np.s_[:, 1, ..., [0, 2], :],
    np.s_[2:100, np.int32(1)],
    np.s_[:, 1, None, [0, 2]],
]


@given(models())
def test_dense_norm_and_entries(backend, model):
    x, moved = compute_full_tensor(model), backend.model(model)
    assert_close(backend.host(moved.to_dense(), model.dtype), x, model)
    assert_close(
        backend.host(moved.norm(), np.finfo(model.dtype).dtype), np.linalg.norm(x.ravel()), model
    )
    indices = np.argwhere(np.ones(x.shape))[::-1]
    assert_close(
        backend.host(moved.entries(backend.array(indices)), model.dtype), x.ravel()[::-1], model
    )
    assert tuple(moved.entries(np.zeros((0, model.ndim), int)).shape) == (0,)


@given(models(), st.data())
def test_inner_with_any_model_or_array(backend, first, data):
    second = data.draw(models(first.shape))
    expected = np.vdot(compute_full_tensor(first), compute_full_tensor(second))
    limit = 1e-5 * oracles.compute_term_bound(first) * oracles.compute_term_bound(second)
    for other in (backend.model(second), backend.model(second).to_dense()):
        assert abs(backend.host(backend.model(first).inner(other)) - expected) <= limit


@given(models())
def test_spectrum_is_the_unfoldings(backend, model):
    for mode in range(model.ndim):
        found = backend.host(backend.model(model).spectrum(mode))
        expected = np.linalg.svd(
            oracles.unfold_mode(compute_full_tensor(model), mode), compute_uv=False
        )
        length = max(len(found), len(expected))
        assert_close(*(np.pad(item, (0, length - len(item))) for item in (found, expected)), model)


@pytest.mark.parametrize("model", BOTH)
def test_slicing_follows_numpy(backend, model):
    x, moved = compute_full_tensor(model), backend.model(model)
    for key in KEYS:
        assert_close(backend.host(moved[key], "float64"), x[key], model)


@pytest.mark.parametrize("model", BOTH)
@pytest.mark.parametrize("key", [6, (0, -6), (0,) * 5, 1.5, [0, 9], "a"])
def test_invalid_slices_raise_index_error(model, key):
    with pytest.raises(IndexError):
        model[key]


@pytest.mark.parametrize("model", BOTH)
def test_entries_rejects_invalid_indices(model):
    with pytest.raises(ValueError, match=r"indices\[1\].*out of range"):
        model.entries([[0, 0, 0, 0], [0, 5, 0, 0]])
    with pytest.raises(ValueError, match="negative"):
        model.entries([[0, 0, -1, 0]])
    with pytest.raises(TypeError, match="integers"):
        model.entries([[0.0, 0, 0, 0]])
    with pytest.raises(ValueError, match=r"shape \(m, 4\)"):
        model.entries([0, 0, 0, 0])


@pytest.mark.parametrize(
    "model", [make_random_tucker((10**5,) * 3, (4,) * 3), make_random_ring((10**5,) * 3, 2)]
)
def test_slicing_a_huge_tensor_allocates_only_the_slice(model):
    tracemalloc.start()
    part, picked = model[7, 100:140, ::5000], model[[1, 2], [3, 4], :50]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4_000_000
    np.testing.assert_allclose(
        [part[3, 2], picked[1, 9]], model.entries([[7, 103, 10000], [2, 4, 9]])
    )
    with pytest.raises(MemoryError, match="8 PB"):
        model.to_dense()


@pytest.mark.parametrize("model", BOTH)
@pytest.mark.parametrize(
    ("dtype", "scale"),
    [("float64", 1e200), ("float64", 1e-200), ("float32", 1e25), ("float32", 1e-25)],
)
def test_norm_in_extreme_units(backend, model, dtype, scale):
    found = float((backend.model(model.to(dtype=dtype)) * scale).norm())
    assert found / scale == pytest.approx(
        np.linalg.norm(compute_full_tensor(model).ravel()), rel=1e-5
    )


@pytest.mark.parametrize("model", BOTH)
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_gradients_match_finite_differences(backend, torch, model, dtype):
    def read(*arrays):
        if isinstance(model, Tucker):
            built = Tucker(arrays[0], [arrays[1], None, arrays[1], arrays[2]], (0, 2))
        else:
            built = TensorRing(arrays)
        return (
            built.norm(),
            built.inner(2 * built),
            built.entries([[1, 2, 3, 0]]),
            built[1, 2],
            built.to_dense().sum(),
        )

    arrays = model.cores if isinstance(model, TensorRing) else [model.core, *model.factors[2:]]
    rng = np.random.default_rng(0)
    leaves = [
        backend.array(oracles.draw_gaussian(rng, a.shape, dtype)).requires_grad_() for a in arrays
    ]
    assert torch.autograd.gradcheck(read, leaves, fast_mode=True)


def test_norm_has_a_finite_gradient_at_repeated_columns(backend, torch):
    factor = backend.array(np.ones((4, 2))).requires_grad_()
    Tucker(backend.array(np.eye(2)), [factor, factor], (0, 1)).norm().backward()
    np.testing.assert_allclose(backend.host(factor.grad), 2.0)


@pytest.mark.parametrize("model", BOTH)
def test_models_are_values_and_not_arrays(model):
    for misuse in (
        np.asarray,
        list,
        lambda m: m * np.ones(4),
        lambda m: np.ones(4) * m,
        lambda m: m + np.ones(4),
    ):
        with pytest.raises(TypeError, match=r"to_dense|\.core"):
            misuse(model)
    with pytest.raises(AttributeError):
        model.core = None
    for clone in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert repr(clone) == repr(model)
        np.testing.assert_array_equal(clone.to_dense(), model.to_dense())


@pytest.mark.parametrize("model", BOTH)
def test_conversion_keeps_values_and_sharing(backend, model):
    moved = backend.model(model).to(dtype=backend.xp.complex64)
    assert_close(backend.host(moved.to_dense(), "complex64"), compute_full_tensor(model), moved)
    back = moved.to(xp=np)
    assert (back.n_params, back.nbytes, back.dtype) == (
        model.n_params,
        8 * model.n_params,
        np.complex64,
    )
    with pytest.raises(TypeError, match="imaginary"):
        back.to(dtype=np.float64)
    with pytest.raises(TypeError, match="dtype must be"):
        model.to(dtype=np.int32)
    with pytest.raises(ValueError, match="too large"):
        (model * 1e60).to(dtype="float32")

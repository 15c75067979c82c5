"""Optimisers and built-in losses."""

import io

import numpy as np
import oracles
import pytest
from oracles import compute_full_tensor, compute_relative_error

import tenfold
from tenfold import Status, Tucker, riemann

MANIFOLD = riemann.TuckerManifold((10, 7, 10), (3, 2, 3), shared=(0, 2))
TARGET = MANIFOLD.random_point(1).to_dense()


def create_start(backend, dtype=None):
    return MANIFOLD.random_point(2, xp=backend.xp, device=backend.device, dtype=dtype)


class DerivativeOnlyLoss:
    """A loss with nothing but derivatives, and so without a curvature for the line search."""

    def __init__(self, max_finite_calls=np.inf):
        self.calls, self.max_finite_calls = 0, max_finite_calls

    def value_and_derivatives(self, point):
        self.calls += 1
        value, core, factors = riemann.LeastSquares(TARGET).value_and_derivatives(point)
        return (np.nan if self.calls > self.max_finite_calls else value), core, factors


@pytest.mark.parametrize(
    ("method", "options", "limit"),
    [
        ("cg", {}, 1e-7),
        ("gd", {}, 1e-7),
        ("sgd", {"lr": 0.3, "max_iter": 300}, 1e-5),
        ("adam", {"lr": 0.1, "max_iter": 300}, 1e-3),
    ],
)
@pytest.mark.parametrize("dtype", ["float64", "complex64"])
def test_every_method_finds_the_target(backend, method, options, limit, dtype):
    fit = riemann.minimize(
        riemann.LeastSquares(TARGET), create_start(backend, dtype), method, **options
    )
    assert compute_relative_error(TARGET, backend.host(fit.model.to_dense(), dtype)) < max(
        limit, 200 * oracles.get_eps(dtype)
    )
    assert fit.error is None
    assert fit.loss == min(fit.history["loss"])
    assert fit.model.shared == ((0, 2),)


def test_conjugate_gradients_beat_steepest_descent():
    observed_mask = np.random.default_rng(0).random(TARGET.shape) < 0.35
    near = MANIFOLD.retract(point := MANIFOLD.random_point(1), 0.3 * MANIFOLD.random_tangent(point))
    cg, gd = (
        riemann.minimize(riemann.LeastSquares(np.where(observed_mask, TARGET, np.nan)), near, m)
        for m in ("cg", "gd")
    )
    assert cg.status is gd.status is Status.CONVERGED
    assert cg.iterations < gd.iterations / 2
    assert (np.diff(cg.history["loss"]) < 0).all()
    assert compute_relative_error(TARGET, compute_full_tensor(cg.model)) < 1e-7


@pytest.mark.parametrize("method", ["cg", "gd"])
def test_line_search_without_curvature(backend, method):
    assert (
        compute_relative_error(
            TARGET,
            compute_full_tensor(
                riemann.minimize(DerivativeOnlyLoss(), create_start(backend), method).model
            ),
        )
        < 1e-6
    )


def test_a_pytorch_loss(backend, torch):
    target = backend.array(TARGET)
    fit = riemann.minimize(
        lambda model: torch.log(torch.cosh(model.to_dense() - target)).sum(), create_start(backend)
    )
    assert compute_relative_error(TARGET, compute_full_tensor(fit.model)) < 1e-5


def test_steps_follow_their_formulas(backend):
    loss = riemann.LeastSquares(TARGET)
    for optimiser in (
        riemann.SGD(0.1, momentum=0.8, normalize=True),
        riemann.Adam(0.1, betas=(0.8, 0.9)),
    ):
        point = expected = create_start(backend)
        state, momentum, moment = optimiser.init(point), MANIFOLD.zero_tangent(point), 0.0
        for count in (1, 2, 3):
            point, state = optimiser.step(point, MANIFOLD.gradient(point, loss), state)
            gradient = MANIFOLD.project(
                expected, backend.array(compute_full_tensor(expected) - TARGET)
            )
            momentum = MANIFOLD.project(expected, momentum.to_dense())
            if isinstance(optimiser, riemann.SGD):
                direction = momentum = gradient / gradient.norm() + 0.8 * momentum
            else:
                momentum, moment = (
                    0.8 * momentum + 0.2 * gradient,
                    0.9 * moment + 0.1 * gradient.norm() ** 2,
                )
                direction = momentum / (1 - 0.8**count) / np.sqrt(moment / (1 - 0.9**count))
            expected = MANIFOLD.retract(expected, -0.1 * direction)
        assert (
            compute_relative_error(compute_full_tensor(expected), compute_full_tensor(point)) < 1e-7
        )


@pytest.mark.parametrize(
    "build",
    [
        lambda loss: riemann.SGD(0.1),
        lambda loss: riemann.Adam(0.1),
        riemann.ConjugateGradient,
        riemann.GradientDescent,
    ],
)
def test_a_saved_state_resumes_the_same_run(build, tmp_path):
    loss = riemann.LeastSquares(np.where(TARGET > -0.05, TARGET, np.nan))

    def run_steps(point, state, optimiser):
        for _ in range(3):
            point, state = optimiser.step(point, MANIFOLD.gradient(point, loss), state)
        return point, state

    optimiser = build(loss)
    point, state = run_steps(first := MANIFOLD.random_point(2), optimiser.init(first), optimiser)
    tenfold.save(tmp_path / "point.npz", point)
    np.savez(stream := io.BytesIO(), **state)
    stream.seek(0)
    resumed = run_steps(tenfold.load(tmp_path / "point.npz"), dict(np.load(stream)), build(loss))[0]
    assert (
        compute_relative_error(
            compute_full_tensor(run_steps(point, state, optimiser)[0]), compute_full_tensor(resumed)
        )
        < 1e-12
    )


@pytest.mark.parametrize("method", ["cg", "gd", "sgd", "adam"])
def test_nonfinite_loss_returns_a_finite_point(backend, method):
    fit = riemann.minimize(DerivativeOnlyLoss(max_finite_calls=8), create_start(backend), method)
    assert fit.status is Status.NONFINITE
    assert fit.loss == pytest.approx(np.sum((compute_full_tensor(fit.model) - TARGET) ** 2) / 2)
    assert fit.iterations > 0


def test_a_diverging_run_ends_finite(backend):
    fit = riemann.minimize(
        riemann.LeastSquares(TARGET), create_start(backend, "float32"), "sgd", lr=1e4
    )
    assert fit.status is Status.NONFINITE
    assert np.isfinite(compute_full_tensor(fit.model)).all()


@pytest.mark.parametrize("method", ["cg", "adam"])
def test_minimize_converges_from_a_zero_core_of_excess_rank(backend, method):
    rng = np.random.default_rng(0)
    zero = Tucker(
        np.zeros((5, 4, 5)), [rng.standard_normal((n, r)) for n, r in ((10, 5), (7, 4), (10, 5))]
    )
    fit = riemann.minimize(riemann.LeastSquares(TARGET), backend.model(zero), method, max_iter=300)
    assert compute_relative_error(TARGET, compute_full_tensor(fit.model)) < 0.03


def test_logistic_loss(backend):
    rng = np.random.default_rng(0)
    indices = np.argwhere(rng.random(TARGET.shape) < 0.8)
    scores = 15 * TARGET[tuple(indices.T)]
    loss = riemann.Logistic(indices, 1 / (1 + np.exp(-scores)))
    point = 1e4 * create_start(backend)
    at_point = compute_full_tensor(point)[tuple(indices.T)]
    assert loss(point) == pytest.approx(
        np.sum(np.logaddexp(0, at_point) - at_point / (1 + np.exp(-scores)))
    )
    assert riemann.check_gradient(loss, create_start(backend)).ok
    near = MANIFOLD.retract(truth := MANIFOLD.random_point(1), 0.5 * MANIFOLD.random_tangent(truth))
    assert (
        compute_relative_error(
            15 * TARGET, compute_full_tensor(riemann.minimize(loss, backend.model(near)).model)
        )
        < 1e-4
    )
    with pytest.raises(ValueError, match="between 0 and 1"):
        riemann.Logistic([[0, 0, 0]], [-1])


def test_default_logistic_loss_generalises_from_binary_labels():
    rng, manifold = np.random.default_rng(3), riemann.TuckerManifold((25, 20, 15), 3)
    logits = compute_full_tensor(manifold.random_point(rng=4))
    logits *= 2.5 / logits.std()
    labels = rng.random(logits.shape) < 1 / (1 + np.exp(-logits))
    mask = rng.random(logits.shape) < 0.3
    loss = riemann.Logistic(np.argwhere(mask), labels[mask])
    assert riemann.check_gradient(loss, 30 * manifold.random_point()).ok
    scores = compute_full_tensor(riemann.minimize(loss, manifold.random_point(rng=5)).model)[~mask]
    assert np.logaddexp(0, np.where(labels[~mask], -scores, scores)).mean() < 0.9 * np.log(2)


@pytest.mark.parametrize(("method", "lr"), [("sgd", 1.5), ("adam", 6.0)])
def test_minimize_returns_the_lowest_loss_of_the_run(method, lr):
    loss = riemann.LeastSquares(TARGET)
    fit = riemann.minimize(loss, MANIFOLD.random_point(2), method, lr=lr, max_iter=12)
    assert loss(fit.model) == pytest.approx(min(fit.history["loss"]))
    assert fit.loss < fit.history["loss"][-1]


class InterceptLoss:
    def value_and_derivatives(self, point, intercept):
        loss = riemann.LeastSquares(TARGET + 5 - float(intercept))
        residual = loss.residual(point)
        return *loss.value_and_derivatives(point), {"intercept": oracles.to_double(residual).sum()}


@pytest.mark.parametrize("method", ["cg", "gd"])
def test_minimize_optimises_an_intercept(backend, method):
    fit = riemann.minimize(
        InterceptLoss(), create_start(backend), method, parameters={"intercept": 4.9}
    )
    assert backend.host(fit.parameters["intercept"], "float64") == pytest.approx(5, abs=1e-6)
    assert compute_relative_error(TARGET, compute_full_tensor(fit.model)) < 1e-5


@pytest.mark.parametrize(
    ("method", "lr", "limit"), [("cg", None, 1e-5), ("sgd", None, 0.02), ("adam", 0.5, 0.02)]
)
def test_minimize_differentiates_parameters(backend, torch, method, lr, limit):
    target = backend.array(TARGET + 0.5)

    def loss(point, intercept):
        return ((point.to_dense() + intercept - target) ** 2).sum()

    parameters = {"intercept": 0.0}
    fit = riemann.minimize(
        loss, create_start(backend), method, parameters=parameters, lr=lr, max_iter=150
    )
    assert float(fit.parameters["intercept"]) == pytest.approx(0.5, abs=limit)


def test_minimize_warns_about_a_captured_trainable_tensor(backend, torch):
    intercept = torch.zeros((), device=backend.device, requires_grad=True)
    with pytest.warns(UserWarning, match="parameters="):
        riemann.minimize(lambda x: x.norm() ** 2 + intercept, create_start(backend), max_iter=1)


def test_minimize_rejects_invalid_arguments():
    loss, point = riemann.LeastSquares(TARGET), MANIFOLD.random_point()
    with pytest.raises(ValueError, match="method must be"):
        riemann.minimize(loss, point, "newton")
    with pytest.raises(ValueError, match="applies to"):
        riemann.minimize(loss, point, lr=0.1)
    with pytest.raises(ValueError, match="the data has shape"):
        riemann.minimize(riemann.LeastSquares(np.ones((2, 2))), point)
    with pytest.raises(TypeError, match="loss must be"):
        riemann.minimize(TARGET, point)


@pytest.mark.parametrize("method", ["cg", "adam"])
def test_host_offload_takes_the_same_steps(backend, torch, method, monkeypatch):
    def compute_result():
        manifold = riemann.TuckerManifold((7, 6, 7), (3, 2, 3), shared=(0, 2))
        start, target = (backend.model(manifold.random_point(seed)) for seed in (1, 2))
        fit = riemann.minimize(lambda x: (x - target).norm() ** 2, start, method, max_iter=4)
        return backend.host(fit.model.to_dense(), "float64")

    expected = compute_result()
    monkeypatch.undo()
    np.testing.assert_allclose(compute_result(), expected, atol=1e-10)

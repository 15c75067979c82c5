"""Running an optimiser until it is done."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tenfold import _backend as backend
from tenfold._models.tucker import Tucker
from tenfold._solver.monitor import Callback, Monitor
from tenfold._solver.result import Fit, Status
from tenfold._utils.validation import validate_choice, validate_number
from tenfold.riemann._manifold import TuckerManifold
from tenfold.riemann._objective import Objective
from tenfold.riemann._optimisers import SGD, Adam, ConjugateGradient, GradientDescent, Optimiser
from tenfold.riemann._parameters import attach_parameters
from tenfold.riemann._point import OrthonormalPoint
from tenfold.riemann._tangent import TangentVector

_METHODS = ("cg", "gd", "sgd", "adam")
# Norm of the first step without an `lr`, relative to the start: trades stability for speed.
_DEFAULT_STEP_FRACTION = 0.02


@dataclass(frozen=True)
class Iterate:
    """A point of a run. Its loss and gradient are computed on first use."""

    base: OrthonormalPoint
    objective: Objective

    @property
    def point(self) -> Tucker:
        return self.base.to_tucker()

    @cached_property
    def value_and_gradient(self) -> tuple[float, TangentVector]:
        return self.objective.compute_value_and_gradient(self.base)

    def measure_progress(self) -> dict[str, float]:
        """The loss and the gradient's norm. Raises FloatingPointError if one is not finite."""
        value, gradient = self.value_and_gradient
        if not math.isfinite(value + (gradient_norm := gradient.norm())):
            raise FloatingPointError("the loss or its gradient is not finite")
        return {"loss": value, "gradient_norm": gradient_norm}


def iter_steps(
    loss: Any,
    start: Tucker,
    method: Any = "cg",
    *,
    lr: float | None = None,
    update_loss: Callable[[Tucker], Any] | None = None,
) -> Iterator[Iterate]:
    """Yield `start` and the point after each step, until the optimiser terminates.

    This is the loop behind `minimize`, for callers with their own stopping rule. `update_loss`
    maps each new point to the loss for the step from it, as in reweighted least squares.
    """
    iterate = Iterate(OrthonormalPoint.from_tucker(start), Objective(loss))
    optimiser = _create_optimiser(method, lr, iterate)
    state = optimiser.init(iterate.point)
    while True:
        yield iterate
        point, state = optimiser.step(iterate.point, iterate.value_and_gradient[1], state)
        if hasattr(optimiser, "has_terminated") and optimiser.has_terminated(state):
            return
        objective = iterate.objective if update_loss is None else Objective(update_loss(point))
        iterate = Iterate(OrthonormalPoint.from_tucker(point), objective)
        if update_loss is not None and method in ("cg", "gd"):
            optimiser = _create_optimiser(method, lr, iterate)


@backend.use_full_precision()
def minimize(
    loss: Any,
    start: Tucker,
    method: Any = "cg",
    *,
    parameters: Mapping[str, Any] | None = None,
    lr: float | None = None,
    tol: float = 1e-9,
    max_iter: int | None = 1000,
    max_time: float | None = None,
    callback: Callback | None = None,
    progress: bool = False,
) -> Fit[Tucker]:
    """Minimise a loss over the Tucker tensors with the shape, rank and sharing of `start`.

    Parameters
    ----------
    loss : callable or Loss
        A PyTorch or JAX function from a `Tucker` to a scalar, or an object with
        `value_and_derivatives(point)`. It must depend on the tensor alone, not on its factors.
    start : Tucker
        The first point; results are in its library, on its device and in its dtype.
    method : {"cg", "gd", "sgd", "adam"} or Optimiser, default="cg"
        Conjugate gradients, gradient descent, momentum or Adam.
    parameters : mapping of str to array or float, optional
        Initial values of ordinary parameters, such as an intercept, to optimise with the tensor.
        `loss` receives them as keyword arguments. `value_and_derivatives` then returns a fourth
        item, a dict of the derivatives in them.
    lr : float, optional
        The learning rate of "sgd" and "adam". By default the first step is 2% of the start's norm.
    tol : float, default=1e-9
        The run has converged when the gradient's norm is this fraction of its first value.
    max_iter : int or None, default=1000
        The limit on steps.
    max_time, callback, progress
        As in `tenfold.tucker`.

    Returns
    -------
    Fit
        The point with the lowest loss of the run, with `loss` and `parameters` set and `error`
        None. If the loss stops being finite, the status is NONFINITE.

    References
    ----------
    Absil, Mahony and Sepulchre, "Optimization Algorithms on Matrix Manifolds", 2008.

    Examples
    --------
    >>> from tenfold.riemann import LeastSquares
    >>> manifold = TuckerManifold((12, 12, 5), (3, 3, 2), shared=(0, 1))
    >>> target = manifold.random_point(rng=1).to_dense()
    >>> minimize(LeastSquares(target), manifold.random_point(rng=2)).loss < 1e-12
    True
    """
    monitor, objective = Monitor(max_iter, max_time, callback, progress), Objective(loss)
    tol = validate_number("tol", tol, zero=True)
    base = TuckerManifold.of(start).zero_tangent(start).base
    base = attach_parameters(objective, base, parameters or {})
    if parameters is None:
        _warn_about_fixed_parameters(loss, base)
    best_base, best_value = base, math.nan
    with monitor.show_progress("minimize"):
        try:
            for index, iterate in enumerate(iter_steps(loss, base.to_tucker(), method, lr=lr)):
                metrics = iterate.measure_progress()
                if index == 0:
                    max_gradient_norm = tol * metrics["gradient_norm"]
                else:
                    monitor.record(iterate.base.to_tucker, **metrics)
                if not metrics["loss"] > best_value:
                    best_base, best_value = iterate.base, metrics["loss"]
                if metrics["gradient_norm"] <= max_gradient_norm or not monitor.check_limits():
                    break
        except FloatingPointError:
            monitor.interrupt(Status.NONFINITE)
    model = OrthonormalPoint(best_base.core, best_base.bases).to_tucker()
    return monitor.build_fit(model, None, loss=best_value, parameters=best_base.parameter_values)


def _warn_about_fixed_parameters(loss: Any, base: OrthonormalPoint) -> None:
    is_function = not hasattr(loss, "value_and_derivatives") and backend.can_differentiate(
        base.core
    )
    if is_function and getattr(loss(base.to_tucker()), "requires_grad", False):
        warnings.warn(
            "loss depends on a tensor with requires_grad=True that minimize() does not optimise; "
            "pass it as parameters={'name': value}, or pass parameters={} to keep it fixed",
            stacklevel=3,
        )


def _create_optimiser(method: Any, lr: float | None, start: Iterate) -> Optimiser:
    is_named = not (hasattr(method, "init") and hasattr(method, "step"))
    if is_named and validate_choice("method", method, _METHODS) in ("sgd", "adam"):
        if lr is None:
            lr = _DEFAULT_STEP_FRACTION * (float(start.point.norm()) or 1.0)
            if method == "sgd":
                gradient_norm = start.value_and_gradient[1].norm()
                lr /= gradient_norm if 0 < gradient_norm < math.inf else 1.0
        return SGD(lr) if method == "sgd" else Adam(lr)
    if lr is not None:
        raise ValueError(f"lr={lr!r} applies to the methods 'sgd' and 'adam' only")
    if not is_named:
        return method
    return (ConjugateGradient if method == "cg" else GradientDescent)(start.objective)

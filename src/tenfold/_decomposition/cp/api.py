"""The public CP fit."""

from typing import Any

from tenfold._backend import Seed
from tenfold._decomposition.constraints import Nonnegative
from tenfold._decomposition.cp.format import CPFormat
from tenfold._decomposition.pipeline import SizeRequest, run_fit
from tenfold._models.cp import CP
from tenfold._models.tucker_ranks import Shared
from tenfold._solver.context import create_solver_context
from tenfold._solver.monitor import Callback
from tenfold._solver.result import Fit


def cp(
    x: Any,
    rank: int | None = None,
    *,
    rtol: float | None = None,
    max_params: int | None = None,
    nonnegative: Nonnegative = False,
    shared: Shared = (),
    weights: Any = None,
    max_sensitivity: float | None = None,
    n_init: int | None = None,
    observed: Any = None,
    init: Any = None,
    tol: float | None = None,
    max_iter: int | None = None,
    max_time: float | None = None,
    memory: int | str | None = None,
    device: Any = None,
    rng: Seed = 0,
    callback: Callback | None = None,
    progress: bool = False,
) -> Fit[CP]:
    """Fit a canonical polyadic (CP, PARAFAC) model whose components stay bounded.

    Alternating least squares runs under a penalty on the sum of the weights. The penalty is
    annealed to a small multiple of the squared error, so it vanishes at an exact fit.

    Parameters
    ----------
    x : array_like
        As in `tucker`. A sparse array is never made dense.
    rank : int, optional
        An upper bound on the number of components.
    nonnegative : bool or sequence of int, default=False
        Constrains the factors of all modes, or of the given ones, to be at least 0. The data may
        have negative entries.
    weights : array_like, optional
        Non-negative weights of the shape of x, or of size 1 in some modes. The fit minimizes
        Σ weights · (x − model)², and `error` is relative in the same weighted norm.
    max_sensitivity : float, optional
        An upper bound on the model's `sensitivity()`; it needs `rank` or `max_params`.
    n_init : int, optional
        The number of starts, which run as one batch. By default 1 to 8, depending on their cost.
    init : CP, sequence of array or TensorLy CPTensor, optional
        The only start: a model, its factors alone, or a (weights, factors) pair. It needs `rank`.
    rtol, max_params, shared, observed, tol, max_iter, max_time, memory, device, rng
        As in `tucker`. An iteration is one sweep over the factors of all starts.
    callback, progress
        As in `tucker`.

    Returns
    -------
    Fit
        Its model is a `CP` with unit columns, sorted by weight, in x's library, device and dtype.

    References
    ----------
    T. G. Kolda and B. W. Bader, "Tensor decompositions and applications", SIAM Review, 2009.

    Examples
    --------
    >>> import numpy as np
    >>> truth = CP(None, list(np.random.default_rng(0).random((3, 20, 4))))
    >>> fit = cp(truth.to_dense(), 4, nonnegative=True)
    >>> fit.model.rank, fit.error < 1e-9
    (4, True)
    """
    context = create_solver_context(tol, max_iter, max_time, memory, rng, callback, progress)
    format = CPFormat(shared, nonnegative, max_sensitivity, n_init)
    request = SizeRequest(rank, rtol, max_params, init)
    return run_fit(format, x, request, context, observed, device, weights=weights)

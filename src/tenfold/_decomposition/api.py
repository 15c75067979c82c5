"""The public fits: signatures, docstrings, and one call of `run_fit` each."""

from typing import Any

from tenfold._backend import Seed
from tenfold._decomposition.constraints import Nonnegative, is_constrained
from tenfold._decomposition.pipeline import SizeRequest, run_fit
from tenfold._decomposition.registry import create_format
from tenfold._decomposition.ring.format import RingFormat
from tenfold._decomposition.selection import BestFormat
from tenfold._decomposition.train.format import TrainFormat
from tenfold._decomposition.tucker.constrained_format import ConstrainedTuckerFormat
from tenfold._decomposition.tucker.format import TuckerFormat
from tenfold._models.base import Model
from tenfold._models.cp import CP
from tenfold._models.ring import TensorRing
from tenfold._models.ring_ranks import Bonds
from tenfold._models.tucker import Tucker
from tenfold._models.tucker_ranks import Rank, Shared
from tenfold._solver.context import create_solver_context
from tenfold._solver.monitor import Callback
from tenfold._solver.result import Fit
from tenfold._utils.validation import check_exactly_one


def tucker(
    x: Any,
    rank: Rank | None = None,
    *,
    rtol: float | None = None,
    max_params: int | None = None,
    shared: Shared = (),
    nonnegative: Nonnegative = False,
    weights: Any = None,
    method: str = "auto",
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
) -> Fit[Tucker]:
    """Fit a Tucker model, optionally with shared factors.

    Give one of `rank`, `rtol` and `max_params`. Data with missing entries may go without all
    three, and then gets the rank that predicts held-out entries best.

    Parameters
    ----------
    x : array_like
        A NumPy, CuPy, PyTorch or JAX array of order two or more, or anything that NumPy can read.
        NaN and masked entries are missing. It is never changed. A memory map, an HDF5, Zarr or
        Dask array, or anything with `shape`, `dtype` and slicing is streamed if it is large.
        A SciPy, pydata or PyTorch sparse array has zeros where it has no entry.
    rank : int or sequence of int or None, optional
        An upper bound: an integer, or one per mode, where None leaves that mode uncompressed.
    rtol : float, optional
        The largest relative error, to be met with as few parameters as can be found.
    max_params : int, optional
        The largest number of parameters, to be met with as little error as can be found.
    shared : sequence of int, or sequence of those, default=()
        One group of modes that use the same factor, such as (0, 2), or a list of groups.
    nonnegative : bool or sequence of int, default=False
        Constrains the factors of the given modes to be at least 0; True constrains all factors and
        the core. The data may have negative entries.
    weights : array_like, optional
        Non-negative weights of the shape of x, or of size 1 in some modes. The fit minimizes
        Σ weights · (x − model)², and `error` is relative in the same weighted norm.
    method : {"auto", "hosvd"}, default="auto"
        "auto" refines the factors; "hosvd" stops at the shared-factor higher-order SVD.
    observed : array_like of bool, optional
        An array of x's shape that is False at missing entries.
    init : Tucker, sequence of array or TensorLy TuckerTensor, optional
        A model to start from, or its factors alone; it needs `rank`.
    tol : float, optional
        Iteration ends when the error is expected to fall by less than this fraction of itself.
        Each solver has its own default.
    max_iter : int, optional
        A limit on iterations. It ends refinement early, but never breaks `rtol`.
    max_time : float, optional
        A limit in seconds, with the same effect.
    memory : int or str, optional
        Bytes, or a size such as "1GB", that the fit stays within. By default half of the free
        memory. If it is given, an array in memory or on a GPU may be streamed too.
    device : str or device, optional
        Where to compute. "cuda" sends a NumPy array to CuPy if installed, and else to PyTorch.
    rng : int or numpy.random.Generator, default=0
        The source of random numbers. The same call gives the same answer.
    callback : callable, optional
        Gets the `Fit` so far after each iteration, and stops the run by returning True.
    progress : bool, default=False
        Whether to show a progress bar on standard error.

    Returns
    -------
    Fit
        Its model is in x's library, device and dtype. The factors are orthonormal, and their
        columns are ordered by decreasing singular value. With `nonnegative`, the columns have
        unit norm and are ordered by the norms of the core's slices.

    References
    ----------
    L. De Lathauwer, B. De Moor and J. Vandewalle, "On the best rank-1 and rank-(R1, R2, ..., RN)
    approximation of higher-order tensors", SIAM J. Matrix Anal. Appl., 2000.

    Examples
    --------
    >>> import numpy as np
    >>> t = np.arange(1, 41) / 40
    >>> grid = 1 / (t[:, None, None] + 2 * t[:, None] + 3 * t)
    >>> fit = tucker(grid, rtol=1e-6, shared=(0, 1, 2))
    >>> fit.model.rank, fit.error <= 1e-6
    ((9, 9, 9), True)
    """
    context = create_solver_context(tol, max_iter, max_time, memory, rng, callback, progress)
    request = SizeRequest(rank, rtol, max_params, init)
    format = TuckerFormat(shared, method)
    if weights is not None or is_constrained(nonnegative):
        format = ConstrainedTuckerFormat(shared, method, nonnegative)
    return run_fit(format, x, request, context, observed, device, weights=weights)


def tensor_ring(
    x: Any,
    rank: Bonds | None = None,
    *,
    rtol: float | None = None,
    max_params: int | None = None,
    method: str = "auto",
    max_sensitivity: float | None = None,
    observed: Any = None,
    init: TensorRing | None = None,
    tol: float | None = None,
    max_iter: int | None = None,
    max_time: float | None = None,
    memory: int | str | None = None,
    device: Any = None,
    rng: Seed = 0,
    callback: Callback | None = None,
    progress: bool = False,
) -> Fit[TensorRing]:
    """Fit a tensor ring whose sensitivity stays low.

    Parameters
    ----------
    rank : int or sequence of int, optional
        An integer, the N bonds (R_0, …, R_N−1), or TensorLy's N + 1.
    rtol, max_params : float or int, optional
        Choose the bonds. Under `rtol`, error that is left over is spent on lower sensitivity.
    method : {"auto", "als", "ssc", "ssm"}, default="auto"
        "auto" anneals a penalty on sensitivity and restarts where that may help. "als" is plain
        alternating least squares, "ssc" corrects the sensitivity whenever that stalls, and "ssm"
        bounds it. These three use one start and need `rank`.
    max_sensitivity : float, optional
        What triggers "ssc", and bounds "ssm" and "auto". If None, "ssc" corrects at every stall
        and "ssm" takes ten times the sensitivity of a Gaussian ring of the data's norm.
    x, observed, init, tol, max_iter, max_time, memory, device, rng, callback, progress
        As in `tucker`. An iteration is one sweep over the cores.

    Returns
    -------
    Fit
        Its model is a `TensorRing` in x's library, device and dtype.

    References
    ----------
    Q. Zhao, G. Zhou, S. Xie, L. Zhang and A. Cichocki, "Tensor ring decomposition", 2016.

    Examples
    --------
    >>> import numpy as np
    >>> cores = np.random.default_rng(5).standard_normal((3, 3, 7, 3))
    >>> tensor_ring(TensorRing(list(cores)).to_dense(), rank=3).error < 1e-9
    True
    """
    context = create_solver_context(tol, max_iter, max_time, memory, rng, callback, progress)
    request = SizeRequest(rank, rtol, max_params, init)
    return run_fit(RingFormat(method, max_sensitivity), x, request, context, observed, device)


def tensor_train(
    x: Any,
    rank: Bonds | None = None,
    *,
    rtol: float | None = None,
    max_params: int | None = None,
    observed: Any = None,
    init: TensorRing | None = None,
    tol: float | None = None,
    max_iter: int | None = None,
    max_time: float | None = None,
    memory: int | str | None = None,
    device: Any = None,
    rng: Seed = 0,
    callback: Callback | None = None,
    progress: bool = False,
) -> Fit[TensorRing]:
    """Fit a tensor train, which is a `TensorRing` whose first bond is 1.

    Complete data takes a sequence of SVDs, which has no iterations; missing entries take the
    ring's sweeps.

    Parameters
    ----------
    rank : int or sequence of int, optional
        An upper bound: an integer, the N − 1 inner bonds, or TensorLy's N + 1.
    x, rtol, max_params, observed, init, tol, max_iter, max_time, memory, device, rng
        As in `tucker`.
    callback, progress
        As in `tucker`.

    Returns
    -------
    Fit
        Its model is a `TensorRing` in x's library, device and dtype.

    References
    ----------
    I. V. Oseledets, "Tensor-train decomposition", SIAM J. Sci. Comput., 2011.

    Examples
    --------
    >>> import numpy as np
    >>> wave = np.sin(np.linspace(0, 20, 4**6)).reshape((4,) * 6)
    >>> tensor_train(wave, rtol=1e-10).model.rank
    (1, 2, 2, 2, 2, 2)
    """
    context = create_solver_context(tol, max_iter, max_time, memory, rng, callback, progress)
    request = SizeRequest(rank, rtol, max_params, init)
    return run_fit(TrainFormat(), x, request, context, observed, device)


def compress(
    x: Any,
    *,
    rtol: float | None = None,
    max_params: int | None = None,
    observed: Any = None,
    tol: float | None = None,
    max_iter: int | None = None,
    max_time: float | None = None,
    memory: int | str | None = None,
    device: Any = None,
    rng: Seed = 0,
    callback: Callback | None = None,
    progress: bool = False,
) -> Fit[Any]:
    """Fit the format that does best: Tucker, Tucker with shared modes, train, ring or CP.

    Under `rtol` that is the one with the fewest parameters, and under `max_params` the one with
    the least error.

    Parameters
    ----------
    x, rtol, max_params, observed, tol, max_time, memory, device, rng, callback, progress
        As in `tucker`.
    max_iter : int, optional
        A limit on the iterations of each candidate.

    Returns
    -------
    Fit
        `candidates` gives the result of each format, or why it was skipped. `notes` says so if no
        model is smaller than the data.

    Examples
    --------
    >>> import numpy as np
    >>> t = np.arange(1, 101) / 100
    >>> compress(1 / (t[:, None, None] + 2 * t[:, None] + 3 * t), rtol=1e-6).model.shared
    ((0, 1, 2),)
    """
    context = create_solver_context(tol, max_iter, max_time, memory, rng, callback, progress)
    check_exactly_one(rtol=rtol, max_params=max_params)
    return run_fit(BestFormat(), x, SizeRequest(None, rtol, max_params), context, observed, device)


def complete(
    indices: Any,
    values: Any,
    shape: Any,
    rank: Rank | None = None,
    *,
    shared: Shared = (),
    format: str = "tucker",
    max_sensitivity: float | None = None,
    init: Any = None,
    tol: float | None = None,
    max_iter: int | None = None,
    max_time: float | None = None,
    memory: int | str | None = None,
    device: Any = None,
    rng: Seed = 0,
    callback: Callback | None = None,
    progress: bool = False,
) -> Fit[Any]:
    """Fit a model to a list of entries, in memory that follows their number and not the shape.

    Some entries are held out to choose the penalty, the length of the run and, if `rank` is None,
    the rank. The fit then finishes on all of them.

    Parameters
    ----------
    indices : array_like of int, shape (m, order)
        The index of each entry. One that is repeated with the same value counts once.
    values : array_like, shape (m,)
        They decide the library, device and dtype of the result. A NaN is left out.
    shape : sequence of int
        The shape of the whole tensor.
    format : {"tucker", "train", "ring", "cp"}, default="tucker"
        The format of the model.
    rank, shared, max_sensitivity, init, tol, max_iter, max_time, memory, device, rng
        As in `tucker` and `tensor_ring`.
    callback, progress
        As in `tucker`.

    Returns
    -------
    Fit
        `validation_error` is the error on the held-out entries.

    Examples
    --------
    >>> import numpy as np
    >>> rng = np.random.default_rng(0)
    >>> truth = Tucker(rng.standard_normal((2, 2, 2)), list(rng.standard_normal((3, 40, 2))))
    >>> indices = rng.integers(40, size=(3000, 3))
    >>> fit = complete(indices, truth.entries(indices), truth.shape)
    >>> fit.model.rank, fit.validation_error < 1e-6
    ((2, 2, 2), True)
    """
    context = create_solver_context(tol, max_iter, max_time, memory, rng, callback, progress)
    return run_fit(
        create_format(format, shared=shared, max_sensitivity=max_sensitivity),
        values,
        SizeRequest(rank, init=init),
        context,
        device=device,
        indices_and_shape=(indices, shape),
    )


def correct_sensitivity(
    x: Any,
    ring: Any,
    *,
    rtol: float | None = None,
    observed: Any = None,
    max_iter: int | None = None,
    max_time: float | None = None,
    device: Any = None,
    callback: Callback | None = None,
    progress: bool = False,
) -> Fit[Any]:
    """Lower the sensitivity of a ring or a CP model while its error on x stays within `rtol`.

    Parameters
    ----------
    ring : TensorRing, CP or sequence of array
        The model; TensorLy's are accepted, and a list of cores is a ring. Its rank is kept.
    rtol : float, optional
        The largest relative error; by default the model's present one.
    x, observed, max_iter, max_time, device, callback, progress
        As in `tucker`.

    Returns
    -------
    Fit
        Its model has the class and rank of `ring`.
    """
    context = create_solver_context(None, max_iter, max_time, None, 0, callback, progress)
    model = ring
    if not isinstance(ring, Model):
        model = CP.from_tensorly(ring) if hasattr(ring, "weights") else TensorRing(ring)
    if isinstance(model, Tucker):
        raise TypeError("ring must be a TensorRing or a CP model, not a Tucker model")
    request = SizeRequest(rtol=rtol, corrected_model=model)
    return run_fit(create_format(model.kind), x, request, context, observed, device)

"""Least-squares scores of new samples under a fixed model."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from tenfold import _backend as backend
from tenfold._backend import Array, HostArray, conj, get_namespace
from tenfold._cf_conventions import read_physical_values
from tenfold._linalg.matrix import compute_exponent, ldexp
from tenfold._linalg.nnls import compute_weighted_grams, solve_nonnegative, solve_normal_equations
from tenfold._models.base import Model
from tenfold._models.parameters import with_full_precision

# This many eps on the unit diagonal select small scores where the samples do not determine them.
_RIDGE_EPS = 16.0
# From this size of the design, gathering each sample's columns beats one batch of weighted copies.
_MIN_GATHERED_ENTRIES = 10_000
# The missing columns are subtracted from the unit diagonal while this much of it is left. Less
# loses more digits.
_MIN_OBSERVED_WEIGHT = 0.25


class FactorModel(Model):
    """A model that is linear in one factor matrix per mode."""

    @abstractmethod
    def _compute_design(self, mode: int) -> Array:
        """The matrix D for which the mode's unfolding is factors[mode] · D."""

    @with_full_precision
    def transform(
        self, x_new: Any, mode: int | str = 0, *, observed: Any = None, nonnegative: bool = False
    ) -> Array:
        """The rows of `factors[mode]` that best fit new samples, with everything else fixed.

        Parameters
        ----------
        x_new : array_like
            The model's shape, but for any number of samples along `mode`. NaN and masked entries
            are missing. An xarray `DataArray` is put in the order of the model's labels.
        mode : int or str, default=0
            The mode that holds the samples, by number or by its name in `dims`.
        observed : array_like of bool, optional
            An array of the shape of `x_new` that is False at missing entries.
        nonnegative : bool, default=False
            Whether the scores are constrained to be at least 0.

        Returns
        -------
        array of shape (samples, rank)
            Least-squares scores on the scale of `factors[mode]`; a CP model's `weights` are
            not in them. A sample with no observed entry gets NaN.
        """
        mode = self.labels.find_mode("mode", mode, self.ndim)
        return _compute_scores(self, self._compute_design(mode), mode, x_new, observed, nonnegative)


def _compute_scores(
    model: Model, design: Array, mode: int, x_new: Any, observed: Any, nonnegative: bool
) -> Array:
    """Return S that minimizes ‖unfold(x_new, mode) − S · design‖ over the observed entries."""
    if nonnegative not in (True, False):
        raise TypeError(f"nonnegative must be True or False, not {nonnegative!r}")
    xp, design = get_namespace(design), backend.detach(design)
    x_new, observed = (model.labels.align_array(array, mode) for array in (x_new, observed))
    x_new = read_physical_values(x_new)
    x, mask = _validate_samples(x_new, observed, model.shape, mode)
    x = backend.move_array(x, xp, backend.get_device(design))
    dtype = backend.get_common_dtype([x, design])
    if nonnegative and dtype.startswith("complex"):
        raise TypeError(f"nonnegative=True needs real values, but x_new or the model is {dtype}")
    samples, design = (backend.to_double(backend.cast(a, dtype)) for a in (x, design))
    samples, exponent = backend.unfold(samples, mode), compute_exponent(design)
    design = ldexp(design, -exponent)
    norms = xp.linalg.vector_norm(design, axis=1, keepdims=True)
    norms = xp.where(norms > 0, norms, xp.ones_like(norms))
    design, mask = design / norms, backend.unfold(mask, mode)
    if not mask.all():
        device_mask = backend.to_device_of(mask, design)
        samples = xp.where(device_mask, samples, backend.create_zeros((), samples))
    matrix = _compute_normal_matrices(design, mask)
    if not backend.is_all_finite(samples):
        raise ValueError("x_new has an infinity; set it to NaN to treat it as missing")
    identity = backend.create_identity(design.shape[0], design)
    matrix = matrix + _RIDGE_EPS * backend.get_eps(design) * identity
    solve = solve_nonnegative if nonnegative else solve_normal_equations
    scores = solve(matrix, (conj(design) @ samples.mT)[None, :, :])[0, :, :]
    undefined = backend.asarray_like(np.where(mask.any(axis=1), 0.0, np.nan), scores)
    return backend.cast(
        backend.to_contiguous((ldexp(scores / norms, -exponent) + undefined).mT), dtype
    )


def _compute_normal_matrices(design: Array, mask: HostArray) -> Array:
    """The Gram matrix of each sample's observed columns of `design`, or one for all samples."""
    xp = get_namespace(design)
    is_common = bool((mask == mask[0]).all())
    if not is_common and backend.count_entries(design) < _MIN_GATHERED_ENTRIES:
        weights = xp.astype(backend.to_device_of(mask, design), design.dtype)
        return compute_weighted_grams(design, weights)
    full_gram = conj(design) @ design.mT
    if mask.all():
        return full_gram[None, :, :]
    columns = backend.to_contiguous(design.mT)

    def compute_gram(is_included: HostArray) -> Array:
        included = backend.take(columns, np.flatnonzero(is_included))
        return backend.adjoint(included) @ included

    def compute_observed_gram(is_observed: HostArray) -> Array:
        if 2 * np.count_nonzero(is_observed) > len(is_observed):
            gram = full_gram - compute_gram(~is_observed)
            if float(xp.min(backend.real(xp.linalg.diagonal(gram)))) > _MIN_OBSERVED_WEIGHT:
                return gram
        return compute_gram(is_observed)

    grams = list(map(compute_observed_gram, mask[:1] if is_common else mask))
    return grams[0][None, :, :] if is_common else xp.stack(grams)[None, ...]


def _validate_samples(
    x_new: Any, observed: Any, shape: Sequence[int], mode: int
) -> tuple[Array, HostArray]:
    """Return the samples, and the host mask of their observed entries."""
    is_masked = isinstance(x_new, np.ma.MaskedArray)
    x = backend.detach(backend.as_floating("x_new", x_new.data if is_masked else x_new))
    actual = tuple(x.shape)
    if (
        0 in actual
        or len(actual) != len(shape)
        or np.delete(np.subtract(actual, shape), mode).any()
    ):
        sizes = ", ".join("samples" if k == mode else str(size) for k, size in enumerate(shape))
        raise ValueError(f"x_new must have shape ({sizes}) for mode={mode}, not {actual}")
    mask = ~backend.to_host(get_namespace(x).isnan(x))
    if is_masked:
        mask &= ~np.ma.getmaskarray(x_new)
    if observed is not None:
        observed_values = backend.to_host(observed)
        if observed_values.shape != actual or not np.isin(observed_values, (0, 1)).all():
            raise ValueError(f"observed must be a boolean array of the shape of x_new, {actual}")
        mask &= observed_values.astype(bool)
    return x, mask

"""Projects streamed data that has missing entries, by imputing them from a Tucker model.

Each pass projects the model's residual on the observed entries. Adding the model gives the
projections of the imputed data, and from those a better model: expectation maximisation, here with
momentum. The ranks start at 1, since a higher rank would reproduce the initial imputation.
"""

import math
from dataclasses import replace
from functools import reduce
from operator import add

import numpy as np

from tenfold import _backend as backend
from tenfold._backend import HostArray, adjoint, unfold
from tenfold._data.source import TensorSource
from tenfold._data.stream import Projections, Stream
from tenfold._decomposition.tucker.streamed_factors import (
    Projection,
    Ranks,
    check_time_for_pass,
    create_host_template,
    create_memory_error,
    estimate_remaining_decreases,
    find_basis,
    get_adjoints,
    limit_ranks_to_memory,
    restrict_sums,
)
from tenfold._linalg.groups import Group, list_unfoldings, project_groups
from tenfold._linalg.hosvd import Truncation, compute_sf_hosvd, pad_truncation
from tenfold._linalg.matrix import add_damping, orthonormalize_columns, solve_right
from tenfold._linalg.mode_products import compute_cross_gram, multiply_mode, multiply_modes
from tenfold._linalg.randomized import compute_sketch_size
from tenfold._linalg.rank_table import RankTable
from tenfold._linalg.reductions import compute_squared_norm, compute_squared_residual
from tenfold._linalg.rounding import (
    ROUNDING_SAFETY_FACTOR,
    compute_max_squared_error,
    compute_min_rtol,
    compute_rounding_error_bound,
)
from tenfold._linalg.subspace import TruncationRule, find_leading_subspace
from tenfold._models.tucker_ranks import get_core_shape
from tenfold._solver.context import SolverContext

# Passes end when one gains less than this fraction of the squared error.
_DEFAULT_TOL = 5e-3
# The limit on passes without `max_iter`; under `rtol` they go on until it holds.
_MAX_PASS_COUNT = 60
# Ranks grow by the directions within this factor of the strongest unused one, in squared norm.
# A smaller factor needs fewer passes, and fits more of the imputation's own error.
_MIN_DIRECTION_RATIO = 0.1
# Data that is compressed along its mask is held in memory up to this fraction of the limit.
_COMPRESSED_FRACTION = 1 / 6
# The weight that holds a missing entry at its imputed value in a least-squares step. A smaller one
# converges faster, and extrapolates further.
_MISSING_WEIGHT = 1e-3
# Passes over the data itself follow if rounding takes more than this fraction of the squared error.
_MAX_MARGIN_FRACTION = 0.2
# Momentum is used while the core that it needs has at most this fraction of the memory limit.
_JOINT_CORE_FRACTION = 1 / 12
# Under `rtol`, this many passes without progress or a higher rank show that it is out of reach.
_MAX_STALLED_PASSES = 3


class StreamImputer:
    def __init__(
        self, stream: Stream, context: SolverContext, rtol: float | None, max_params: int | None
    ) -> None:
        self._stream, self._context, self._rtol, self._max_params = (
            stream,
            context,
            rtol,
            max_params,
        )
        self._tol = _DEFAULT_TOL if context.tol is None or rtol else context.tol
        squared_norm = stream.state.squared_norm
        self._min_squared_error = compute_min_rtol(stream.x) ** 2 * squared_norm
        self._target = (
            0.0 if rtol is None else compute_max_squared_error(rtol, squared_norm, stream.x)
        )

    def run(self, sketches: Projections, max_ranks: Ranks, widths: Ranks) -> Projection:
        """The projection of the imputed data, on factors of at least `widths` without `rtol`."""
        stream, template = self._stream, create_host_template(self._stream)
        shape = stream.merged_shape
        bases = {
            g: backend.asarray_like(np.full((n := shape[g[0]], 1), n**-0.5), template)
            for g in widths
        }
        core = np.full((1,) * len(shape), stream.state.mean * math.prod(shape) ** 0.5)
        model = Truncation(backend.asarray_like(core, template), bases)
        projection = None
        if (mode := self._find_repeating_mode(widths)) is not None:
            projection, model = self._fit_compressed(mode, model, dict(sketches), max_ranks, widths)
        (core, bases), *errors = (
            projection or self._run_passes(stream, model, sketches, max_ranks, widths)[0]
        )
        # The caller takes a square factor for the identity.
        square = {group: adjoint(u) for group, u in bases.items() if u.shape[0] == u.shape[1]}
        return Projection(Truncation(project_groups(core, square), bases), *errors)

    def _find_repeating_mode(self, widths: Ranks) -> int | None:
        """The mode to compress first: the mask repeats along it, and the result fits in memory."""
        stream, mask = self._stream, self._stream.state.missing_mask
        if mask is None or stream.merged_shape != stream.shape:
            return None
        fractions = {
            mode: widths[(mode,)] / length
            for mode, length in enumerate(stream.shape)
            if mask.shape[mode] == 1 and (mode,) in widths
        }
        data_bytes = math.prod(stream.shape) * create_host_template(stream).itemsize
        max_fraction = min(_COMPRESSED_FRACTION * stream.memory / data_bytes, 0.5)
        return min(
            (k for k in fractions if fractions[k] <= max_fraction),
            key=fractions.__getitem__,
            default=None,
        )

    def _fit_compressed(
        self, mode: int, model: Truncation, sketches: Projections, max_ranks: Ranks, widths: Ranks
    ) -> tuple[Projection | None, Truncation]:
        """Iterate in memory on the data compressed along `mode`, from the model of its mean.

        Each fibre is wholly observed or missing, so the compression's squared error adds to that of
        any model within it. The projection is None if that error is too large or too uncertain.
        """
        stream, group = self._stream, (mode,)
        if self._rtol is not None:
            # The sketches overstate the other modes' ranks, by the edge of the imputed mean.
            widths = {g: min(width, widths[group]) for g, width in widths.items()}
        sums, _, variance = self._project_imputed(stream, model, sketches, widths)
        basis = self._extend_basis(model.bases[group], sums, group, widths[group])
        values = stream.compress_mode(adjoint(basis), mode)
        memory = int((1 - _COMPRESSED_FRACTION) * stream.memory)
        compressed = Stream(TensorSource(values), memory, values[:0].ravel().copy(), progress=False)
        compressed.state = replace(stream.state, exponent=0)
        model = Truncation(model.core, model.bases | {group: adjoint(basis) @ model.bases[group]})
        sums[mode] = multiply_mode(sums[mode], adjoint(basis), mode)
        offset = max(
            variance - compressed.compute_squared_residuals([(model.core, model.factors)])[0], 0.0
        )
        margin = compute_rounding_error_bound(
            math.sqrt(variance * stream.state.squared_norm), stream.x
        )
        is_final = margin <= _MAX_MARGIN_FRACTION * (
            self._target - offset if self._rtol else offset
        )
        offset = offset + margin if is_final else min(offset, self._target / 2 or math.inf)
        widths = limit_ranks_to_memory(compressed, widths)
        projection, model = self._run_passes(compressed, model, sums, max_ranks, widths, offset)
        truncation, squared_error, margin = projection
        projection = Projection(
            truncation.compose_with({group: basis}), squared_error + offset, margin
        )
        return projection if is_final else None, model.compose_with({group: basis})

    def _run_passes(
        self,
        stream: Stream,
        model: Truncation,
        sums: Projections,
        max_ranks: Ranks,
        widths: Ranks,
        offset: float = 0.0,
    ) -> tuple[Projection, Truncation]:
        """The last projection and model. `offset` is the data's squared error outside `stream`."""
        monitor, is_compressed = self._context.monitor, stream is not self._stream
        max_pass_count = _MAX_PASS_COUNT if monitor.max_iter == math.inf else monitor.max_iter
        previous_model, previous_error, min_error = model, 0.0, math.inf
        step_count = pass_count = stalled_count = 0
        while True:
            start_seconds, pass_count = monitor.seconds, pass_count + 1
            widths = widths if self._rtol is None else self._choose_widths(stream, model.ranks)
            sums, projection, model_error = self._project_imputed(stream, model, sums, widths)
            core, bases = projection.truncation
            outer_error = projection.squared_error + projection.margin + offset
            model_error += offset
            decrease = previous_error - model_error if pass_count > 1 else 0.0
            limits = self._get_rank_limits(
                projection.truncation, max_ranks, math.inf if stalled_count else outer_error
            )
            inner = _truncate_core(core, model.ranks, limits, abs(decrease))
            error = outer_error + compute_squared_residual(core, inner.core, inner.factors)
            restricted = restrict_sums(sums, inner)
            factors = projection.truncation.factors
            gain = sum(estimate_remaining_decreases(restricted, inner.core, factors))
            progress = max(gain + model_error - error, abs(decrease))
            is_stationary = progress <= self._tol * model_error
            if self._rtol is None:
                is_done = is_stationary or model_error - offset <= self._min_squared_error
                if not is_done and pass_count >= max_pass_count and not is_compressed:
                    monitor.record_iteration_limit()
                is_done = (
                    is_done
                    or pass_count >= max_pass_count
                    or not check_time_for_pass(monitor, start_seconds)
                )
            else:
                is_done = error <= self._target and (
                    model_error <= self._target or not check_time_for_pass(monitor, start_seconds)
                )
                has_progress = error < (1 - self._tol) * min_error or any(
                    inner.ranks[g] > r for g, r in model.ranks.items()
                )
                stalled_count, min_error = (
                    0 if has_progress else stalled_count + 1,
                    min(error, min_error),
                )
                if not is_done and (
                    stalled_count >= _MAX_STALLED_PASSES or not monitor.remaining_seconds
                ):
                    raise self._create_rtol_error(stream, widths, error)
            if is_done:
                return projection, inner.compose_with(bases)
            model = self._update_model(inner.compose_with(bases), restricted)
            if is_compressed and stream.state.missing_mask is not None:
                model = _solve_factor_rows(stream.source.array, stream.state.missing_mask, model)
            # Nesterov's schedule, restarted after an increase, and lowered where errors fall fast.
            step_count = step_count + 1 if decrease > 0 else 0
            momentum = (
                step_count
                and _fits_joint_core(stream, model)
                and min(step_count / (step_count + 3), model_error / previous_error)
            )
            model, previous_model, previous_error = (
                _extrapolate_truncation(model, previous_model, momentum),
                model,
                model_error,
            )
            del projection, core, inner, restricted

    def _choose_widths(self, stream: Stream, ranks: Ranks) -> dict[Group, int]:
        shape = stream.merged_shape
        widths = {g: min(compute_sketch_size(r + r // 2), shape[g[0]]) for g, r in ranks.items()}
        return limit_ranks_to_memory(stream, widths, ranks)

    def _create_rtol_error(self, stream: Stream, widths: Ranks, squared_error: float) -> Exception:
        shape, error = stream.merged_shape, math.sqrt(squared_error / stream.state.squared_norm)
        result = f"rank {get_core_shape(widths, shape)} gives {error:.3g}"
        if not self._context.monitor.remaining_seconds:
            return ValueError(f"rtol={self._rtol!r} cannot be reached within max_time; {result}")
        requested = {group: min(2 * width, shape[group[0]]) for group, width in widths.items()}
        return create_memory_error(self._stream, f"rtol={self._rtol!r} ({result})", requested)

    def _get_rank_limits(
        self, projected: Truncation, max_ranks: Ranks, outer_error: float
    ) -> dict[Group, int]:
        """The ranks that the requested size allows or needs, within the factors' widths."""
        core, widths = projected.core, projected.ranks
        if self._max_params is not None:
            ordered = pad_truncation(compute_sf_hosvd(core, widths, None, 0.0), widths)
            return RankTable(ordered, self._stream.merged_shape).select_most_accurate_ranks(
                self._max_params
            )
        limits = {group: min(max_ranks[group], width) for group, width in widths.items()}
        if outer_error < self._target:
            return compute_sf_hosvd(core, limits, None, self._target - outer_error).ranks
        return limits

    def _extend_basis(
        self, basis: HostArray, sums: Projections, group: Group, width: int
    ) -> HostArray:
        """`basis`, followed by the leading directions of the sums outside it."""
        if (extra_count := width - basis.shape[1]) == 0:
            return basis
        deflated = {
            k: sums[k] - multiply_mode(multiply_mode(sums[k], adjoint(basis), k), basis, k)
            for k in group
        }
        extra = find_basis(deflated, group, extra_count, self._context.generator)
        extended = orthonormalize_columns(np.concatenate([basis, extra], axis=1))
        return np.concatenate([basis, extended[:, basis.shape[1] :]], axis=1)

    def _project_imputed(
        self, stream: Stream, model: Truncation, sums: Projections, widths: Ranks
    ) -> tuple[Projections, Projection, float]:
        """One pass: the imputed data's sums and projection, and the model's observed error²."""
        bases = {g: self._extend_basis(u, sums, g, widths[g]) for g, u in model.bases.items()}
        sums.clear()
        padding = [
            (0, w - r)
            for w, r in zip(
                get_core_shape(widths, stream.merged_shape), model.core.shape, strict=True
            )
        ]
        projected = Truncation(np.pad(model.core, padding), bases)
        adjoints = get_adjoints(projected.factors)
        sums, model_error = stream.project_residual(adjoints, (model.core, model.factors))
        residual_core = multiply_mode(sums[0], adjoints[0], 0)
        for mode, factor in enumerate(projected.factors):
            sums[mode] += multiply_mode(projected.core, factor, mode)
        # The model lies within the factors, so they lose only part of the residual.
        squared_error = max(model_error - compute_squared_norm(residual_core), 0.0)
        margin = ROUNDING_SAFETY_FACTOR * compute_rounding_error_bound(model_error, stream.x)
        truncation = Truncation(projected.core + residual_core, bases)
        return sums, Projection(truncation, squared_error, margin), model_error

    def _update_model(self, model: Truncation, sums: Projections) -> Truncation:
        """Truncate the imputed data's projection on the tangent space at `model`."""
        generator = self._context.generator
        bases = {g: find_basis(sums, g, rank, generator) for g, rank in model.ranks.items()}
        adjoints = get_adjoints(Truncation(model.core, bases).factors)
        overlaps = {k: adjoints[k] @ u for group, u in model.bases.items() for k in group}
        cores = (multiply_modes(sums[k], overlaps | {k: adjoints[k]}) for k in overlaps)
        return Truncation(
            reduce(add, cores) - (len(overlaps) - 1) * multiply_modes(model.core, overlaps), bases
        )


def _truncate_core(core: HostArray, ranks: Ranks, limits: Ranks, min_gain: float) -> Truncation:
    """The core at `ranks`, or at higher ones if the strongest unused direction has `min_gain`."""
    widths = {group: core.shape[group[0]] for group in ranks}
    unused = {
        group: find_leading_subspace(list_unfoldings(core, group), TruncationRule(widths[group]))[
            1
        ][rank : limits[group]]
        for group, rank in ranks.items()
    }
    strongest = max(eigenvalues.max(initial=0.0) for eigenvalues in unused.values())
    threshold = _MIN_DIRECTION_RATIO * strongest if strongest > min_gain else math.inf
    new_ranks = {
        g: min(rank + int((unused[g] > threshold).sum()), limits[g]) for g, rank in ranks.items()
    }
    if new_ranks != ranks:
        return pad_truncation(compute_sf_hosvd(core, new_ranks), new_ranks)
    bases = {g: backend.asarray_like(np.eye(widths[g], rank), core) for g, rank in ranks.items()}
    return Truncation(project_groups(core, bases), bases)


def _solve_factor_rows(values: HostArray, missing_mask: HostArray, model: Truncation) -> Truncation:
    """One sweep of alternating least squares on the observed entries, in the modes of the mask.

    Each row of a factor has its own normal equations, which the compact mask makes cheap.
    """
    (core, bases), order = model, values.ndim
    for mode in (k for k in range(order) if missing_mask.shape[k] > 1 and (k,) in bases):
        others = {k: u for group, u in bases.items() for k in group if k != mode}
        design = multiply_modes(core, others)
        residual = values - multiply_mode(design, bases[mode,], mode)
        np.copyto(residual, 0, where=missing_mask)
        gradient = compute_cross_gram(residual, design, mode)
        del residual
        repeating = [k for k in range(order) if missing_mask.shape[k] == 1 and k != mode]
        varying = [k for k in range(order) if k != mode and k not in repeating]
        weights = np.where(unfold(missing_mask, mode), _MISSING_WEIGHT, 1.0)
        blocks = design.transpose(*varying, mode, *repeating)
        blocks = blocks.reshape(weights.shape[1], core.shape[mode], -1)
        grams = np.tensordot(weights, blocks @ adjoint(blocks), 1)
        step = solve_right(gradient[:, None, :], add_damping(grams, backend.get_eps(grams)))[
            :, 0, :
        ]
        factor = bases[mode,] + step
        bases = bases | {(mode,): orthonormalize_columns(factor)}
        core = multiply_mode(core, adjoint(bases[mode,]) @ factor, mode)
    return Truncation(core, bases)


def _fits_joint_core(stream: Stream, model: Truncation) -> bool:
    """Whether the memory limit holds the core of a sum of two models, large at high order."""
    pairs = zip(model.core.shape, stream.merged_shape, strict=True)
    core_bytes = math.prod(min(2 * rank, length) for rank, length in pairs) * model.core.itemsize
    return core_bytes <= _JOINT_CORE_FRACTION * stream.memory


def _extrapolate_truncation(model: Truncation, previous: Truncation, momentum: float) -> Truncation:
    """model + momentum · (model − previous), truncated to the ranks of `model`."""
    if not momentum:
        return model
    bases = {
        group: orthonormalize_columns(np.concatenate([basis, previous.bases[group]], axis=1))
        for group, basis in model.bases.items()
    }
    current_core, previous_core = (
        project_groups(item.core, {g: adjoint(u) @ bases[g] for g, u in item.bases.items()})
        for item in (model, previous)
    )
    core = (1 + momentum) * current_core - momentum * previous_core
    return pad_truncation(compute_sf_hosvd(core, model.ranks), model.ranks).compose_with(bases)

"""Projects streamed data on a core that fits in memory, on which the ordinary solvers then run.

The first pass sketches every mode. Each later one is a step of orthogonal iteration on all the
factors at once, which are oversampled. The core is a projection of the data, so a model's squared
error is its error on the core plus that of the projection.
"""

import math

import numpy as np

from tenfold import _backend as backend
from tenfold._backend import adjoint, draw_gaussian
from tenfold._data.dense import DenseData
from tenfold._data.stream import Projections, Stream
from tenfold._decomposition.tucker.hooi import Hooi
from tenfold._decomposition.tucker.streamed_factors import (
    Projection,
    Ranks,
    check_time_for_pass,
    create_host_template,
    create_memory_error,
    estimate_remaining_decreases,
    estimate_required_bytes,
    find_basis,
    get_adjoints,
    limit_ranks_to_memory,
    restrict_sums,
)
from tenfold._decomposition.tucker.streamed_imputation import StreamImputer
from tenfold._decomposition.tucker.streamed_one_mode import project_one_mode
from tenfold._decomposition.tucker.streamed_schedule import RANK_TOL, PassSchedule
from tenfold._linalg.groups import Group, list_per_mode
from tenfold._linalg.hosvd import Truncation, compute_sf_hosvd, pad_truncation
from tenfold._linalg.mode_products import multiply_mode
from tenfold._linalg.randomized import compute_sketch_size
from tenfold._linalg.reductions import compute_squared_norm, compute_squared_residual
from tenfold._linalg.rounding import (
    ROUNDING_SAFETY_FACTOR,
    compute_max_squared_error,
    compute_rounding_error_bound,
    is_rounding_negligible,
)
from tenfold._linalg.subspace import TruncationRule, find_leading_subspace
from tenfold._models.tucker_ranks import get_core_shape, group_modes_by_size
from tenfold._solver.context import SolverContext

# Sweeps on the core that predict what another pass would gain.
_CORE_SWEEP_COUNT = 4
# Random projections per mode in the first pass where the rank is unknown, by the number of long
# modes. A sketch then has several hundred columns: more show higher ranks, and cost more.
_SKETCH_SIZES = {1: 128, 2: 128, 3: 24}
_MIN_SKETCH_SIZE = 12
# The fraction of the allowed squared error that one mode's sketch may leave out.
_SKETCH_ERROR_FRACTION = 0.9
# Rounding may take this fraction of the allowed squared error before a pass measures the error.
_MAX_MARGIN_FRACTION = 0.02
# Modes of one size get one factor, so that a model may share it, up to this width or this many
# times their own.
_MAX_CHEAP_JOINT_WIDTH, _MAX_JOINT_GROWTH = 48, 1.6
# Factors from a sketch get another pass before they grow, if their squared error is nearer to the
# allowed one than to this multiple of it.
_MAX_SKETCH_EXCESS = 1.3
# Factors that cannot grow by this factor in memory are not worth another pass.
_MIN_MEMORY_GROWTH = 1.2


class StreamProjector:
    """`ranks` limits each group's rank; a mode in none of them stays uncompressed.

    With `rtol`, the ranks come from the data. The memory limit may lower them to `min_ranks`, by
    default not at all. `joins_modes` lets modes of equal size take one factor. `is_measured_later`
    is for a caller that reads the data once more itself. With missing entries, `max_params` limits
    the model that imputes them.
    """

    def __init__(
        self,
        stream: Stream,
        ranks: Ranks,
        context: SolverContext,
        rtol: float | None = None,
        *,
        min_ranks: Ranks | None = None,
        max_params: int | None = None,
        joins_modes: bool = False,
        is_measured_later: bool = False,
    ) -> None:
        self._stream, self._shape, self._context = stream, stream.merged_shape, context
        compressed_modes = {mode for group in ranks for mode in group}
        self._ranks = dict(ranks) | {
            (mode,): n for mode, n in enumerate(self._shape) if mode not in compressed_modes
        }
        self._rtol, self._max_params = rtol, max_params
        self._min_ranks = min_ranks or self._ranks
        self._joins_modes, self._is_measured_later = joins_modes, is_measured_later
        self._max_squared_error = math.inf

    def project(self, allows_large_core: bool = False) -> DenseData:
        """The core of the data or the imputed data; a large core is projected in one mode only."""
        stream = self._stream
        projection = self._project_one_mode() if allows_large_core else None
        (core, bases), *errors = projection or self._project_all_modes()
        core = backend.asarray_like(core, stream.x)
        outer_bases = {
            group: backend.asarray_like(basis, core)
            for group, basis in bases.items()
            if basis.shape[0] > basis.shape[1]
        }
        squared_norm, exponent = compute_squared_norm(core), stream.state.exponent
        return DenseData(
            self._shape, squared_norm, exponent, core, None, errors[0], errors[1], outer_bases
        )

    def _project_one_mode(self) -> Projection | None:
        stream, shape = self._stream, self._shape
        # Workers would exchange the whole projection, where they otherwise send small sums.
        if stream.is_on_cluster or stream.state.missing_fraction:
            return None
        modes = [mode for mode in range(len(shape)) if (mode,) in self._ranks]
        return project_one_mode(stream, modes, self._ranks, self._rtol, self._context.generator)

    def _project_all_modes(self) -> Projection:
        stream = self._stream
        sums, widths = self._sketch_modes()
        if stream.state.missing_fraction:
            imputer = StreamImputer(stream, self._context, self._rtol, self._max_params)
            return imputer.run(sums, self._ranks, widths)
        widths = self._join_modes(sums, widths) if self._joins_modes else widths
        return self._run_passes(sums, widths)

    def _sketch_modes(self) -> tuple[Projections, dict[Group, int]]:
        """Sketches of all modes, and the widths that their factors need."""
        shape, stream = self._shape, self._stream
        long_mode_count = sum(length > _MIN_SKETCH_SIZE for length in shape)
        if self._rtol is None:
            widths = {g: min(compute_sketch_size(r), shape[g[0]]) for g, r in self._ranks.items()}
            widths = limit_ranks_to_memory(stream, widths, self._min_ranks)
            sizes = {
                group: width
                if long_mode_count < 3
                else min(width, max(width // 2, _MIN_SKETCH_SIZE))
                for group, width in widths.items()
            }
        else:
            size = _SKETCH_SIZES.get(long_mode_count, _MIN_SKETCH_SIZE)
            sizes = limit_ranks_to_memory(stream, {g: min(size, shape[g[0]]) for g in self._ranks})
        generator, template = self._context.generator, create_host_template(stream)
        sums = stream.compute_sketches(
            {
                mode: np.eye(size)
                if size == shape[mode]
                else draw_gaussian(generator, (size, shape[mode]), template) / size**0.5
                for group, size in sizes.items()
                for mode in group
            }
        )
        if self._rtol is not None:
            squared_norm = stream.state.squared_norm
            self._max_squared_error = compute_max_squared_error(self._rtol, squared_norm, stream.x)
            widths = {group: self._estimate_width(sums, group) for group in self._ranks}
        return sums, limit_ranks_to_memory(stream, widths, sums=sums)

    def _estimate_width(self, sketches: Projections, group: Group) -> int:
        """Random projections keep squared norms on average, so a sketch's tail is the data's."""
        length = self._shape[group[0]]
        rule = TruncationRule(length, _SKETCH_ERROR_FRACTION * self._max_squared_error, True)
        rank = find_leading_subspace([(sketches[k], k) for k in group], rule).basis.shape[1]
        return min(compute_sketch_size(rank), length)

    def _join_modes(self, sketches: Projections, widths: dict[Group, int]) -> dict[Group, int]:
        for group in group_modes_by_size(self._shape):
            own_widths = [widths[(mode,)] for mode in group]
            width = (
                min(sum(own_widths), self._shape[group[0]])
                if self._rtol is None
                else max(*own_widths, self._estimate_width(sketches, group))
            )
            joined = {g: w for g, w in widths.items() if g[0] not in group} | {group: width}
            is_cheap = width <= max(_MAX_CHEAP_JOINT_WIDTH, _MAX_JOINT_GROWTH * max(own_widths))
            if is_cheap and estimate_required_bytes(self._stream, joined) <= self._stream.memory:
                widths = joined
        return widths

    def _run_passes(self, sums: Projections, widths: dict[Group, int]) -> Projection:
        stream, limit, monitor = self._stream, self._max_squared_error, self._context.monitor
        squared_norm = stream.state.squared_norm
        rounding_error_bound = compute_rounding_error_bound(squared_norm, stream.x)
        previous_error = _MAX_SKETCH_EXCESS * limit
        schedule = PassSchedule(stream, limit, self._max_params is None, self._is_measured_later)
        while True:
            start_seconds, margin = monitor.seconds, ROUNDING_SAFETY_FACTOR * rounding_error_bound
            bases = {g: find_basis(sums, g, w, self._context.generator) for g, w in widths.items()}
            factors = list_per_mode(bases, len(self._shape))
            sums.clear()
            sums = stream.compute_projections(get_adjoints(factors))
            projected = Truncation(multiply_mode(sums[0], adjoint(factors[0]), 0), bases)
            squared_error = max(squared_norm - compute_squared_norm(projected.core), 0.0)
            if squared_error - margin <= limit:
                inner = self._truncate_core(projected.core, max(squared_error - margin, 0.0))
                core_error = compute_squared_residual(projected.core, inner.core, inner.factors)
                restricted = restrict_sums(sums, inner)
                decreases = estimate_remaining_decreases(restricted, inner.core, factors)
                needs_measurement = self._needs_measurement(core_error, squared_error)
                if schedule.needs_another_pass(
                    sum(decreases), core_error, squared_error, needs_measurement
                ) and check_time_for_pass(monitor, start_seconds):
                    is_rank_known = self._rtol is None and self._max_params is None
                    sums = restricted if is_rank_known else sums
                    continue
                del restricted
                projected = self._update_one_factor(projected, sums, decreases)
                factors = projected.factors
                squared_error = max(squared_norm - compute_squared_norm(projected.core), 0.0)
                if self._needs_measurement(core_error, squared_error):
                    (squared_error,) = stream.compute_squared_residuals([(projected.core, factors)])
                    margin = 0.0
                if self._is_measured_later or squared_error + margin <= limit:
                    return Projection(projected, squared_error, margin)
            # Near the limit, better factors of the same widths may be enough.
            if previous_error - squared_error <= abs(squared_error - limit):
                widths = self._increase_widths(widths, squared_error)
            previous_error = min(squared_error, previous_error)

    def _needs_measurement(self, core_error: float, projection_error: float) -> bool:
        """Whether rounding in `projection_error` would show in the model's error."""
        bound = compute_rounding_error_bound(self._stream.state.squared_norm, self._stream.x)
        # Under `max_params` the model may use all the columns, not only the inner ones.
        min_error = projection_error + (core_error if self._max_params is None else 0.0)
        return not self._is_measured_later and (
            not is_rounding_negligible(bound, min_error)
            or ROUNDING_SAFETY_FACTOR * bound > _MAX_MARGIN_FRACTION * self._max_squared_error
        )

    def _update_one_factor(
        self, projected: Truncation, sums: Projections, decreases: list[float]
    ) -> Truncation:
        """The projection with the unshared factor that gains most found anew, which needs no pass.

        Factors that are all updated at once need not match each other: those of a matrix come from
        two independent subspace iterations.
        """
        modes = [group[0] for group in projected.bases if len(group) == 1]
        if not modes:
            return projected
        mode = max(modes, key=decreases.__getitem__)
        width = projected.core.shape[mode]
        basis = find_basis(sums, (mode,), width, self._context.generator)
        core = multiply_mode(sums[mode], adjoint(basis), mode)
        return Truncation(core, projected.bases | {(mode,): basis})

    def _truncate_core(self, core: backend.HostArray, projection_error: float) -> Truncation:
        """The core at about the ranks that the model will have."""
        if self._rtol is not None:
            sizes: Ranks = {(mode,): width for mode, width in enumerate(core.shape)}
            return compute_sf_hosvd(core, sizes, None, self._max_squared_error - projection_error)
        ranks = {group: min(rank, core.shape[group[0]]) for group, rank in self._ranks.items()}
        inner = pad_truncation(compute_sf_hosvd(core, ranks), ranks)
        squared_error = compute_squared_residual(core, inner.core, inner.factors) + projection_error
        hooi = Hooi(core, self._stream.state.squared_norm, inner, squared_error, RANK_TOL)
        hooi.run(_CORE_SWEEP_COUNT)
        return hooi.truncation

    def _increase_widths(self, widths: dict[Group, int], squared_error: float) -> dict[Group, int]:
        stream = self._stream
        requested = {g: min(2 * width + 8, self._shape[g[0]]) for g, width in widths.items()}
        granted = limit_ranks_to_memory(stream, requested, widths)
        growth = estimate_required_bytes(stream, granted) / estimate_required_bytes(stream, widths)
        if growth < _MIN_MEMORY_GROWTH and (granted != requested or granted == widths):
            error = math.sqrt(squared_error / stream.state.squared_norm)
            result = f"rank {get_core_shape(widths, self._shape)} gives {error:.3g}"
            if requested == widths:
                raise ValueError(f"rtol={self._rtol!r} cannot be reached; {result}")
            raise create_memory_error(stream, f"rtol={self._rtol!r} ({result})", requested)
        return granted

"""A CP fit at a fixed rank: several starts on a Tucker core, then sweeps on the data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import mul

from tenfold._backend import (
    Array,
    Generator,
    draw_gaussian,
    get_namespace,
    is_complex,
    is_on_accelerator,
    should_compute_on_host,
    to_contiguous,
    to_double,
    to_host,
)
from tenfold._decomposition.cp.als import Problem, State, create_state
from tenfold._decomposition.cp.exchange import exchange_components
from tenfold._decomposition.cp.initialization import (
    compute_orthogonal_terms,
    draw_random_factors,
    resize_factors,
    share_factors,
    solve_matrix_pencil,
)
from tenfold._decomposition.cp.runner import (
    BARRIER_SIZE,
    MAX_EXACT_ERROR,
    Schedule,
    SweepRunner,
    compute_exact_threshold,
)
from tenfold._decomposition.cp.targets import CoordinateTarget, DenseTarget, ExpandedTarget
from tenfold._linalg.groups import Group
from tenfold._linalg.hosvd import Truncation, compute_sf_hosvd
from tenfold._linalg.matrix import compute_eigh
from tenfold._linalg.reductions import compute_gram, compute_projection_error, compute_squared_norm
from tenfold._models.tucker_ranks import get_core_shape
from tenfold._utils.memory import check_memory_available

# The penalty that remains at convergence, relative to the squared error. It bounds components that
# would diverge, and then raises the error by about this fraction times their size.
MIN_PENALTY_STRENGTH = 1e-4
# The starts cycle through these initial penalties: a strong one avoids degenerate components, and
# a weak one keeps small components.
_INITIAL_STRENGTHS, _NONNEGATIVE_STRENGTHS = [1.0, 1.0, 0.1], [0.1, 1.0]
# Most of a sparse tensor is residual, and a penalty in proportion to it would remove components.
_SPARSE_STRENGTHS = [0.003, 0.03]
# The core has rank slope · R + offset in each mode. A larger core leaves less to do on the data.
_CORE_RANK_SLOPE, _CORE_RANK_OFFSET = 1.5, 4
# A sparse tensor's core has this many more columns than the rank. It is used if the product with
# the other modes' bases has at most this many columns and entries.
_SPARSE_RANK_OFFSET, _MAX_SPARSE_WIDTH, _MAX_SPARSE_PRODUCT_SIZE = 4, 4096, 1 << 25
# A mode is projected only if that leaves at most this fraction of it.
_MAX_CORE_FRACTION = 0.7
# Costs in multiply-adds of a large matrix product: the calls of one sweep, one start's share of
# them, and one multiply-add in a small solve or Gram matrix.
_CALL_COST, _START_COST, _SMALL_PRODUCT_COST = 3e6, 2e5, 6
# The starts together may cost this fraction of a sweep on the data, or one sweep's calls.
_SEARCH_COST_FRACTION = 0.12
_MAX_START_COUNT = 8
# Fits of shared factors or of incomplete data have more local minima, and no projection to make
# starts cheap, so their starts may cost this much a sweep.
_EXTENDED_SEARCH_COST = 6e7
# One multiply-add of a non-negative update costs this much, since it runs elementwise.
_HALS_COST = 30
# The algebraic start is tried if the squared singular values drop by this factor after the rank,
# and accepted within this many standard deviations of the error that noise would leave.
_MIN_SPECTRAL_GAP, _NOISE_DEVIATIONS = 3.0, 5.0
# A start from the pencil that needs more sweeps than this is no better than a random one.
_MAX_PENCIL_SWEEP_COUNT = 100
# A sweep and its driver hold about this many copies of the factors and Gram matrices.
_STATE_COPY_COUNT = 10
# The default `tol` for sweeps on the data, and its lower limit on a core, where sweeps are cheap.
_DATA_TOL, _MIN_CORE_TOL = 1e-2, 5e-4
# Where only noise is left, sweeps on the data converge within a few steps. A larger `tol` saves the
# last of them.
_NOISE_ONLY_TOL = 10 * _MIN_CORE_TOL
# Non-negative sweeps are not cheap even on a core of dense data, so they stop sooner.
_MIN_NONNEGATIVE_TOL = 3e-3


@dataclass(frozen=True)
class CPSolver:
    """Fits problems with one runner, random generator, `tol` and `n_init`."""

    runner: SweepRunner
    generator: Generator
    tol: float | None = None
    start_count: int | None = None
    final_strength: float = MIN_PENALTY_STRENGTH
    max_sweep_count: float = math.inf

    def solve(
        self,
        problem: Problem,
        rank: int,
        start: Sequence[Array] | None = None,
        target_squared_error: float = 0.0,
    ) -> State:
        """Return the best state found from `start`, or from the solver's own starts."""
        check_sweep_memory(problem, rank, self.start_count or 1)
        schedule = replace(
            self.create_schedule(problem, rank), target_squared_error=target_squared_error
        )
        state: State | None
        if start is not None:
            state = create_state(problem, start)
            if start[0].shape[1] != rank:
                error = math.sqrt(float(state.squared_error[0]))
                start = resize_factors(problem, start, rank, error, self.generator)
                state = create_state(problem, start)
            return self.runner.run(problem, state, schedule)
        search_problem, bases = problem, [None] * len(problem.target.shape)
        if (projection := self._project_data(problem, rank)) is not None:
            core, core_bases = projection
            if problem.nonnegative_modes:
                search_problem = replace(problem, target=ExpandedTarget(core, core_bases))
            else:
                search_problem, bases = replace(problem, target=core), core_bases
        expand = partial(expand_factors, bases=bases)
        runner = self.runner.as_search(expand)
        state = self._solve_algebraically(runner, search_problem, problem, rank, schedule)
        if state is not None and self.tol is None:
            schedule = replace(schedule, tol=_NOISE_ONLY_TOL)
        if state is None:
            schedule = replace(schedule, has_barrier=True)
            starts, search_schedule = self._create_starts(search_problem, problem, rank, schedule)
            runner = self.runner if search_problem is problem else runner
            state = runner.run(search_problem, starts, search_schedule)
            shape = problem.target.shape
            noise_fraction = sum(shape) / (problem.observed_count or math.prod(shape))
            state = exchange_components(
                runner, search_problem, state, search_schedule, noise_fraction, self.generator
            )
            if search_problem is problem:
                return state
        # On a core the error carries over exactly; on an expanded core it is only an estimate.
        squared_error = None if problem.nonnegative_modes else state.squared_error
        state = create_state(problem, expand(state.factors), squared_error)
        return self.runner.run(problem, state, replace(schedule, min_window=1))

    def _project_data(
        self, problem: Problem, rank: int
    ) -> tuple[DenseTarget, list[Array | None]] | None:
        """Return a Tucker core to search on and its bases, or None if no core would pay."""
        target, ranks = problem.target, get_core_ranks(problem, rank)
        if ranks and isinstance(target, DenseTarget):
            truncation = compute_sf_hosvd(target.x, ranks, self.generator, use_loose_tolerance=True)
            return project_target(target, truncation)
        if not (ranks and isinstance(target, CoordinateTarget) and target.is_sparse):
            return None
        ranks = {group: min(size, rank + _SPARSE_RANK_OFFSET) for group, size in ranks.items()}
        core_shape = get_core_shape(ranks, target.shape)
        widths = [math.prod(core_shape) // size for size in core_shape]
        product_size = max(map(mul, widths, target.shape))
        if max(widths) > _MAX_SPARSE_WIDTH or product_size > _MAX_SPARSE_PRODUCT_SIZE:
            return None
        bases = {
            group: draw_gaussian(self.generator, (target.shape[group[0]], size), target.template)
            for group, size in ranks.items()
        }
        truncation = target.projector.run_hooi_sweep(bases)
        core = to_contiguous(truncation.core)
        squared_norm = compute_squared_norm(core)
        return DenseTarget(core, squared_norm, max(1 - squared_norm, 0.0)), truncation.factors

    def create_schedule(self, problem: Problem, rank: int) -> Schedule:
        """Return the schedule of a run on the data from a single start."""
        tol = self._get_tol(problem, rank, 1.0)
        return Schedule(self.final_strength, tol, max_sweep_count=self.max_sweep_count)

    def _solve_algebraically(
        self,
        runner: SweepRunner,
        problem: Problem,
        data_problem: Problem,
        rank: int,
        schedule: Schedule,
    ) -> State | None:
        """Return the fit from a matrix pencil if it leaves only noise, so that no restart pays."""
        target, sizes = problem.target, sorted(problem.target.shape)
        is_dense = is_unconstrained(problem) and is_unconstrained(data_problem)
        if self.start_count or not is_dense or len(sizes) < 3:
            return None
        assert isinstance(target, DenseTarget)
        if sizes[-1] <= rank or sizes[-2] < rank:
            return None
        spectrum, _ = compute_eigh(compute_gram(target.x, target.shape.index(sizes[-1])))
        if spectrum[rank - 1] <= _MIN_SPECTRAL_GAP * spectrum[rank]:
            return None
        ranks: dict[Group, int] = {
            (mode,): rank for mode, size in enumerate(target.shape) if size > rank
        }
        core, bases = project_target(target, compute_sf_hosvd(target.x, ranks))
        if sorted(core.shape)[-2] < rank:
            return None
        core_problem, tol = replace(problem, target=core), self._get_tol(data_problem, rank, 0.0)
        factors = solve_matrix_pencil(core.x / core.norm, self.generator)
        state = runner.as_search(partial(expand_factors, bases=bases)).run(
            core_problem,
            create_state(core_problem, factors),
            replace(schedule, tol=tol, max_sweep_count=_MAX_PENCIL_SWEEP_COUNT),
        )
        assert isinstance(data_problem.target, DenseTarget)
        noise_level = _estimate_noise_level(data_problem.target, core, rank)
        limit = max(
            noise_level, schedule.target_squared_error, compute_exact_threshold(data_problem)
        )
        size = float(get_namespace(state.age).sum(state.squared_weights**0.5)) / math.sqrt(rank)
        if size > BARRIER_SIZE:
            # The pencil has no penalty, so it may have fitted the noise with diverging components.
            limit = MAX_EXACT_ERROR**2
        if float(state.squared_error[0]) > limit and runner.check_limits():
            return None
        return create_state(problem, expand_factors(state.factors, bases), state.squared_error)

    def _get_tol(self, problem: Problem, rank: int, cost_fraction: float) -> float:
        if self.tol is not None:
            return self.tol
        shape = problem.target.shape
        # Fitting the noise lowers the error by half the ratio of parameters to entries. An
        # optimization error well below that does not change the components.
        noise_fraction = rank * sum(shape) / math.prod(shape) / 2
        is_dense = isinstance(problem.target, DenseTarget)
        min_tol = _MIN_NONNEGATIVE_TOL if problem.nonnegative_modes and is_dense else _MIN_CORE_TOL
        return max(min(_DATA_TOL * cost_fraction**2, 0.1 * noise_fraction), min_tol)

    def _create_starts(
        self, problem: Problem, data_problem: Problem, rank: int, schedule: Schedule
    ) -> tuple[State, Schedule]:
        target, xp = problem.target, get_namespace(problem.target.template)
        start_cost = estimate_start_cost(problem, rank)
        data_cost = estimate_start_cost(data_problem, rank)
        is_projectable = isinstance(target, DenseTarget | ExpandedTarget)
        if is_projectable and len(problem.groups) == len(target.shape):
            max_cost = _CALL_COST * (2 if problem.nonnegative_modes else 1)
        else:
            max_cost = _EXTENDED_SEARCH_COST
        max_cost = max(max_cost, _SEARCH_COST_FRACTION * data_cost)
        count = self.start_count or min(max(int(max_cost / start_cost), 1), _MAX_START_COUNT)
        factors = draw_random_factors(problem, rank, count, self.generator)
        if isinstance(target, DenseTarget) and not problem.nonnegative_modes:
            # Up to half of the starts come from singular vectors, which suit smooth data.
            x = to_double(target.x) / target.norm
            first_modes = range(min((count + 1) // 2, x.ndim))
            starts = [
                resize_factors(problem, share_factors(problem, terms), rank, 0.0, self.generator)
                for terms in (compute_orthogonal_terms(x, rank, mode) for mode in first_modes)
            ]
            if len(starts) < count:
                starts.append([factor[len(starts) :, :, :] for factor in factors])
            factors = [xp.concat(parts) for parts in zip(*starts, strict=True)]
        cycle = _NONNEGATIVE_STRENGTHS if problem.nonnegative_modes else _INITIAL_STRENGTHS
        if isinstance(data_problem.target, CoordinateTarget) and data_problem.target.is_sparse:
            cycle = _SPARSE_STRENGTHS
        strengths = [cycle[start % len(cycle)] for start in range(count)]
        tol = self._get_tol(data_problem, rank, start_cost / data_cost)
        state = create_state(problem, factors)
        state = state._replace(squared_error=xp.clip(state.squared_error, max=1.0))
        return state, replace(schedule, initial_strengths=strengths, tol=tol)


def check_sweep_memory(problem: Problem, rank: int, start_count: int) -> None:
    """Raise MemoryError unless a batch of this rank fits in memory."""
    target = problem.target
    state_size = _STATE_COPY_COUNT * rank * (rank + sum(target.shape))
    check_memory_available(
        f"a CP fit of rank {rank} with n_init={start_count}",
        start_count
        * (state_size + target.count_workspace(rank))
        * (16 if is_complex(target.template) else 8),
        is_on_accelerator(target.template),
    )


def is_unconstrained(problem: Problem) -> bool:
    """Return whether the data is dense, and no mode is shared or non-negative."""
    return (
        isinstance(problem.target, DenseTarget)
        and not problem.nonnegative_modes
        and len(problem.groups) == len(problem.target.shape)
    )


def _estimate_noise_level(data: DenseTarget, core: DenseTarget, rank: int) -> float:
    """Return the largest squared error that a CP model plus white noise would plausibly leave.

    This is an F-test against the Tucker model of `core`, which contains the CP model.
    """
    entry_count, order = math.prod(core.shape), len(core.shape)
    factor_count = sum(r * (size - r) for r, size in zip(core.shape, data.shape, strict=True))
    residual = core.projection_squared_error - data.projection_squared_error
    variance = residual / max(math.prod(data.shape) - entry_count - factor_count, 1)
    surplus = max(entry_count - rank * (sum(core.shape) - order + 1), 1)
    increase = variance * (surplus + _NOISE_DEVIATIONS * math.sqrt(2 * surplus))
    return (core.projection_squared_error + increase) / core.norm**2


def compute_core_rank(rank: int) -> int:
    """Return the rank of the Tucker core on which a CP model of `rank` is searched for."""
    return int(_CORE_RANK_SLOPE * rank) + _CORE_RANK_OFFSET


def get_core_ranks(problem: Problem, rank: int) -> dict[Group, int]:
    """Return the core's rank for each group that is long enough to be worth projecting."""
    shape, ranks = problem.target.shape, {}
    for group in problem.groups:
        size = shape[group[0]]
        core_rank = min(compute_core_rank(rank), len(group) * math.prod(shape) // size)
        if core_rank <= _MAX_CORE_FRACTION * size:
            ranks[group] = core_rank
    return ranks


def project_target(
    target: DenseTarget, truncation: Truncation
) -> tuple[DenseTarget, list[Array | None]]:
    """Return the target of a truncation's core, and the basis of each mode.

    Small ones leave a GPU for the host, where their sweeps take less time.
    """
    squared_norm = target.norm**2 - target.projection_squared_error
    core, bases = truncation.core, truncation.factors
    discarded, _ = compute_projection_error(target.x, squared_norm, core, bases)
    if is_on_accelerator(core) and should_compute_on_host(core, *truncation.bases.values()):
        core, bases = to_host(core), [None if basis is None else to_host(basis) for basis in bases]
    core = to_contiguous(to_double(core))
    return (
        DenseTarget(core, compute_squared_norm(core), discarded + target.projection_squared_error),
        [None if basis is None else to_double(basis) for basis in bases],
    )


def expand_factors(factors: Sequence[Array], bases: Sequence[Array | None]) -> list[Array]:
    """Map factors from a core's coordinates to the data's."""
    pairs = zip(factors, bases, strict=True)
    return [factor if basis is None else factor @ basis.mT for factor, basis in pairs]


def estimate_start_cost(problem: Problem, rank: int) -> float:
    """Return the multiply-adds that one start adds to a sweep."""
    shape = problem.target.shape
    solve_cost = _SMALL_PRODUCT_COST * (3 * sum(shape) + len(shape) * rank)
    hals_cost = _HALS_COST * sum(shape[mode] for mode in problem.nonnegative_modes)
    return (
        problem.target.estimate_sweep_cost(rank) + rank**2 * (solve_cost + hals_cost) + _START_COST
    )

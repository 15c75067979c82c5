"""The oversampled factors of a streamed fit: their widths under a memory limit, and updates."""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from tenfold import _backend as backend
from tenfold._backend import Generator, HostArray, adjoint, unfold
from tenfold._data.stream import Projections, Stream
from tenfold._linalg.groups import Group
from tenfold._linalg.hosvd import Truncation
from tenfold._linalg.matrix import orthonormalize_columns
from tenfold._linalg.mode_products import multiply_modes
from tenfold._linalg.reductions import compute_squared_norm
from tenfold._linalg.subspace import TruncationRule, find_leading_subspace
from tenfold._models.tucker_ranks import get_core_shape
from tenfold._solver.monitor import Monitor
from tenfold._solver.result import Status
from tenfold._utils.memory import format_bytes

type Ranks = Mapping[Group, int]

# The sums of a pass take up to this fraction of the memory; factorising them takes the rest.
_SUMS_FRACTION = 1 / 6
# Columns beyond this fraction of a factor's width are its oversampling.
_USEFUL_WIDTH_FRACTION = 0.85


class Projection(NamedTuple):
    """Streamed data in orthonormal factors; `margin` bounds the rounding in `squared_error`."""

    truncation: Truncation
    squared_error: float
    margin: float


def create_host_template(stream: Stream) -> HostArray:
    return backend.to_double(backend.to_host(stream.x))


def estimate_required_bytes(stream: Stream, widths: Ranks) -> float:
    """The least memory limit that allows factors of these widths."""
    core_shape = get_core_shape(widths, stream.merged_shape)
    pairs = zip(stream.merged_shape, core_shape, strict=True)
    entry_count = sum(n * (math.prod(core_shape) // width + width) for n, width in pairs)
    entry_count += math.prod(core_shape)
    return entry_count * (16 if backend.is_complex(stream.x) else 8) / _SUMS_FRACTION


def limit_ranks_to_memory(
    stream: Stream, widths: Ranks, min_widths: Ranks | None = None, sums: Projections | None = None
) -> dict[Group, int]:
    """The widths, lowered toward `min_widths` until the memory limit holds.

    The largest is lowered first, or with `sums` the one whose last columns hold least of them.
    """
    min_widths, widths = min_widths or dict.fromkeys(widths, 1), dict(widths)

    @cache
    def compute_spectrum(group: Group) -> HostArray:
        assert sums is not None
        return find_leading_subspace([(sums[k], k) for k in group], TruncationRule(1)).eigenvalues

    def estimate_loss(group: Group) -> float:
        if sums is None:
            return -widths[group]
        # A column takes about 1 / width of the memory.
        index = int(_USEFUL_WIDTH_FRACTION * (widths[group] - 1))
        return widths[group] * float(compute_spectrum(group)[index : index + 1].sum())

    while estimate_required_bytes(stream, widths) > stream.memory:
        reducible = [group for group in widths if widths[group] > min_widths[group]]
        if not reducible:
            core_shape = get_core_shape(widths, stream.merged_shape)
            raise create_memory_error(stream, f"rank {core_shape}", widths)
        group = min(reducible, key=estimate_loss)
        widths[group] = max(min_widths[group], widths[group] * 15 // 16)
    return widths


def create_memory_error(stream: Stream, request: str, widths: Ranks) -> MemoryError:
    required_bytes = min(estimate_required_bytes(stream, widths), stream.load_bytes)
    return MemoryError(
        f"a memory limit of {format_bytes(stream.memory)} is too small for {request}, "
        f"which needs {format_bytes(1.01 * required_bytes)} or more"
    )


def find_basis(sums: Projections, group: Group, width: int, generator: Generator) -> HostArray:
    """`width` orthonormal columns that span the leading directions of the group's sums."""
    length = sums[group[0]].shape[group[0]]
    if width == length:
        return backend.create_identity(length, sums[group[0]])
    basis, eigenvalues = find_leading_subspace([(sums[k], k) for k in group], TruncationRule(width))
    # Beyond the sums' rank the basis is arbitrary, and may be orthogonal to the rest of the data.
    rank = np.count_nonzero(eigenvalues > backend.get_eps(basis) ** 2 * eigenvalues[0])
    basis = basis[:, :rank]
    if basis.shape[1] == width:
        return basis
    random_columns = backend.draw_gaussian(generator, (length, width - basis.shape[1]), basis)
    return orthonormalize_columns(np.concatenate([basis, random_columns], axis=1))


def get_adjoints(factors: Sequence[HostArray | None]) -> dict[int, HostArray]:
    return {mode: adjoint(factor) for mode, factor in enumerate(factors)}


def restrict_sums(sums: Projections, inner: Truncation) -> Projections:
    """The sums in the factors of `inner`, a truncation of the core that they belong to."""
    adjoints = get_adjoints(inner.factors)
    return {
        mode: multiply_modes(array, {k: u for k, u in adjoints.items() if k != mode})
        for mode, array in sums.items()
    }


def estimate_remaining_decreases(
    restricted_sums: Projections, inner_core: HostArray, factors: Sequence[HostArray | None]
) -> list[float]:
    """The decrease in a truncation's squared error from directions outside each of `factors`."""
    decreases = []
    for mode, basis in enumerate(factors):
        core_rows = orthonormalize_columns(adjoint(unfold(inner_core, mode)))
        gradient = unfold(restricted_sums[mode], mode) @ core_rows
        decreases.append(compute_squared_norm(gradient - basis @ (adjoint(basis) @ gradient)))
    return decreases


def check_time_for_pass(monitor: Monitor, start_seconds: float) -> bool:
    """Whether `max_time` allows another pass like the one since `start_seconds`, and a last one."""
    has_time = monitor.remaining_seconds > 2 * (monitor.seconds - start_seconds)
    if not has_time:
        monitor.interrupt(Status.TIME_LIMIT)
    return has_time

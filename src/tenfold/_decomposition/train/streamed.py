"""Trains of streamed data whose many short modes leave a Tucker core as large as the data."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from tenfold import _backend as backend
from tenfold._backend import Array
from tenfold._data.dense import DenseData
from tenfold._data.passes import merge_shape
from tenfold._data.scaling import DataScale
from tenfold._data.stream import Stream
from tenfold._decomposition.format import Solution
from tenfold._decomposition.train.dense import truncate_chain
from tenfold._decomposition.tucker.streamed import StreamProjector
from tenfold._linalg.mode_products import multiply_mode
from tenfold._linalg.rounding import compute_max_squared_error
from tenfold._linalg.tt_svd import orthogonalize_left, round_chain, split_core
from tenfold._models.ring import TensorRing
from tenfold._models.ring_contraction import CoreTree
from tenfold._models.ring_ranks import validate_train_bonds
from tenfold._models.tucker_ranks import limit_to_attainable_ranks
from tenfold._solver.context import SolverContext

# The projection keeps within this fraction of `rtol`, and rounding the train takes the rest.
_PROJECTION_FRACTION = 0.98
# The assumed fraction of the allowed squared error in a projection error that rounding hides.
_HIDDEN_ERROR_FRACTION = 1 / 16


class StreamedTrain:
    """Projects the data as a tensor of three long modes, and then splits those into cores.

    Rounding moves the train off the projection's factors, so a last pass measures its error.
    """

    def __init__(self, stream: Stream, context: SolverContext) -> None:
        self._context, shape = context, stream.shape
        splits = [
            [range(a, b) for a, b in itertools.pairwise((0, *cuts, len(shape)))]
            for cuts in itertools.combinations(range(1, len(shape)), 2)
        ]
        self._stream = stream.merge_modes(min(splits, key=lambda s: max(merge_shape(shape, s))))
        self._cut_bonds = [modes[-1] for modes in self._stream.merged_modes[:2]]

    def fit_to_rank(self, bonds: Sequence[int], init: TensorRing | None) -> Solution[TensorRing]:
        """The rounded projection, or `init` where that is more accurate; no sweeps follow."""
        trains = [self._project_stream(bonds)[0]]
        if init is not None:
            start = self._get_scale().to_solver_coordinates("init", init, trains[0][0])
            trains.append(list(start.cores))
        return self._measure_trains(*(round_chain(cores, bonds, None) for cores in trains))

    def fit_to_rtol(self, rtol: float) -> Solution[TensorRing]:
        stream = self._stream
        cores, data = self._project_stream(None, _PROJECTION_FRACTION * rtol)
        limit = compute_max_squared_error(rtol, stream.state.squared_norm, stream.x)
        used = data.projection_squared_error
        remaining = limit - (used if used < limit else _HIDDEN_ERROR_FRACTION * limit)
        return self._measure_trains(
            truncate_chain(cores, stream.shape, _PROJECTION_FRACTION * remaining, None)
        )

    def fit_to_max_params(self, max_params: int) -> Solution[TensorRing]:
        """Start at twice the even bonds, and double those that the result reaches."""
        shape = self._stream.shape
        even_bond = math.isqrt(max_params // sum(shape[1:-1])) + 1
        bonds = list(validate_train_bonds(2 * even_bond, shape))
        max_bonds = validate_train_bonds(max_params, shape)
        while True:
            cores = truncate_chain(self._project_stream(bonds)[0], shape, None, max_params)
            reached = [k for k in self._cut_bonds if bonds[k] <= cores[k].shape[2] < max_bonds[k]]
            if not reached:
                return self._measure_trains(cores)
            for k in reached:
                bonds[k] = min(2 * cores[k].shape[2], max_bonds[k])

    def _project_stream(
        self, bonds: Sequence[int] | None, rtol: float | None = None
    ) -> tuple[list[Array], DenseData]:
        """The projection, as an exact left-orthogonal train and as a core."""
        stream, ranks = self._stream, self._stream.merged_shape
        if bonds is not None:
            left, right = (bonds[k] for k in self._cut_bonds)
            ranks = left, left * right, right
        limits = limit_to_attainable_ranks(
            {(k,): r for k, r in enumerate(ranks)}, stream.merged_shape
        )
        data = StreamProjector(
            stream, limits, self._context, rtol, is_measured_later=True
        ).project()
        first, middle, last = (
            data.outer_bases[(k,)]
            if (k,) in data.outer_bases
            else backend.create_identity(n, data.x)
            for k, n in enumerate(data.x.shape)
        )
        blocks = first[None, :, :], multiply_mode(data.x, middle, 1), last.mT[:, :, None]
        cores = []
        for block, modes in zip(blocks, stream.merged_modes, strict=True):
            cores += split_core(block, [stream.shape[mode] for mode in modes])
        return orthogonalize_left(cores), data

    def _get_scale(self) -> DataScale:
        state = self._stream.state
        return DataScale(self._stream.shape, state.squared_norm, state.exponent)

    def _measure_trains(self, *trains: Sequence[Array]) -> Solution[TensorRing]:
        """The most accurate of `trains`, from one pass over the data."""
        stream = self._stream
        squared_errors = stream.compute_squared_residuals(list(map(self._to_tucker_arrays, trains)))
        best = int(np.argmin(squared_errors))
        model = TensorRing.from_validated_arrays(trains[best])
        details = {"empty_slices": stream.state.empty_slices}
        return Solution(model, squared_errors[best], self._get_scale(), details)

    def _to_tucker_arrays(self, cores: Sequence[Array]) -> tuple[Array, list[Array]]:
        """The train as a core and factors on the merged modes, on the host."""
        first, middle, last = (
            backend.to_host(CoreTree([cores[k] for k in modes], modes).merged)
            for modes in self._stream.merged_modes
        )
        # As a Tucker tensor, the middle block is its own factor.
        left, length, right = middle.shape
        core = np.eye(left * right).reshape(left, right, -1).transpose(0, 2, 1)
        return core, [first[0], middle.transpose(1, 0, 2).reshape(length, -1), last[:, :, 0].T]

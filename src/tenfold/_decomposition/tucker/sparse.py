"""Tucker fits of a sparse tensor, at a cost that follows its number of entries."""

from collections.abc import Mapping
from functools import partial

from tenfold import _backend as backend
from tenfold._backend import Array
from tenfold._data.dense import DenseData
from tenfold._data.sparse import SparseData
from tenfold._linalg.groups import Group, list_per_mode
from tenfold._linalg.hosvd import Truncation
from tenfold._linalg.reductions import compute_squared_norm
from tenfold._linalg.sparse_products import SparseProjector
from tenfold._models.tucker import Tucker
from tenfold._solver.context import SolverContext

# The default `tol`: sweeps end when one lowers the squared error by less than this fraction of the
# smaller of the squared error and the model's squared norm.
_DEFAULT_TOL = 1e-4


class SparseTucker:
    """Higher-order orthogonal iteration (HOOI), from an approximate higher-order SVD."""

    def __init__(self, data: SparseData, context: SolverContext, *, refine: bool = True) -> None:
        self._data, self._context, self._refine = data, context, refine
        self.projector = SparseProjector(data.indices, backend.to_double(data.x), data.shape)
        self._squared_norm = compute_squared_norm(self.projector.values)

    def compute_start(self, ranks: Mapping[Group, int]) -> Truncation:
        """Return the data's projection on the leading subspace of each group."""
        generator = self._context.generator
        return self.project_on(
            {g: self.projector.find_leading_basis(g, r, generator) for g, r in ranks.items()}
        )

    def project_on(self, bases: dict[Group, Array]) -> Truncation:
        return Truncation(
            self.projector.project(list_per_mode(bases, len(self._data.shape))), bases
        )

    def refine(self, best: Truncation) -> Truncation:
        """Return the most accurate truncation of a run of sweeps from `best`."""
        monitor, tol = self._context.monitor, self._context.tol
        tol, sweep_count = _DEFAULT_TOL if tol is None else tol, 0
        kept = compute_squared_norm(best.core)
        while self._refine and best.bases and monitor.check_run_length(sweep_count):
            truncation, sweep_count = self.projector.run_hooi_sweep(best.bases), sweep_count + 1
            increase = compute_squared_norm(truncation.core) - kept
            if increase > 0:
                best, kept = truncation, kept + increase
            squared_error = max(self._squared_norm - kept, 0.0)
            error = self._data.to_relative_error(squared_error)
            monitor.record(partial(self._to_result, best), error=error)
            if increase <= tol * min(squared_error, kept):
                break
        return best

    def _to_result(self, truncation: Truncation) -> Tucker:
        model = self._data.to_data_coordinates(Tucker.from_validated_arrays(*truncation))
        return model.to(dtype=self._data.x.dtype)

    def to_dense_data(self, truncation: Truncation) -> DenseData:
        """Return the core as data that a dense solver can truncate further."""
        data, core = self._data, backend.to_contiguous(truncation.core)
        kept = compute_squared_norm(core)
        model = Tucker.from_validated_arrays(*truncation)
        discarded = data.refine_squared_error(model, max(self._squared_norm - kept, 0.0))
        return DenseData(
            data.shape, kept, data.exponent, core, None, discarded, 0.0, truncation.bases
        )

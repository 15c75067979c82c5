"""Reading a model's values: the full tensor, parts of it, and single entries."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self

import numpy as np

from tenfold import _backend as backend
from tenfold._backend import Array, HostArray, get_namespace, iter_slices
from tenfold._linalg.reductions import compute_squared_norm
from tenfold._models.indexing import parse_index
from tenfold._models.parameters import Parameters, with_full_precision

# Maps one vector of indices per mode to the values at those entries.
type EntryReader = Callable[[Sequence[Array]], Array]


class ReadableTensor(Parameters):
    """A tensor whose values are computed from its arrays on request."""

    @abstractmethod
    def select_slices(self, rows: Sequence[Array | None]) -> Self:
        """The model of the given slices of each mode; None keeps all of them.

        :meta private:
        """

    @abstractmethod
    def _compute_dense(self) -> Array: ...

    @abstractmethod
    def _create_entry_reader(self) -> EntryReader: ...

    @abstractmethod
    def _count_entry_workspace(self) -> int:
        """The size of the largest temporary that one entry needs."""

    @with_full_precision
    def to_dense(self) -> Array:
        """The full tensor."""
        self.check_memory(f"a dense tensor of shape {self.shape}", math.prod(self.shape))
        return self._compute_dense()

    def to_xarray(self, fill: bool = False) -> Any:
        """The full tensor as an xarray `DataArray` with the source's labels, in NumPy.

        Parameters
        ----------
        fill : bool, default=False
            Whether entries that the source lacked get the model's estimates in place of NaN.
        """
        values, mask = backend.to_host(self.to_dense()), self.labels.missing_mask
        if mask is not None and not fill:
            values = np.where(mask, np.nan, values)
        return self.labels.build_data_array(values)

    def compute_squared_residual(self, x: Array) -> float:
        """‖x − model‖² by subtracting entries, one cache-sized block at a time.

        :meta private:
        """
        if backend.count_entries(x) <= backend.get_block_size(x):
            return compute_squared_norm(x - self._compute_dense())
        mode, squared_residual = int(np.argmax(x.shape)), 0.0
        for span in iter_slices(x.shape[mode], (x.shape[mode] + 1) // 2):
            rows = backend.to_device_of(np.arange(span.start, span.stop), x)
            half = self.select_slices([rows if k == mode else None for k in range(x.ndim)])
            squared_residual += half.compute_squared_residual(x[*[slice(None)] * mode, span, ...])
        return squared_residual

    def entries(self, indices: Any) -> Array:
        """The values at an (m, order) array of integer indices."""
        return self.gather_entries(backend.as_indices(indices, self.shape))

    @with_full_precision
    def gather_entries(self, indices: HostArray) -> Array:
        template = self.arrays[0]
        if not len(indices):
            return backend.create_zeros((0,), template)
        columns = backend.to_device_of(np.ascontiguousarray(indices.T), template)
        step = backend.get_block_size(template) // self._count_entry_workspace()
        read_entries = self._create_entry_reader()
        parts = [
            read_entries([columns[mode, span] for mode in range(self.ndim)])
            for span in iter_slices(len(indices), step)
        ]
        return parts[0] if len(parts) == 1 else get_namespace(template).concat(parts)

    def __getitem__(self, key: Any) -> Array:
        """The dense part that NumPy's indexing would give, at a cost that follows its size."""
        selection, template = parse_index(key, self.shape), self.arrays[0]
        self.check_memory(f"a part of shape {selection.shape}", math.prod(selection.shape))
        if 0 in selection.shape:
            return backend.create_zeros(selection.shape, template)
        if not selection.is_outer_product:
            return selection.arrange_values(self.gather_entries(selection.list_indices()))
        rows = [None if r is None else backend.to_device_of(r, template) for r in selection.rows]
        return selection.arrange_values(self.select_slices(rows).to_dense())

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            f"a {type(self).__name__} is not an array; call to_dense() for the full tensor, "
            "or slice it for a part"
        )

    def __iter__(self) -> NoReturn:
        raise TypeError(
            f"a {type(self).__name__} cannot be unpacked; read its attributes, such as .core, "
            ".cores or .factors, or call to_tensorly()"
        )

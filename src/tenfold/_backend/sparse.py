"""The stored entries of SciPy's, pydata's and PyTorch's sparse arrays."""

from typing import Any

import numpy as np

from tenfold._backend.adapter import Array, HostArray, get_adapter
from tenfold._backend.transfer import to_host


def is_sparse(x: Any) -> bool:
    return get_adapter(x).is_sparse(x)


def extract_sparse_entries(x: Any) -> tuple[HostArray, Array]:
    """Return the (m, order) indices and the values that `x` stores; indices may repeat."""
    if hasattr(x, "to_sparse_coo"):
        x = x.detach().to_sparse_coo().coalesce()
        if x.dense_dim():
            raise ValueError(f"x must be sparse in all {x.ndim} modes, not in {x.sparse_dim()}")
        return to_host(x.indices()).T, x.values()
    if not hasattr(x, "asformat"):
        raise TypeError(
            f"a sparse x must be SciPy's, pydata's or PyTorch's, not a {type(x).__name__}"
        )
    x = x.asformat("coo")
    if (fill_value := getattr(x, "fill_value", 0)) != 0:
        raise ValueError(
            f"a sparse x must have fill_value 0, not {fill_value}; "
            "if its absent entries are missing, pass the others to complete()"
        )
    return np.stack([to_host(column) for column in x.coords], dtype=np.int64).T, x.data

"""A tensor whose entries are the values of a function on a grid."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tenfold._backend import HostArray, as_floating
from tenfold._data.source import Region


class FunctionGrid:
    """The values of a function on a grid, computed for the region that is read."""

    def __init__(self, function: Callable[..., Any], axes: Sequence[Any]) -> None:
        self.function, self.axes = function, [np.asarray(axis) for axis in axes]
        if len(self.axes) < 2 or any(axis.ndim != 1 or not len(axis) for axis in self.axes):
            raise ValueError("axes must be two or more vectors of coordinates, one for each mode")
        self.shape = tuple(map(len, self.axes))
        self.dtype = self[(slice(0, 1),) * len(self.axes)].dtype

    def __getitem__(self, region: Region) -> HostArray:
        axes = [axis[span] for axis, span in zip(self.axes, region, strict=True)]
        values = as_floating("the function's value", self.function(*np.ix_(*axes)))
        return np.broadcast_to(values, tuple(map(len, axes)))


def from_function(function: Callable[..., Any], axes: Sequence[Any]) -> FunctionGrid:
    """A tensor that is never stored, for `tucker`, `tensor_train`, `tensor_ring` or `compress`.

    Parameters
    ----------
    function : callable
        Takes one NumPy array of coordinates per mode. They broadcast against each other.
    axes : sequence of array_like
        The coordinates along each mode, as two or more vectors.

    Returns
    -------
    FunctionGrid
        An object with `shape`, `dtype` and slicing, which calls `function` for each region read.

    Examples
    --------
    >>> import tenfold
    >>> t = np.linspace(1, 2, 200)
    >>> tenfold.tucker(from_function(lambda x, y, z: x * y + z, [t, t, t]), rtol=1e-9).model.rank
    (2, 2, 2)
    """
    return FunctionGrid(function, axes)

"""A model as a set of arrays: their sizes, dtype, device and scale, and the model's labels."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, wraps
from typing import Any, NoReturn, Self

import numpy as np

from tenfold import _backend as backend
from tenfold._backend import Array, HostArray, Namespace
from tenfold._linalg.groups import Group
from tenfold._linalg.matrix import compute_dot, compute_exponent, ldexp
from tenfold._linalg.reductions import compute_squared_norm
from tenfold._models.labels import NO_LABELS, Labels
from tenfold._utils.memory import check_memory_available

# The groups of modes that have one factor each; a model file stores them under "groups".
type Structure = tuple[Group, ...]

_CACHED_FIELDS = frozenset(["arrays", "factors", "itemsize", "manifold_cache", "ndim", "shape"])
# In double and in single precision: while the exponents of the arrays' squared norms sum to less,
# squares of products of the arrays, and their rounding errors, stay within the dtype's range.
_MAX_EXPONENT_SUMS = (800, 72)


def with_full_precision[Method: Callable[..., Any]](method: Method) -> Method:
    """Run a method under `use_full_precision`, unless the model is in NumPy and needs none."""

    @wraps(method)
    def call_method(self: "Parameters", *arguments: Any, **options: Any) -> Any:
        if backend.is_host_array(self.arrays[0]):
            return method(self, *arguments, **options)
        with backend.use_full_precision():
            return method(self, *arguments, **options)

    return call_method  # type: ignore[return-value]


def preserve_labels[Method: Callable[..., Any]](method: Method) -> Method:
    """For a public method that returns the same tensor, or an approximation of it."""

    @wraps(method)
    @with_full_precision
    def call_method(self: "Parameters", *arguments: Any, **options: Any) -> Any:
        return method(self, *arguments, **options).with_labels(self.labels)

    return call_method  # type: ignore[return-value]


class Parameters(ABC):
    """The immutable arrays of a model."""

    labels = NO_LABELS

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """The shape of the full tensor."""
        return self._compute_shape()

    @abstractmethod
    def _compute_shape(self) -> tuple[int, ...]: ...

    @property
    @abstractmethod
    def rank(self) -> Any: ...

    @abstractmethod
    def to_parameters(self) -> tuple[dict[str, Array], Structure]:
        """Each stored array once, under its name in model files, and the groups of modes.

        :meta private:
        """

    @classmethod
    @abstractmethod
    def from_parameters(
        cls, arrays: Mapping[str, Array], structure: Structure, *, validate: bool = True
    ) -> Self:
        """The inverse of `to_parameters`. Other keys of `arrays` are ignored.

        :meta private:
        """

    @cached_property
    def arrays(self) -> tuple[Array, ...]:
        return tuple(self.to_parameters()[0].values())

    @cached_property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> Any:
        return self.arrays[0].dtype

    @property
    def device(self) -> Any:
        return backend.get_device(self.arrays[0])

    @property
    def n_params(self) -> int:
        """The number of stored values; a shared factor counts once."""
        return sum(map(backend.count_entries, self.arrays))

    @property
    def nbytes(self) -> int:
        return self.n_params * self.itemsize

    @cached_property
    def itemsize(self) -> int:
        return np.dtype(backend.get_dtype_name(self.arrays[0])).itemsize

    @property
    def dims(self) -> tuple[str, ...] | None:
        """The name of each mode, from an xarray input or a file; None without labels."""
        return self.labels.dims

    @property
    def coords(self) -> dict[str, HostArray] | None:
        """The values of each coordinate, by name; None without labels."""
        coords = self.labels.coords
        return None if self.dims is None else {name: coords[name].values for name in coords}

    def with_labels(self, labels: Labels) -> Self:
        if labels is self.labels:
            return self
        model = object.__new__(type(self))
        vars(model).update(self.__getstate__(), labels=labels)
        return model

    def map_arrays(self, function: Callable[[Array], Array]) -> Self:
        """The model with `function` applied to each stored array.

        :meta private:
        """
        arrays, structure = self.to_parameters()
        mapped = {name: function(array) for name, array in arrays.items()}
        return self.from_parameters(mapped, structure, validate=False).with_labels(self.labels)

    def to(self, xp: Namespace | None = None, device: Any = None, dtype: Any = None) -> Self:
        """The model in another array library, on another device or in another dtype.

        Parameters
        ----------
        xp : module, optional
            An array library, such as `numpy`, `cupy` or `torch`.
        device : str or device, optional
            "cpu", "cuda", "cuda:N", or a device object of `xp`.
        dtype : dtype, optional
            float32, float64, complex64 or complex128.
        """
        if xp is None and device is None and dtype is None:
            return self
        current = backend.get_dtype_name(self.arrays[0])
        name = current if dtype is None else backend.format_dtype(dtype)
        name = {"float": "float64", "complex": "complex128"}.get(name, name)
        if name not in backend.FLOAT_DTYPES:
            raise TypeError(f"dtype must be one of {', '.join(backend.FLOAT_DTYPES)}, not {dtype}")
        if current.startswith("complex") and not name.startswith("complex"):
            raise TypeError(f"dtype {name} would drop the imaginary part of a {current} model")
        if xp is None and device is None and name == current:
            return self
        with np.errstate(over="ignore"):
            moved = self.map_arrays(lambda x: backend.move_array(x, xp, device, name))
        if backend.get_eps(moved.arrays[0]) > backend.get_eps(self.arrays[0]):
            moved.check_finite(f"the model's values are too large for {name}")
        return moved

    def check_finite(self, message: str, original: "Parameters | None" = None) -> Self:
        """Raise ValueError if an array that `original` does not have is not finite.

        :meta private:
        """
        known = set() if original is None else set(map(id, original.arrays))
        if not backend.is_all_finite(*(a for a in self.arrays if id(a) not in known)):
            raise ValueError(message)
        return self

    def check_memory(self, description: str, entry_count: int) -> None:
        """Raise MemoryError unless `entry_count` values of the model's dtype fit in memory.

        :meta private:
        """
        on_accelerator = backend.is_on_accelerator(self.arrays[0])
        check_memory_available(description, entry_count * self.itemsize, on_accelerator)

    def normalize_exponents(self) -> tuple[Self, int]:
        """The model with each array's fibres near 1 in norm, and the power of two removed.

        :meta private:
        """
        exponents = {
            # The second term keeps a long chain's norm from growing by √size with each mode.
            id(array): compute_exponent(array) + round(math.log2(max(array.shape)) / 2)
            for array in self.arrays
        }
        scaled = self.map_arrays(lambda array: ldexp(array, -exponents[id(array)]))
        return scaled, sum(exponents[id(array)] for array in self._list_operands())

    def rescale_if_needed(self) -> tuple[Self, int]:
        """Like `normalize_exponents`, but the model itself if no product can leave its range.

        :meta private:
        """
        operands = self._list_operands()
        norms = list(map(_read_squared_norm, operands))
        if all(0 < norm < math.inf for norm in norms):
            exponent_sum = sum(abs(math.log2(norm)) for norm in norms)
            if exponent_sum < _MAX_EXPONENT_SUMS[backend.is_single(operands[0])]:
                return self, 0
        return self.normalize_exponents()

    def _list_operands(self) -> Sequence[Array]:
        """The stored arrays, each as often as the tensor's formula has it."""
        return self.arrays

    def __getstate__(self) -> dict[str, Any]:
        """The fields without cached values."""
        return {name: value for name, value in vars(self).items() if name not in _CACHED_FIELDS}

    def __setattr__(self, name: str, value: Any = None) -> NoReturn:
        raise AttributeError(f"a {type(self).__name__} cannot be changed; build a new one")

    def __delattr__(self, name: str) -> NoReturn:
        self.__setattr__(name)

    def __repr__(self) -> str:
        shared = getattr(self, "shared", ())
        return (
            f"{type(self).__name__}(shape={self.shape}, rank={self.rank}, "
            f"{f'shared={shared}, ' if shared else ''}"
            f"dtype={backend.format_dtype(self.dtype)}, n_params={self.n_params})"
        )


def _read_squared_norm(x: Array) -> float:
    """‖x‖², which may overflow; NaN under `jax.jit`."""
    if backend.is_host_array(x):
        return compute_squared_norm(x)
    with np.errstate(over="ignore", invalid="ignore"):
        return backend.read_scalar(backend.real(compute_dot(x, x)), math.nan)

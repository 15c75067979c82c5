"""The interface of every model class, and the algebra that follows from it."""

import cmath
import numbers
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NoReturn, Self

import numpy as np

from tenfold import _backend as backend
from tenfold._backend import Array, get_namespace
from tenfold._cf_conventions import read_physical_values
from tenfold._models.labels import NO_LABELS
from tenfold._models.mode_sums import sum_modes
from tenfold._models.parameters import with_full_precision
from tenfold._models.reading import ReadableTensor

# Below this size, reading a whole product takes fewer calls than reading its operands' scales.
_MIN_UNCHECKED_PARAMS = 50_000


class Model(ReadableTensor):
    """An immutable tensor that is kept in factored form.

    Methods marked `:meta private:` serve other packages of tenfold and are not public.
    """

    # The key in `MODEL_TYPES` and in model files.
    kind: ClassVar[str]
    # Makes `array * model` reach the reflected operators instead of looping over the array.
    __array_ufunc__ = None

    def __init_subclass__(cls) -> None:
        def flatten_model(model: Model) -> tuple[tuple[Array, ...], Any]:
            arrays, structure = model.to_parameters()
            return tuple(arrays.values()), (tuple(arrays), structure, model.labels)

        def unflatten_model(static: Any, leaves: Sequence[Array]) -> Model:
            names, structure, labels = static
            arrays = dict(zip(names, leaves, strict=True))
            return cls.from_parameters(arrays, structure, validate=False).with_labels(labels)

        backend.register_pytree(cls, flatten_model, unflatten_model)

    @abstractmethod
    def multiply_modes(self, matrices: Sequence[Array | None]) -> Self:
        """The model times a matrix or None along each mode, without validation.

        Shared modes that get the same matrix object stay shared.

        :meta private:
        """

    @abstractmethod
    def scale_by_power_of_two(self, exponent: int) -> Self:
        """The model times 2^exponent.

        :meta private:
        """

    @abstractmethod
    def compute_noise_gains(self) -> dict[str, Array]:
        """For each stored array, the squared error per unit variance of noise in one entry.

        Each result broadcasts against its array.

        :meta private:
        """

    @abstractmethod
    def compute_inner(self, other: Any) -> Array:
        """The inner product with a model of equal dtype, or NotImplemented for its class.

        :meta private:
        """

    @abstractmethod
    def drop_modes(self, modes: Sequence[int]) -> Self:
        """The model without `modes`, which have length 1. At least two modes remain.

        :meta private:
        """

    @abstractmethod
    def norm(self) -> Array: ...

    @abstractmethod
    def to_tucker(self) -> Any: ...

    @abstractmethod
    def _compute_dense_inner(self, x: Array) -> Array: ...

    @abstractmethod
    def _add(self, other: Self) -> Self: ...

    @abstractmethod
    def _multiply_entries(self, other: Self) -> Self: ...

    @abstractmethod
    def _create_ones(self) -> Self:
        """The tensor of ones at rank 1, with this model's shape, sharing and dtype."""

    @abstractmethod
    def _scale(self, scalar: Any) -> Self: ...

    def sum(self, axis: Any = None, *, fill: bool = False) -> Any:
        """The sum over some modes, without forming the full tensor.

        Parameters
        ----------
        axis : int, str or sequence of those, optional
            Modes by number or by their name in `dims`; by default all.
        fill : bool, default=False
            Whether to count the model's estimates for entries that the source lacked. By default
            those are left out, and a result with no observed entry is missing too.

        Returns
        -------
        Model or array
            A model of the remaining modes, or a vector or a scalar if fewer than two remain. A sum
            that leaves out missing entries gives a `Tucker` model, whatever the class.
        """
        return sum_modes(self, axis, False, fill)

    def mean(self, axis: Any = None, *, fill: bool = False) -> Any:
        """The mean over some modes; the arguments and the result are as for `sum`."""
        return sum_modes(self, axis, True, fill)

    @with_full_precision
    def multiply_mode(self, matrix: Any, mode: int | str) -> Self:
        """The model with `matrix` applied to each fibre of one mode.

        Parameters
        ----------
        matrix : array_like, shape (k, size of the mode)
            A NumPy array or a list, or an array on the model's device.
        mode : int or str
            The mode by number or by its name in `dims`. It loses its coordinates and leaves its
            shared group. An entry that depends on a missing one is missing.
        """
        mode, template = self.labels.find_mode("mode", mode, self.ndim), self.arrays[0]
        matrix = backend.as_floating("matrix", matrix)
        if matrix.ndim != 2 or matrix.shape[1] != self.shape[mode] or not matrix.shape[0]:
            expected = f"(k, {self.shape[mode]})"
            raise ValueError(f"matrix must have shape {expected}, not {tuple(matrix.shape)}")
        if backend.is_complex(matrix) and not backend.is_complex(template):
            return self._to_complex().multiply_mode(matrix, mode)
        if backend.is_host_array(matrix):
            matrix = backend.asarray_like(matrix, template)
        backend.check_same_device("the model and matrix", [template, matrix])
        matrix = backend.cast(matrix, backend.get_dtype_name(template))
        mask = self.labels.missing_mask
        if mask is not None and mask.shape[mode] > 1:
            support = (backend.to_host(matrix) != 0).astype(np.float32)
            mask = np.moveaxis(np.tensordot(support, mask, (1, mode)), 0, mode) > 0
        product = self.multiply_modes([matrix if k == mode else None for k in range(self.ndim)])
        product.check_finite(
            "matrix must be finite, and its product within the dtype's range", self
        )
        if self.labels is NO_LABELS:
            return product
        return product.with_labels(self.labels.drop_coords([mode]).with_missing_mask(mask))

    def _to_complex(self) -> Self:
        return self.to(dtype=np.result_type(backend.get_dtype_name(self.arrays[0]), 1j))

    def get_summary(self) -> dict[str, Any]:
        """The JSON-compatible fields that reports show.

        :meta private:
        """
        sizes = {"dtype": backend.format_dtype(self.dtype), "n_params": self.n_params}
        head = {"format": self.kind, "shape": self.shape, "rank": self.rank}
        return head | self._get_format_summary() | sizes | {"nbytes": self.nbytes}

    def _get_format_summary(self) -> dict[str, Any]:
        return {"sensitivity": self.sensitivity()}

    @backend.run_on_host_if_needed
    def sensitivity(self) -> float:
        """The expected squared change of the tensor per unit variance of noise in its arrays."""
        model = self.map_arrays(lambda array: backend.to_double(backend.detach(array)))
        arrays = model.to_parameters()[0]
        return sum(
            float(get_namespace(gains).mean(gains)) * backend.count_entries(arrays[name])
            for name, gains in model.compute_noise_gains().items()
        )

    @with_full_precision
    def inner(self, other: Any) -> Array:
        """Σ conj(self)·other as a 0-d array, for another model or a dense array."""
        if isinstance(other, Model):
            left, right = self._promote_operands(other)
            if (product := left.compute_inner(right)) is not NotImplemented:
                return product
            if (product := right.compute_inner(left)) is not NotImplemented:
                return backend.conj(product)
            return left.inner(right.to_tucker())
        if hasattr(other, "coords"):
            other = np.asarray(read_physical_values(self.labels.align_array(other)))
        if not backend.is_array(other):
            raise TypeError(f"other must be a model or an array, not {type(other).__name__}")
        self._check_same_shape(other)
        dense = backend.as_family("the model and other", [self.arrays[0], other])[1]
        if dense.dtype != self.dtype:
            return self.to(dtype=backend.get_dtype_name(dense)).inner(dense)
        return self._compute_dense_inner(dense)

    def _check_same_shape(self, other: Any) -> None:
        if tuple(other.shape) != self.shape:
            raise ValueError(f"the shapes differ: {self.shape} and {tuple(other.shape)}")

    def _promote_operands(self, other: "Model") -> tuple[Self, Any]:
        """Both models in their common dtype; one that has it already is returned itself."""
        self._check_same_shape(other)
        self.labels.check_aligned(other.labels)
        templates = [self.arrays[0], other.arrays[0]]
        backend.check_same_device("both models", templates)
        if templates[0].dtype == templates[1].dtype:
            return self, other
        dtype = backend.get_common_dtype(templates)
        return self.to(dtype=dtype), other.to(dtype=dtype)

    @with_full_precision
    def _combine(self, other: "Model", operation: Callable[[Any, Any], Self]) -> Self:
        """Apply an elementwise operation to two models of one class."""
        if type(other) is not type(self):
            raise TypeError(
                f"cannot combine {type(self).__name__} and {type(other).__name__}; "
                "call to_tucker() on both first"
            )
        left, right = self._promote_operands(other)
        return operation(left, right).with_labels(self.labels.merge(other.labels))

    def __add__(self, other: Any) -> Self:
        if not isinstance(other, Model):
            other = self._create_ones() * other
        return self._combine(other, type(self)._add)

    def __radd__(self, other: Any) -> Self:
        # The built-in sum() starts from 0.
        return self if isinstance(other, int) and other == 0 else self + other

    def __sub__(self, other: Any) -> Self:
        return self + -(other if isinstance(other, Model) else self._create_ones() * other)

    def __rsub__(self, other: Any) -> Self:
        return -self + other

    def __neg__(self) -> Self:
        return self * -1.0

    def __mul__(self, scalar: Any) -> Self:
        if isinstance(scalar, Model):
            with np.errstate(over="ignore", invalid="ignore"):
                product = self._combine(scalar, type(self)._multiply_entries)
            # Where the product is far larger than its operands, their scales are cheaper to check.
            if product.n_params > _MIN_UNCHECKED_PARAMS and all(
                model.rescale_if_needed()[0] is model for model in (self, scalar)
            ):
                return product
            return product.check_finite("the product is too large for the dtype")
        template = self.arrays[0]
        if backend.is_host_array(scalar) and scalar.ndim == 0:
            scalar = scalar.item()
        if isinstance(scalar, numbers.Complex):
            # Python's own numbers keep single precision; NumPy's would promote it.
            scalar = float(scalar) if isinstance(scalar, numbers.Real) else complex(scalar)
            if not cmath.isfinite(scalar):
                raise ValueError(f"a model can be combined with a finite number, not {scalar}")
            is_complex = isinstance(scalar, complex)
        elif backend.is_array(scalar) and scalar.ndim == 0:
            backend.check_same_device("a model and its multiplier", [template, scalar])
            is_complex = backend.is_complex(scalar)
        else:
            raise TypeError(
                "a model can be combined with a scalar or another model only, "
                f"not with {type(scalar).__name__}; call to_dense() first"
            )
        if is_complex and not backend.is_complex(template):
            return self._to_complex() * scalar
        if backend.is_array(scalar):
            scalar = backend.cast(scalar, backend.get_dtype_name(template))
        with np.errstate(over="ignore", invalid="ignore"):
            product = self._scale(scalar)
        product.check_finite("the product is too large for the dtype", self)
        return product.with_labels(self.labels)

    __rmul__ = __mul__

    def __truediv__(self, scalar: Any) -> Self:
        if isinstance(scalar, Model):
            raise TypeError("a model can be divided by a scalar only; call to_dense() first")
        return self * (1 / scalar)

    def __matmul__(self, other: Any) -> NoReturn:
        raise TypeError("a model has no matrix product; call to_dense() first")

    __rmatmul__ = __matmul__

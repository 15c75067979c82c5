"""A linear layer as a Tucker operator or a low-rank product."""

import math
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import Module, functional

from tenfold._backend import Seed
from tenfold._decomposition.api import tucker
from tenfold._models.tucker import Tucker
from tenfold._models.tucker_ranks import Rank
from tenfold._utils.optional import import_optional
from tenfold._utils.validation import is_sequence, validate_shape
from tenfold.nn._dense_layers import is_transposed, to_weight_tensor, validate_layer
from tenfold.nn._layer import FactorizedLayer, assign_parameters
from tenfold.nn._reshaping import Reshaping
from tenfold.nn._weight_cache import is_capturing_graph

# Costs, in multiplications of a large product, of one more call, of an entry of an intermediate
# result, and of reading an entry of a weight. The first two favour the dense weight.
_CALL_COST, _INTERMEDIATE_COST, _READ_COST = 300_000, 40, 4
# The narrow products of a Kronecker sum run this many times slower, and take this many more calls.
_KRONECKER_SLOWDOWN, _KRONECKER_CALL_COUNT = 2, 7


class TuckerLinear(FactorizedLayer):
    """x ↦ W x + b, where W is a Tucker tensor whose mode k has out_shape[k] · in_shape[k] entries.

    With out_shape (m, 1) and in_shape (1, n), W is a low-rank matrix product. Each call takes
    the faster of the factorised product and the dense weight.

    Parameters
    ----------
    model : Tucker
    in_shape, out_shape : tuple of int
        Factors of the numbers of input and output features, one per mode.
    bias : Tensor, optional

    Examples
    --------
    >>> layer = TuckerLinear.from_linear(torch.nn.Linear(768, 768), (8, 8, 3), shared=(0, 1))
    >>> layer.in_shape, layer.model.n_params
    ((16, 16, 3), 2267)
    """

    # Whether `weight` is (in, out), as that of a transformers `Conv1D` which the layer replaces.
    is_transposed = False

    def __init__(
        self, model: Tucker, in_shape: Any, out_shape: Any, bias: Tensor | None = None
    ) -> None:
        reshaping = Reshaping(validate_shape(out_shape), validate_shape(in_shape))
        if not isinstance(model, Tucker) or model.shape != reshaping.shape:
            raise ValueError(f"model must be a Tucker of shape {reshaping.shape}, not {model!r}")
        super().__init__(model, bias)
        self.reshaping, self.shared = reshaping, model.shared
        self.out_shape, self.in_shape = reshaping
        m, n = self.out_features, self.in_features = tuple(map(math.prod, reshaping))
        is_matrix = reshaping == Reshaping.from_matrix_size(m, n)
        if is_matrix and self.structure:
            self.format = "low-rank"
        # W is a sum of this many Kronecker products: a slice of the first factor times the rest.
        term_count, (rows, columns) = model.rank[0], (self.out_shape[0], self.in_shape[0])
        count = term_count * (n * (m // rows) + m * columns)
        cost = count * (1 if is_matrix else _KRONECKER_SLOWDOWN)
        cost += _INTERMEDIATE_COST * term_count * columns * (m // rows)
        call_count = 1 if is_matrix else _KRONECKER_CALL_COUNT
        self._has_first_factor = model.factors[0] is not None
        self.saving_per_position = m * n - cost
        self.fixed_saving = _READ_COST * (m * n - model.n_params) - _CALL_COST * call_count
        self._multiplication_count = count if cost < m * n and self._has_first_factor else m * n

    @classmethod
    def from_linear(
        cls,
        layer: torch.nn.Linear,
        rank: Rank,
        shared: Any = (),
        in_shape: Any = None,
        out_shape: Any = None,
        *,
        rng: Seed = 0,
    ) -> Self:
        """Fit a dense layer.

        Parameters
        ----------
        layer : torch.nn.Linear or transformers' Conv1D
        rank : int or tuple of int
            One per mode, or an integer. An integer alone, without shapes or sharing, gives a
            low-rank product where that is as accurate as the operator and no larger.
        shared : tuple of int or True, default=()
            Modes with one factor; True means the first two.
        in_shape, out_shape : tuple of int, optional
            Factors of the layer's sizes, one per mode. They are chosen by default.
        rng : int or numpy.random.Generator, default=0
        """
        validate_layer(layer, torch.nn.Linear)
        weight, shared = (
            to_weight_tensor(layer).detach(),
            (0, 1) if shared is True else shared or (),
        )
        order = max(len(rank), 2) if is_sequence(rank) else 3  # type: ignore[arg-type]
        reshaping = Reshaping.from_size(weight.shape, order, bool(shared), out_shape, in_shape)
        fit = tucker(reshaping.to_tensor(weight), rank, shared=shared, rng=rng)
        if not (shared or is_sequence(rank) or in_shape or out_shape):
            # Sizes without useful divisors give an operator with a factor as large as the weight.
            is_unbalanced = max(reshaping.shape) > weight.numel() // 4
            matrix_rank = rank if is_unbalanced else max(fit.model.n_params // sum(weight.shape), 1)
            matrix_fit = tucker(weight, (matrix_rank, None), rng=rng)  # type: ignore[arg-type]
            if is_unbalanced or (matrix_fit.error or 0.0) <= (fit.error or 0.0):
                return cls.from_model(layer, matrix_fit.model)
        return cls.from_model(layer, fit.model, reshaping)

    @classmethod
    def from_model(cls, layer: Any, model: Tucker, reshaping: Reshaping | None = None) -> Self:
        """The replacement of `layer` whose weight, or its `reshaping`, is `model`.

        :meta private:
        """
        reshaping = reshaping or Reshaping.from_matrix_size(*model.shape)
        result = cls(model, reshaping.in_shape, reshaping.out_shape, layer.bias)
        result.is_transposed = is_transposed(layer)
        return result.copy_settings(layer)

    def _compute_weight(self) -> Tensor:
        return self.reshaping.to_matrix(self._expand_core(range(len(self.rank)))).contiguous()

    def _compute_trailing_matrices(self) -> Tensor:
        """The second matrix of each Kronecker product, stacked."""
        trailing = Reshaping(self.out_shape[1:], self.in_shape[1:])
        return trailing.to_matrix(self._expand_core(range(1, len(self.rank)))).flatten(0, 1)

    def forward(self, input: Tensor) -> Tensor:
        x, saving = input, self.saving_per_position
        if not is_capturing_graph():
            # A captured graph serves every batch size, so it cannot choose by this one.
            saving = saving * (x.numel() // self.in_features) + self.fixed_saving
        if saving <= 0 or x.is_nested or not self._has_first_factor:
            return functional.linear(x, self._get_dense_weight(), self.bias)
        first = self.get_array("factor0")
        if self.format == "low-rank":
            return functional.linear(functional.linear(x, self._expand_core([1])), first, self.bias)
        columns, batch_shape = self.in_shape[0], x.shape[:-1]
        trailing = self._get_cached(self._factor_cache, self._compute_trailing_matrices)
        partial = functional.linear(torch.unflatten(x, -1, (columns, -1)), trailing).reshape(
            *batch_shape, columns * self.rank[0], self.out_features // self.out_shape[0]
        )
        # Given a parameter without batch axes, matmul would first copy `partial`, transposed.
        first = first.reshape(self.out_shape[0], -1).expand(*batch_shape, -1, -1)
        y = (first @ partial).flatten(-2)
        return y if self.bias is None else y + self.bias.to(y.dtype)

    def count_multiplications(self) -> int:
        return self._multiplication_count

    def to_modules(self, dense: bool) -> list[Module]:
        if self.format == "low-rank" and self._has_first_factor and not dense:
            last = create_dense_linear(self.get_array("factor0"), self.bias)
            return [create_dense_linear(self._expand_core([1])), last]
        if dense and self.is_transposed:
            # The parent reads the weight as (in, out), which `torch.nn.Linear` cannot store.
            conv_type = import_optional("transformers.pytorch_utils", "transformers").Conv1D
            module = conv_type(self.out_features, self.in_features)
            return [assign_parameters(module, self.weight, self.bias)]
        return [create_dense_linear(self._compute_weight(), self.bias)]

    def extra_repr(self) -> str:
        return (
            f"in_shape={self.in_shape}, out_shape={self.out_shape}, rank={self.rank}, "
            f"shared={self.shared}, bias={self.bias is not None}"
        )


def create_dense_linear(weight: Tensor, bias: Tensor | None = None) -> Module:
    return assign_parameters(torch.nn.Linear(*weight.shape[::-1], device="meta"), weight, bias)

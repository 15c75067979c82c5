"""An embedding table as a low-rank product, and the output layer that shares its leading rows.

Tokenisers give the lowest indices to the most frequent tokens, so those rows may stay dense.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter, functional

from tenfold._models.tucker import Tucker
from tenfold.nn._dense_layers import get_output_scale, is_embedding
from tenfold.nn._layer import FactorizedLayer, assign_parameters, suspend_autocast
from tenfold.nn._linear import create_dense_linear


class _TableLayer(FactorizedLayer):
    def __init__(
        self,
        model: Tucker,
        bias: Tensor | None,
        leading_rows: Tensor | None,
        shape: tuple[int, int],
    ) -> None:
        super().__init__(model, bias, leading_rows)
        shape = shape[0] - self.leading_row_count, shape[1]
        if model.shape != shape or model.factors[1] is not None:
            raise ValueError(f"model must have shape {shape} and no factor 1, not be {model!r}")
        self.format = "low-rank" if self.structure else "dense"

    def _compute_weight(self) -> Tensor:
        rows = self._expand_core([0]).contiguous()
        return torch.cat([self.get_array("leading_rows"), rows]) if self.leading_row_count else rows


class LowRankEmbedding(_TableLayer):
    """An embedding that looks up rows of a narrow table and multiplies them by a matrix.

    Parameters
    ----------
    model : Tucker
        The table after `leading_rows`, with a factor on mode 0 only.
    like : torch.nn.Embedding
        The layer whose options are kept.
    leading_rows : Tensor, optional
        The first rows of the table, which are stored as they are.
    """

    def __init__(self, model: Tucker, like: Any, leading_rows: Tensor | None = None) -> None:
        shape = like.num_embeddings, like.embedding_dim
        super().__init__(model, None, leading_rows, shape)
        self.num_embeddings, self.embedding_dim = shape
        self.padding_idx, self.scale_grad_by_freq = like.padding_idx, like.scale_grad_by_freq
        self.embed_scale = get_output_scale(like)
        self.copy_settings(like)

    def _get_padding_index(self, name: str) -> int | None:
        """The row of an array at which `padding_idx` lies, if any."""
        offset = 0 if name == "leading_rows" else self.leading_row_count
        index = -1 if self.padding_idx is None else self.padding_idx - offset
        return index if 0 <= index < len(getattr(self, name)) else None

    def _gather_rows(self, name: str, indices: Tensor) -> Tensor:
        if name in self.quantized_names:
            return self.get_array(name, indices)
        options = self._get_padding_index(name), None, 2.0, self.scale_grad_by_freq
        return functional.embedding(indices, self.get_array(name), *options)

    def _gather_model_rows(self, indices: Tensor) -> Tensor:
        rows = self._gather_rows(self.array_names[-1], indices)
        # Autocast leaves a dense embedding's output in the dtype of its table.
        with suspend_autocast(rows):
            return rows @ self.get_array("core") if self.structure else rows

    def forward(self, input: Tensor) -> Tensor:
        if self.leading_row_count:
            gather_leading_rows = partial(self._gather_rows, "leading_rows")
            rows = _gather_from_parts(
                input, self.leading_row_count, gather_leading_rows, self._gather_model_rows
            )
        else:
            rows = self._gather_model_rows(input)
        return rows if self.embed_scale == 1 else rows * self.embed_scale

    def count_multiplications(self) -> int:
        return self.core.numel() if self.structure else 0

    def to_modules(self, dense: bool) -> list[Module]:
        def create_lookup(table: Tensor, padding_index: int | None) -> Module:
            options = {"scale_grad_by_freq": self.scale_grad_by_freq, "device": "meta"}
            lookup = torch.nn.Embedding(*table.shape, padding_index, **options)
            return assign_parameters(lookup, table)

        if dense or not self.structure:
            return [create_lookup(self.weight * self.embed_scale, self.padding_idx)]
        modules = [
            create_lookup(self.get_array("factor0"), self._get_padding_index("factor0")),
            create_dense_linear(self.get_array("core").T * self.embed_scale),
        ]
        if not self.leading_row_count:
            return modules
        table = self.get_array("leading_rows") * self.embed_scale
        leading = create_lookup(table, self._get_padding_index("leading_rows"))
        return [_trace_parts(leading, modules, None)]

    def extra_repr(self) -> str:
        return (
            f"{self.num_embeddings}, {self.embedding_dim}, rank={self.rank[0]}, "
            f"leading_row_count={self.leading_row_count}"
        )


class TiedOutputLinear(_TableLayer):
    """A linear layer whose weight is the table of a `LowRankEmbedding` with leading rows."""

    def __init__(self, model: Tucker, like: Any, leading_rows: Tensor) -> None:
        super().__init__(model, like.bias, leading_rows, (like.out_features, like.in_features))
        self.out_features, self.in_features = like.out_features, like.in_features
        self.copy_settings(like)

    def forward(self, input: Tensor) -> Tensor:
        projected = functional.linear(input, self.get_array("core"))
        leading = functional.linear(input, self.get_array("leading_rows"))
        y = torch.cat([leading, functional.linear(projected, self.get_array("factor0"))], -1)
        return y if self.bias is None else y + self.bias.to(y.dtype)

    def count_multiplications(self) -> int:
        return sum(map(torch.numel, self.arrays))

    def to_modules(self, dense: bool) -> list[Module]:
        if dense:
            return [create_dense_linear(self._compute_weight(), self.bias)]
        leading, *modules = (create_dense_linear(self.get_array(n)) for n in self.array_names)
        return [_trace_parts(leading, modules, self.bias)]

    def extra_repr(self) -> str:
        return (
            f"{self.in_features}, {self.out_features}, rank={self.rank[0]}, "
            f"leading_row_count={self.leading_row_count}, bias={self.bias is not None}"
        )


def _gather_from_parts(
    indices: Tensor,
    leading_row_count: int,
    gather_leading: Callable[[Tensor], Tensor],
    gather_trailing: Callable[[Tensor], Tensor],
) -> Tensor:
    leading = gather_leading(indices.clamp(max=leading_row_count - 1))
    trailing = gather_trailing((indices - leading_row_count).clamp(min=0))
    return torch.where(indices.unsqueeze(-1) < leading_row_count, leading, trailing)


class _Parts(Module):
    """A lookup or a product with a table whose leading and trailing rows are separate modules."""

    def __init__(self, leading: Any, trailing: Module, bias: Tensor | None) -> None:
        super().__init__()
        self.leading, self.trailing = leading, trailing
        self.bias = None if bias is None else Parameter(bias.detach().clone())

    def forward(self, input: Tensor) -> Tensor:
        if is_embedding(self.leading):
            row_count = self.leading.num_embeddings
            return _gather_from_parts(input, row_count, self.leading, self.trailing)
        y = torch.cat([self.leading(input), self.trailing(input)], -1)
        return y if self.bias is None else y + self.bias


def _trace_parts(leading: Module, trailing: list[Module], bias: Tensor | None) -> Module:
    # No container of `torch.nn` has two branches, and a traced graph needs no class of tenfold.
    return torch.fx.symbolic_trace(_Parts(leading, torch.nn.Sequential(*trailing), bias))

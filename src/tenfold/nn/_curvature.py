"""How much a change to one array of a factorised layer changes its weight, in the weight's metric.

The weight is linear in each array, so that squared error is a quadratic form. Its matrix is a
Kronecker product of a mode's moment and the Gram matrix of the other arrays, whitened.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from tenfold.nn._calibration import Metric
from tenfold.nn._dense_layers import promote_to_single
from tenfold.nn._layer import FactorizedLayer
from tenfold.nn._linear import TuckerLinear

# This fraction of a Gram matrix's mean diagonal is added to it, for components that are zero.
_MIN_DAMPING = 1e-12


def merge_bond_axes(layer: FactorizedLayer, array: Tensor) -> Tensor:
    """`array` on the axes of its metric: a ring's core becomes (mode, pair of bonds)."""
    return array.transpose(0, 1).flatten(1) if layer.format == "ring" else array


def split_bond_axes(layer: FactorizedLayer, values: Tensor, shape: Sequence[int]) -> Tensor:
    """The inverse of `merge_bond_axes`, for an array of `shape`."""
    return values.unflatten(1, shape[::2]).transpose(0, 1) if layer.format == "ring" else values


def restrict_metric(layer: FactorizedLayer, metric: Metric) -> Metric:
    """`metric`, or the identity for a Tucker operator, whose modes are not those of its weight."""
    is_operator = isinstance(layer, TuckerLinear) and layer.model.shape != (
        layer.out_features,
        layer.in_features,
    )
    return Metric({}) if is_operator else metric


def compute_array_metrics(
    layer: FactorizedLayer, metric: Metric, damping: float
) -> dict[str, Metric]:
    """A metric for each array but CP's weights; `damping` is relative to each Gram's diagonal."""
    model = layer.model
    arrays = {n: promote_to_single(layer.get_array(n).detach()) for n in layer.array_names}
    arrays.pop("weights", None)
    metrics = {}
    if arrays.pop("leading_rows", None) is not None:
        metrics["leading_rows"] = metric.slice_rows(slice(layer.leading_row_count))
        metric = metric.slice_rows(slice(layer.leading_row_count, None))

    def compute_root(gram: Tensor) -> Tensor:
        gram = gram.to(torch.float64, copy=True)
        gram.diagonal().mul_(1 + damping).add_(_MIN_DAMPING * gram.diagonal().mean() + 1e-60)
        return torch.linalg.cholesky(gram).T.to(model.dtype)

    def compute_gram(mode: int, array: Tensor) -> Tensor:
        rows = metric.select_mode(mode).whiten(merge_bond_axes(layer, array))
        return rows.T @ rows

    def create_factor_metric(mode: int, gram: Tensor) -> Metric:
        return Metric(metric.select_mode(mode).roots | {1: compute_root(gram)})

    if model.kind == "tucker":
        core, factors = arrays.pop("core"), dict(enumerate(model.factors))
        roots = metric.roots | {
            mode: compute_root(compute_gram(mode, factor.detach()))
            for mode, factor in factors.items()
            if factor is not None
        }
        metrics["core"] = Metric(roots)
        for name, (mode, *_) in zip(arrays, layer.structure, strict=True):
            others = Metric({k: root for k, root in roots.items() if k != mode})
            rows = others.whiten(core).movedim(mode, 0).flatten(1)
            metrics[name] = create_factor_metric(mode, rows @ rows.T)
        return metrics
    grams = [compute_gram(mode, array) for mode, array in enumerate(arrays.values())]
    for mode, (name, array) in enumerate(arrays.items()):
        following, preceding = grams[mode - 2], grams[mode - 1]
        if model.kind == "cp":
            weights = model.weights.detach()
            gram = following * preceding * weights.outer(weights)
        else:
            left, _, right = array.shape
            following = following.view(right, -1, right, len(following) // right)
            preceding = preceding.view(-1, left, len(preceding) // left, left)
            gram = torch.einsum("bcBC,caCA->abAB", following, preceding).reshape(left * right, -1)
        metrics[name] = create_factor_metric(mode, gram)
    return metrics

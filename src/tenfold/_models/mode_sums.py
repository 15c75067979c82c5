"""Sums and means of a model over some of its modes, without the full tensor."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tenfold import _backend as backend
from tenfold._backend import HostArray, get_namespace
from tenfold._linalg.mode_products import multiply_modes
from tenfold._models.parameters import with_full_precision
from tenfold._utils.validation import is_sequence


@with_full_precision
def sum_modes(model: Any, axis: Any, is_mean: bool, fill: bool) -> Any:
    """A model of the remaining modes, or an array if fewer than two remain."""
    labels, shape, template = model.labels, model.shape, model.arrays[0]
    requested = range(model.ndim) if axis is None else axis if is_sequence(axis) else [axis]
    modes = sorted(labels.find_mode("axis", item, model.ndim) for item in requested)
    if len(set(modes)) < len(modes):
        raise ValueError(f"axis={axis!r} names a mode twice")
    mask = None if fill else labels.missing_mask
    masked_modes = [mode for mode in modes if mask is not None and mask.shape[mode] > 1]
    rows = {
        mode: backend.asarray_like(np.full((1, size), 1 / size if is_mean else 1.0), template)
        for mode, size in enumerate(shape)
        if mode in modes and mode not in masked_modes
    }
    model = model.multiply_modes([rows.get(mode) for mode in range(model.ndim)])
    if mask is not None and masked_modes:
        counts = (~mask).sum(axis=tuple(masked_modes), keepdims=True)
        weights = ~mask / np.maximum(counts, 1) if is_mean else ~mask
        model, mask = _contract_weights(model.to_tucker(), weights, masked_modes), counts == 0
    kept_modes = [mode for mode in range(len(shape)) if mode not in modes]
    if mask is not None:
        mask = mask.reshape([mask.shape[mode] for mode in kept_modes])
    if len(kept_modes) >= 2:
        dims = labels.dims and tuple(labels.dims[mode] for mode in kept_modes)
        labels = replace(labels.drop_coords(modes), dims=dims).with_missing_mask(mask)
        return model.drop_modes(modes).with_labels(labels)
    matrix = model.drop_modes(modes[: len(shape) - 2]).to_dense()
    values = backend.reshape(matrix, [shape[mode] for mode in kept_modes])
    if mask is not None and mask.any():
        values = values + backend.asarray_like(np.where(mask, np.nan, 0.0), template)
    return values if kept_modes else values[()]


def _contract_weights(tucker: Any, weights: HostArray, modes: Sequence[int]) -> Any:
    """Σ weights · tucker over `modes`, which keep length 1.

    The other modes along which `weights` varies come out uncompressed.
    """
    varying = {
        mode: factor
        for mode, factor in enumerate(tucker.factors)
        if factor is not None and weights.shape[mode] > 1
    }
    projected_weights = multiply_modes(
        backend.asarray_like(weights, tucker.core),
        {mode: factor.mT for mode, factor in varying.items() if mode in modes},
    )
    core = multiply_modes(tucker.core, {k: u for k, u in varying.items() if k not in modes})
    core = get_namespace(core).sum(core * projected_weights, axis=tuple(modes), keepdims=True)
    bases = {
        kept_group: factor
        for group, factor in tucker.bases.items()
        if (kept_group := tuple(mode for mode in group if mode not in varying))
    }
    return tucker.from_validated_arrays(core, bases)

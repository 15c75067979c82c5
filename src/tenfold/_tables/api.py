"""The public fit to a table."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np

from tenfold import _backend as backend
from tenfold._backend import HostArray, Seed
from tenfold._data.holdout import VALIDATION_FRACTION, create_holdout
from tenfold._data.observed import ObservedEntries
from tenfold._decomposition.tucker.completion_search import TuckerCompletion
from tenfold._models.tucker import Tucker
from tenfold._models.tucker_ranks import list_groups, validate_tucker_ranks
from tenfold._solver.context import create_solver_context
from tenfold._solver.monitor import Callback
from tenfold._solver.result import Fit
from tenfold._tables.columns import convert_values, factorize_keys, get_column
from tenfold._tables.model import TableModel
from tenfold._utils.validation import is_sequence

# The core of the additive model alone has 2^(key count) entries.
_MAX_KEY_COUNT = 10
# Rows to hold out, up to this fraction of a table: trades training rows for reliable selection.
_VALIDATION_ROW_COUNT, _MAX_VALIDATION_FRACTION = 4000, 0.15


@backend.use_full_precision()
def complete_table(
    frame: Any,
    keys: Sequence[str],
    value: str,
    rank: int | Sequence[int] | None = None,
    *,
    tol: float | None = None,
    max_iter: int | None = None,
    max_time: float | None = None,
    memory: int | str | None = None,
    device: Any = None,
    rng: Seed = 0,
    callback: Callback | None = None,
    progress: bool = False,
) -> Fit[TableModel]:
    """Fit a model that predicts a table's value column from its key columns.

    The model is a mean and a bias per key, plus the interactions that held-out rows support.

    Parameters
    ----------
    frame : pandas.DataFrame, polars.DataFrame or mapping of str to sequence
        One observation per row. A combination of keys may occur in several rows.
    keys : sequence of str
        The names of 1 to 10 columns of text, numbers or dates. A missing key is a key of its own.
    value : str
        The name of a numeric column. Rows in which it is missing are left out.
    rank : int or sequence of int, optional
        An upper bound on the Tucker rank. By default held-out rows choose it.
    tol, max_iter, max_time, memory, device, rng, callback, progress
        As in `tenfold.tucker`.

    Returns
    -------
    Fit
        Its model is a `TableModel`. `error` and `validation_error` are relative to the norm of the
        values, on the training rows and on held-out rows.

    Examples
    --------
    >>> frame = {"user": ["a", "a", "b", "b"], "item": [1, 2, 1, 3], "rating": [4, 2, 5, 4]}
    >>> model = complete_table(frame, keys=["user", "item"], value="rating").model
    >>> [key for key, _ in model.recommend({"user": "a"}, along="item")]
    [3]
    """
    context = create_solver_context(tol, max_iter, max_time, memory, rng, callback, progress)
    keys = [keys] if isinstance(keys, str) else keys
    if not is_sequence(keys) or not 0 < len({*keys} - {value}) == len(keys) <= _MAX_KEY_COUNT:
        raise ValueError(
            f"keys must name 1 to {_MAX_KEY_COUNT} distinct columns other than value={value!r}, "
            f"not be {keys!r}"
        )
    values = convert_values(value, get_column(frame, value))
    has_value = (~np.isnan(values)).tolist()
    rows = np.flatnonzero(has_value)
    if not len(rows):
        raise ValueError(f"column {value!r} has no value: the table is empty, or all are missing")
    vocabularies, columns = {}, []
    for name in keys:
        if len(cells := get_column(frame, name)) != len(values):
            raise ValueError(f"column {name!r} has {len(cells)} rows, and {value!r} {len(values)}")
        vocabularies[name], codes = factorize_keys(list(compress(cells, has_value)))
        columns.append(codes)
    notes = [f"{len(values) - len(rows)} rows have no {value} and are left out"]
    notes, values = notes * (len(rows) < len(values)), values[rows]
    # The order of the rows must not affect the result.
    order = np.lexsort([values, *columns[::-1]])
    columns += [np.zeros_like(columns[0])] * (len(keys) == 1)
    indices, values = np.stack([column[order] for column in columns]).T, values[order]
    shape = tuple(int(column.max()) + 1 for column in columns)
    ranks = None if rank is None else validate_tucker_ranks(rank, shape, ())
    is_first = np.r_[True, (indices[1:] != indices[:-1]).any(axis=1)]
    entries = ObservedEntries.from_entries(indices, backend.move_array(values, None, device), shape)
    entries = replace(entries, has_repeats=not is_first.all())

    def create_model(tucker: Tucker) -> TableModel:
        tucker = _append_unseen_slices(
            tucker.map_arrays(backend.to_host), entries.slice_counts[: len(keys)]
        )
        value_range = float(values.min()), float(values.max())
        return TableModel(tucker, vocabularies, value, value_range, indices[is_first, : len(keys)])

    context.monitor.convert_model = create_model
    fraction = np.clip(
        _VALIDATION_ROW_COUNT / len(rows), VALIDATION_FRACTION, _MAX_VALIDATION_FRACTION
    )
    holdout = create_holdout(entries, context.generator, fraction, follow_pattern=False)
    with context.monitor.show_progress("table"):
        completion = TuckerCompletion(entries, context, holdout)
        if ranks is None:
            solution = completion.fit_validated_rank(list_groups((), len(shape)))
        else:
            solution = completion.fit_to_rank(ranks)
    model = create_model(solution.scale.to_data_coordinates(solution.model))
    residual = np.clip(model.tucker.gather_entries(indices), *model.value_range) - values
    scale = np.abs(values).max() or 1.0
    error = float(np.linalg.norm(residual / scale) / (np.linalg.norm(values / scale) or 1.0))
    details = {**solution.details, "notes": (*notes, *solution.details["notes"])}
    return context.monitor.build_fit(model, error, **details)


def _append_unseen_slices(tucker: Tucker, slice_counts: Sequence[HostArray]) -> Tucker:
    """Add a mean slice to each key's mode, weighted toward rare keys as an unseen one is rare."""
    factors = [tucker.get_factor(mode) for mode in range(tucker.ndim)]
    for mode, counts in enumerate(slice_counts):
        factors[mode] = np.vstack([factors[mode], np.average(factors[mode], 0, 1 / counts)])
    return Tucker(tucker.core, factors)

"""`tenfold table`: fit, predict and recommend."""

from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tenfold._cli.outputs import check_model_output, check_outputs
from tenfold._cli.report import Report, format_rows, is_interactive, print_notes
from tenfold._storage import load, save
from tenfold._tables.api import complete_table
from tenfold._tables.delimited import read_table, write_table
from tenfold._tables.model import TableModel


def run_fit(arguments: Namespace) -> Report:
    check_outputs(arguments.output, None, [arguments.input])
    check_model_output(arguments.output)
    keys, value = [name.strip() for name in arguments.keys.split(",")], arguments.value
    table = read_table(arguments.input, [*keys, value], arguments.encoding)
    values = table.parse_numbers(value, arguments.decimal)
    frame: dict[str, Any] = {name: table.get_cells(name) for name in keys}
    names = ("rank", "max_iter", "max_time", "memory", "device")
    options = {name: getattr(arguments, name) for name in names}
    fit = complete_table(frame | {value: values}, keys, value, progress=is_interactive(), **options)
    save(arguments.output, fit.model)
    print_notes(fit.notes)
    root_mean_square = float(np.sqrt(np.nanmean(np.square(values))))
    fields = {
        "rows": int(np.count_nonzero(~np.isnan(values))),
        "keys": {name: len(column) for name, column in fit.model.keys.items()},
        "rank": fit.model.tucker.rank,
        "rmse": fit.error and fit.error * root_mean_square,
        "validation_rmse": fit.validation_error and fit.validation_error * root_mean_square,
        "status": fit.status.value,
    }
    return Report(fields, format_rows(fields))


def run_predict(arguments: Namespace) -> Report:
    check_outputs(arguments.output, None, [arguments.input, arguments.model])
    model = _load_table_model(arguments.model)
    table = read_table(arguments.input, list(model.keys), arguments.encoding)
    frame = {name: table.get_cells(name) for name in model.keys}
    column_name = "prediction"
    while column_name in table.header:
        column_name += "_"
    rows = zip(table.rows, model.predict(frame).tolist(), strict=True)
    write_table(arguments.output, [[*table.header, column_name], *([*r, v] for r, v in rows)])
    fields = {"rows": len(table.rows), "unseen_keys": _count_unseen_keys(model, frame)}
    return Report(fields, format_rows(fields))


def run_recommend(arguments: Namespace) -> Report:
    model = _load_table_model(arguments.model)
    if not all("=" in pair for pair in arguments.given):
        raise ValueError(f"--given must be NAME=KEY, such as user=17, not {arguments.given}")
    given = dict(pair.split("=", 1) for pair in arguments.given)
    ranking = model.recommend(
        given, arguments.along, arguments.top, include_known=arguments.include_known
    )
    counts = _count_unseen_keys(model, {name: [given.get(name)] for name in model.keys})
    print_notes(f"{name} {key!r} is unseen" for name, key in given.items() if counts[name])
    fields = {"recommendations": [recommendation._asdict() for recommendation in ranking]}
    return Report(fields, format_rows({str(key): value for key, value in ranking}))


def _load_table_model(path: Path) -> TableModel:
    if not isinstance(model := load(path), TableModel):
        raise ValueError(
            f"{path} holds a {type(model).__name__}; `tenfold table fit` writes a table model"
        )
    return model


def _count_unseen_keys(model: TableModel, frame: Mapping[str, Any]) -> dict[str, int]:
    """For each key column, the rows of `frame` whose key the model has not seen."""
    pairs = zip(model.keys.items(), model.find_indices(frame).T, strict=True)
    return {name: int(np.count_nonzero(column == len(keys))) for (name, keys), column in pairs}

"""`compress` of a whole dataset to a Zarr store."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from tenfold._cli.error_plot import save_error_plot
from tenfold._cli.limits import get_working_memory, track_progress
from tenfold._cli.report import Report, count_stored_bytes, is_interactive
from tenfold._cli.variable_report import create_compression_report, describe_variable
from tenfold._codec.bounds import Bound
from tenfold._codec.execution import ChunkRunner
from tenfold._datafiles import check_loadable, check_replaceable, open_dataset
from tenfold._datafiles.blocks import BlockReader, count_bytes
from tenfold._datafiles.dataset import Dataset, Variable
from tenfold._datafiles.metadata import decode_values, select_variable
from tenfold._datafiles.zarr_store import remove_unsupported
from tenfold._storage.dataset_encoder import DatasetEncoder
from tenfold._utils.atomic import write_atomically


def write_output(arguments: Namespace, dataset: Dataset, bounds: dict[str | None, Bound]) -> Report:
    source, memory = arguments.input, get_working_memory(arguments)
    runner = ChunkRunner(arguments.memory and memory, arguments.max_time, is_interactive())
    selected = None
    if arguments.key is not None or dataset.is_unnamed:
        selected = dataset.choose_variable(source, arguments.key)
        dataset = select_variable(dataset, selected)
    dataset = remove_unsupported(dataset)
    notes = [f"{name!r} is not stored: {reason}" for name, reason in dataset.unreadable.items()]
    if notes and not arguments.skip_unsupported:
        name, reason = next(iter(dataset.unreadable.items()))
        raise ValueError(f"cannot store {name!r}: {reason}; --skip-unsupported leaves it out")
    assigned = _assign_bounds(source, dataset, bounds, selected)
    if not assigned:
        notes.append("no data variable is floating-point, so all are lossless; use NAME=VALUE")
    for variable in dataset.variables.values():
        check_loadable(variable.values, memory, source)
    check_replaceable(arguments.output, dataset)
    total_bytes = sum(count_bytes(variable.values) for variable in dataset.variables.values())
    with (
        write_atomically(arguments.output) as temporary_path,
        track_progress(total_bytes, arguments.max_time) as advance,
    ):
        reader = BlockReader(memory, on_progress=advance)
        encoder = DatasetEncoder(dataset, temporary_path, runner, reader)
        statistics = encoder.encode(assigned)
    if arguments.plot is not None:
        _plot_variables(arguments, dataset, list(assigned))
    rows = {
        name: describe_variable(v.values, assigned.get(name), statistics[name], is_measured=True)
        for name, v in dataset.variables.items()
    }
    return create_compression_report(arguments, rows, count_stored_bytes(arguments.output), notes)


def _accepts_bound(values: Any) -> bool:
    return values.dtype.kind in "cfiu" and min(values.shape, default=0) > 0


def _is_floating_point(variable: Variable) -> bool:
    """Packed integers stand for floating-point values."""
    is_packed = bool(variable.attrs.keys() & {"scale_factor", "add_offset"})
    return _accepts_bound(variable.values) and (is_packed or variable.values.dtype.kind == "f")


def _assign_bounds(
    source: Path, dataset: Dataset, bounds: dict[str | None, Bound], selected: str | None
) -> dict[str, Bound]:
    """A bound without a name applies to `selected`, or else to floating-point data variables."""
    variables, assigned = dataset.variables, {}
    if None in bounds:
        names = [n for n in dataset.list_data_variables() if _is_floating_point(variables[n])]
        assigned = dict.fromkeys([selected] if selected else names, bounds[None])
    assigned |= {dataset.resolve_key(source, name): bounds[name] for name in bounds if name}
    for name in assigned:
        if not _accepts_bound(values := variables[name].values):
            raise ValueError(
                f"a bound applies to a non-empty array of numbers, and {name!r} has "
                f"dtype {values.dtype} and shape {values.shape}"
            )
    return assigned


def _plot_variables(arguments: Namespace, dataset: Dataset, names: list[str]) -> None:
    with open_dataset(arguments.output) as result:
        arrays = {}
        for name in names:
            original, decoded = dataset.variables[name], result.variables[name]
            arrays[name] = (
                decode_values(original, float),
                decode_values(decoded, float),
                original.dims,
            )
        save_error_plot(arguments.plot, arrays)

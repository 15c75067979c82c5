"""`compress` to a model file."""

import math
import time
from argparse import Namespace
from typing import Any

import tenfold
from tenfold._archive import write_archive
from tenfold._cli.report import (
    Report,
    count_stored_bytes,
    format_file_size,
    format_rows,
    is_interactive,
    print_notes,
)
from tenfold._codec.bounds import Bound
from tenfold._data.dense import DenseData
from tenfold._data.prepare import prepare_input
from tenfold._data.source import TensorSource
from tenfold._datafiles import open_array
from tenfold._datafiles.dataset import Dataset
from tenfold._decomposition.pipeline import SizeRequest, run_fit
from tenfold._decomposition.registry import create_format
from tenfold._decomposition.selection import BestFormat
from tenfold._solver.context import create_solver_context
from tenfold._solver.result import Candidate, Fit
from tenfold._storage.model_encoder import EncodedModel, ModelEncoder
from tenfold._utils.atomic import write_atomically
from tenfold._utils.memory import parse_memory_limit
from tenfold._utils.validation import validate_number


def write_output(arguments: Namespace, dataset: Dataset, bounds: dict[str | None, Bound]) -> Report:
    start_time, memory = time.monotonic(), parse_memory_limit(arguments.memory)
    rtol = next((bound.value for bound in bounds.values()), None)
    if arguments.max_time is not None:
        validate_number("--max-time", arguments.max_time, zero=True, infinite=True)
    has_limit = rtol is not None or arguments.max_params is not None
    if sum(size is not None for size in (arguments.rank, rtol, arguments.max_params)) > 1:
        raise ValueError("more than one of --rank, --rtol and --max-params is not allowed")
    options = {"shared": arguments.shared, "nonnegative": arguments.nonnegative or None}
    if has_limit and not arguments.format and not any(options.values()):
        model_format = BestFormat()
    else:
        model_format = create_format(arguments.format or "tucker", **options)
    values, metadata, notes = open_array(arguments.input, dataset, arguments.key, memory)
    source = TensorSource(values)
    data = prepare_input(
        source,
        None,
        arguments.device,
        arguments.memory,
        is_interactive(),
        model_format.memory_factor,
    )
    if not has_limit and arguments.rank is None and data.observed is None:
        raise ValueError("give one of --rank, --rtol and --max-params, such as --rtol 0.05")

    def fit_data(fit_rtol: float | None) -> Fit[Any]:
        max_time = arguments.max_time and max(arguments.max_time + start_time - time.monotonic(), 0)
        context = create_solver_context(
            None, arguments.max_iter, max_time, arguments.memory, progress=is_interactive()
        )
        request = SizeRequest(arguments.rank, fit_rtol, arguments.max_params)
        return run_fit(model_format, data, request, context)

    encoded = ModelEncoder(source, data, metadata, fit_data, memory, arguments.exact).encode(rtol)
    write_archive(arguments.output, encoded.header, encoded.arrays, deflate=True)
    if arguments.plot is not None:
        x = source.read_all() if isinstance(data, DenseData) else None
        with write_atomically(arguments.plot) as temporary_path:
            tenfold.plot.summary(encoded.fit, x, metadata.dims).savefig(temporary_path)
    sizes = {
        "file_bytes": count_stored_bytes(arguments.output),
        "input_bytes": count_stored_bytes(arguments.input),
        "raw_bytes": math.prod(source.shape) * metadata.itemsize,
    }
    return _create_report(encoded, sizes, notes)


def _create_report(encoded: EncodedModel, sizes: dict[str, int], notes: list[str]) -> Report:
    fit, statistics, std = encoded.fit, encoded.statistics, encoded.statistics.data.std
    notes = [*notes, *fit.notes]
    if sizes["file_bytes"] >= sizes["raw_bytes"]:
        notes.append(
            "the model file is not smaller than the data; allow more error, or keep the original"
        )
    if statistics.rmse > std > 0:
        notes.append(
            f"the RMSE exceeds the data's standard deviation, {std:.4g}, "
            "so a constant would be more accurate"
        )
    print_notes(notes)
    summary = fit.model.get_summary() | {
        "error": fit.error,
        "rmse": statistics.rmse,
        "max_error": statistics.max_error,
        "std": std,
        "normalized_rmse": statistics.rmse / std if std else None,
        "validation_error": fit.validation_error,
        "status": fit.status.name,
    }
    details = {
        "iterations": fit.iterations,
        "empty_slices": dict(fit.empty_slices),
        "candidates": [
            {name: value for name, value in candidate._asdict().items() if name != "model"}
            for candidate in fit.candidates
        ],
        "notes": notes,
    }
    rows = summary | {"nbytes": None, "file": format_file_size(**sizes)}
    if fit.candidates:
        rows |= {"tried": ""} | {f"  {c.name}": _format_candidate(c) for c in fit.candidates}
    return Report(summary | details | sizes, format_rows(rows))


def _format_candidate(candidate: Candidate) -> str:
    if candidate.model is None:
        return f"skipped: {candidate.note}"
    return (
        f"{candidate.n_params:,} parameters at rank {candidate.rank}, error {candidate.error:.4g}"
    )

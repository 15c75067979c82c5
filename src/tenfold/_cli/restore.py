"""The `restore` command."""

import math
from argparse import Namespace
from contextlib import ExitStack
from typing import Any

from tenfold._cli.limits import compute_required_limit, get_working_memory, track_progress
from tenfold._cli.outputs import check_output_path
from tenfold._cli.report import Report, count_stored_bytes, format_rows, print_notes
from tenfold._codec.chunk import WORKING_BYTES_PER_ENTRY, estimate_working_bytes
from tenfold._codec.execution import ChunkRunner
from tenfold._datafiles import Capacity, get_file_format, write_dataset
from tenfold._datafiles.blocks import BlockReader, count_bytes
from tenfold._datafiles.dataset import DEFAULT_NAME, Dataset
from tenfold._datafiles.metadata import decode_dataset, select_variable
from tenfold._storage.reconstruction import count_missing_entries, open_model_dataset
from tenfold._storage.stream_files import is_stream_file, open_store, open_stream_file
from tenfold._utils.memory import format_bytes


def run_restore(arguments: Namespace) -> Report:
    check_output_path(arguments.output, arguments.input)
    capacity, memory = get_file_format(arguments.output).capacity, get_working_memory(arguments)
    notes: list[str] = []
    with ExitStack() as stack:
        dataset, name, fields = _open_input(arguments, capacity, stack)
        if capacity is not Capacity.DATASET:
            dataset = decode_dataset(dataset, name)
        thread_count = _count_decoder_threads(dataset, arguments.memory and memory)
        total_bytes = sum(count_bytes(variable.values) for variable in dataset.variables.values())
        advance = stack.enter_context(track_progress(total_bytes, arguments.max_time))
        max_entries = memory // (WORKING_BYTES_PER_ENTRY * thread_count)
        reader = BlockReader(memory, thread_count, advance, notes.append, max_entries)
        write_dataset(arguments.output, dataset, reader)
    print_notes(notes)
    shape = {} if name is None else {"shape": dataset.variables[name].values.shape}
    fields = {"output": str(arguments.output), **shape, **fields}
    fields["file_bytes"] = count_stored_bytes(arguments.output)
    names = ", ".join(dataset.variables) if len(dataset.variables) > 1 else None
    lines = format_rows(
        {key: value or None for key, value in fields.items()} | {"variables": names}
    )
    return Report(fields | {"variables": list(dataset.variables), "notes": notes}, lines)


def _open_input(
    arguments: Namespace, capacity: Capacity, stack: ExitStack
) -> tuple[Dataset, str | None, dict[str, Any]]:
    """Return the dataset, the name of its main variable if it has one, and fields to report."""
    path, key = arguments.input, arguments.key
    is_model_file = not path.is_dir() and not is_stream_file(path)
    if arguments.fill and not is_model_file:
        raise ValueError(f"--fill needs a model file; {path} has no estimates for missing entries")
    if path.is_dir():
        dataset = stack.enter_context(open_store(path))
        if key is None and capacity is not Capacity.ARRAY:
            return dataset, None, {}
        name = dataset.choose_variable(path, key)
        return select_variable(dataset, name), name, {}
    if key is not None:
        raise ValueError(f"--key applies to a Zarr store; {path} holds one array")
    if not is_model_file:
        values, metadata = open_stream_file(path)
        return metadata.create_dataset(values), metadata.name or DEFAULT_NAME, {}
    dataset, name, model = open_model_dataset(path, arguments.fill)
    count = count_missing_entries(model)
    filled_count = count if arguments.fill else 0
    return dataset, name, {"filled": filled_count, "missing": count - filled_count}


def _count_decoder_threads(dataset: Dataset, memory: int | None) -> int:
    """Return 1 if nothing is encoded: a model's matrix products already use every core."""
    chunk_sizes = [
        math.prod(map(min, variable.values.chunks, variable.values.shape))
        for variable in dataset.variables.values()
        if "bound" in variable.encoding
    ]
    if not (entry_count := max(chunk_sizes, default=0)):
        return 1
    if memory is not None and (working_bytes := estimate_working_bytes(entry_count)) > memory:
        limit = compute_required_limit(working_bytes)
        raise MemoryError(
            f"chunks of {entry_count:,} entries need --memory {format_bytes(1.005 * limit)}"
        )
    return ChunkRunner(memory).count_threads(entry_count)

"""`compress` of one array to a .tfz file."""

import math
from argparse import Namespace
from dataclasses import replace
from typing import Any

from tenfold._cli.error_plot import save_error_plot
from tenfold._cli.limits import get_working_memory
from tenfold._cli.report import Report, is_interactive
from tenfold._cli.variable_report import create_compression_report, describe_variable
from tenfold._codec.api import encode_to
from tenfold._codec.bounds import Bound
from tenfold._datafiles import open_array
from tenfold._datafiles.dataset import DEFAULT_NAME, Dataset
from tenfold._storage.stream_files import encode_metadata, open_stream_file


def write_output(arguments: Namespace, dataset: Dataset, bounds: dict[str | None, Bound]) -> Report:
    (bound,), memory = bounds.values(), get_working_memory(arguments)
    values, metadata, notes = open_array(arguments.input, dataset, arguments.key, memory)
    name, options = metadata.name or DEFAULT_NAME, dict[str, Any]([bound])
    if bound.kind == "ratio":
        # Packed integers are encoded as the wider floats that they stand for.
        options["ratio"] *= max(values.dtype.itemsize / metadata.itemsize, 1)
    statistics = encode_to(
        values,
        arguments.output,
        **options,
        metadata=encode_metadata(metadata),
        memory=arguments.memory and memory,
        max_time=arguments.max_time,
        progress=is_interactive(),
    )
    statistics = replace(statistics, raw_nbytes=math.prod(values.shape) * metadata.itemsize)
    if arguments.plot is not None:
        decoded = open_stream_file(arguments.output)[0]
        save_error_plot(arguments.plot, {name: (values, decoded, metadata.dims)})
    row = describe_variable(values, bound, statistics, is_measured=True)
    return create_compression_report(arguments, {name: row}, statistics.nbytes, notes)

"""The `compress` command. The output's suffix selects a stream, a Zarr store or a model file."""

from argparse import Namespace
from importlib import import_module

from tenfold._cli.outputs import check_model_output, check_outputs
from tenfold._cli.report import Report
from tenfold._codec.bounds import BOUND_KINDS, Bound
from tenfold._data.cluster import connect_to_scheduler
from tenfold._datafiles import open_dataset
from tenfold._utils.memory import parse_memory_limit

_MODEL_OPTIONS = (
    "rank", "max_params", "format", "shared", "nonnegative", "exact", "max_iter", "device",
)  # fmt: skip
# By the output's suffix: a module of this package, which is imported only if it is needed.
_CODEC_MODULES = {".tfz": "compress_stream", ".zarr": "compress_dataset"}


def run_compress(arguments: Namespace) -> Report:
    check_outputs(arguments.output, arguments.plot, [arguments.input])
    parse_memory_limit(arguments.memory)
    suffix, bounds = arguments.output.suffix.lower(), _collect_bounds(arguments)
    if suffix in _CODEC_MODULES:
        _check_codec_options(arguments, bounds)
    elif kinds := {bound.kind for bound in bounds.values()} - {"rtol"}:
        raise ValueError(
            f"--{min(kinds)} needs an output that ends in .tfz or .zarr, not {arguments.output}; "
            "a model file takes --rank, --rtol or --max-params"
        )
    else:
        check_model_output(arguments.output)
    if suffix != ".zarr":
        if len(bounds) > 1 or len({arguments.key, *bounds} - {None}) > 1:
            raise ValueError(f"{arguments.output} holds one array; a .zarr output holds several")
        arguments.key = next(iter(bounds), None) or arguments.key
    module = import_module(f"tenfold._cli.{_CODEC_MODULES.get(suffix, 'compress_model')}")
    with (
        open_dataset(arguments.input, arguments.key) as dataset,
        connect_to_scheduler(arguments.scheduler),
    ):
        return module.write_output(arguments, dataset, bounds)


def _collect_bounds(arguments: Namespace) -> dict[str | None, Bound]:
    """Return the bounds by variable name; the key None holds the one without a name."""
    bounds: dict[str | None, Bound] = {}
    for kind in BOUND_KINDS:
        for name, value in getattr(arguments, kind) or ():
            if name in bounds:
                raise ValueError(
                    f"--{bounds[name].kind} and --{kind} both apply to "
                    f"{'every variable' if name is None else repr(name)}; give one bound"
                )
            bounds[name] = Bound.from_arguments(**{kind: value})
    return bounds


def _check_codec_options(arguments: Namespace, bounds: dict[str | None, Bound]) -> None:
    for name in _MODEL_OPTIONS:
        if (value := getattr(arguments, name)) is not None and value is not False:
            raise ValueError(
                f"--{name.replace('_', '-')} applies to a model file such as model.npz, "
                f"not to {arguments.output}"
            )
    if not bounds:
        options = ", ".join(f"--{kind}" for kind in BOUND_KINDS)
        raise ValueError(f"give one of {options}, such as --atol 0.05; --atol 0 is lossless")
